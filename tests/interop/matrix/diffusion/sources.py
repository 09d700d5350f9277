"""Writes the sources, and what each of their models gives in F32 in the library that defines it."""

import json

import diffusers
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from ..cells import forge
from . import models
from .calls import call, noise

FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"


def tokenizer():
    words = tokenizers.models.WordLevel({"<pad>": 0, "a": 1, "cat": 2}, unk_token="<pad>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", model_max_length=8)


def flux_pipeline(transformer, clip, t5):
    blocks = dict(down_block_types=["DownEncoderBlock2D"], up_block_types=["UpDecoderBlock2D"])
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[32], latent_channels=16, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae, clip, tokenizer(), t5, tokenizer(), transformer)


def wan_pipeline(first, second):
    """Wan2.2 has two denoisers. Its text encoder and its VAE are left out."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.WanPipeline(None, None, None, scheduler, first, second, boundary_ratio=0.5)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def write_all_in_one(work):
    """ComfyUI knows CLIP by the `text_model.` of its releases, which transformers 5 no longer saves."""
    clip = load_file(work / "flux/text_encoder/model.safetensors")
    clip = {f"text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in clip.items()}
    tensors = prefixed("model.diffusion_model.", load_file(work / "flux.safetensors"))
    tensors |= prefixed("text_encoders.clip_l.transformer.", clip)
    tensors |= prefixed("text_encoders.t5xxl.transformer.", load_file(work / "flux/text_encoder_2/model.safetensors"))
    tensors |= prefixed("vae.", load_file(work / "flux/vae/diffusion_pytorch_model.safetensors"))
    save_file(tensors, work / "all-in-one.safetensors")


def write_with_table(work):
    """FLUX with two layers in FP8, which the header marks, as in the files that ComfyUI's makers publish."""
    tensors, layers = load_file(work / "flux.safetensors"), {}
    for module in ("single_blocks.0.linear1", "single_blocks.1.linear2"):
        weight = tensors[f"{module}.weight"].float()
        scale = weight.abs().max() / 448
        tensors |= {f"{module}.weight": (weight / scale).to(torch.float8_e4m3fn), f"{module}.weight_scale": scale}
        layers[module] = {"format": "float8_e4m3fn"}
    table = json.dumps({"format_version": "1.0", "layers": layers})
    save_file(tensors, work / "flux-table.safetensors", {"_quantization_metadata": table})


def write_animate(work):
    """Wan with enough of Animate for ComfyUI to build that. Returns the output of its one layer of bare parameters."""
    weight, bias = (torch.randn(shape).bfloat16() for shape in ((512, 512), (512,)))
    tensors = load_file(work / "wan.safetensors") | prefixed(
        "motion_encoder.enc.fc.0.", {"weight": weight, "bias": bias}
    )
    tensors["face_adapter.fuser_blocks.0.k_norm.weight"] = torch.ones(128).bfloat16()
    save_file(tensors, work / "wan-animate.safetensors")
    return noise(4, 512, dtype=torch.float32) @ weight.float().T / 512**0.5 + bias


def build(work):
    """Each class is in a folder of its name, but for those in the pipelines `flux` and `wan`."""
    for library in (diffusers.utils.logging, transformers.logging):
        library.set_verbosity_error()
        library.disable_progress_bar()
    torch.manual_seed(0)
    built = {name: models.denoiser(name) for name in models.DENOISERS}
    built |= {"T5EncoderModel": models.t5(), "CLIPTextModel": models.clip()}
    built["LlamaForCausalLM"] = models.tied_llama()
    wanted = {name: call(model).contiguous() for name, model in built.items()}
    for model in built.values():
        torch.nn.Module.to(model, torch.bfloat16)
    flux = flux_pipeline(built.pop(FLUX), built.pop("CLIPTextModel"), built.pop("T5EncoderModel"))
    flux.to(torch.bfloat16).save_pretrained(work / "flux")
    wan = built.pop(WAN)
    wan_pipeline(wan, wan).save_pretrained(work / "wan")
    for name, model in built.items():
        model.save_pretrained(work / name)
    for name in ("flux", "wan"):
        forge("rename", work / name / "transformer", work / f"{name}.safetensors", "--to", "native")
    write_all_in_one(work)
    write_with_table(work)
    wanted["motion_encoder"] = write_animate(work)
    save_file(wanted, work / "wanted.safetensors")
