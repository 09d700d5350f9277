"""`python -m writers.maps_in_comfyui FOLDER` runs what the key maps and DF11 make of diffusers' models in ComfyUI's.

ComfyUI's classes are written apart from diffusers', so equal outputs also bear out what a made config assumes.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import dfloat11_on_cpu
import torch
from safetensors import safe_open
from support import forge, load
from tiny_diffusion import MODELS

from .in_comfyui import ops, sd

OPERATIONS = dict(operations=ops.disable_weight_init, dtype=torch.float32)


def comfy(module: str) -> Any:
    return importlib.import_module(f"comfy.{module}")


def detected(tensors: dict[str, torch.Tensor]) -> Any:
    """The model that ComfyUI takes `tensors` for, which must have a parameter for each."""
    model = sd.load_diffusion_model_state_dict(dict(tensors), dict(dtype=torch.float32)).model
    model.diffusion_model.load_state_dict(model.model_config.process_unet_state_dict(dict(tensors)))
    return model.diffusion_model


def filled(model: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """For the families that ComfyUI detects only at their released sizes."""
    model.load_state_dict(tensors)
    return model


def flux2(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    latent = given["hidden_states"].transpose(1, 2).unflatten(2, (2, 3))
    output = detected(tensors)(latent, given["timestep"], given["encoder_hidden_states"], guidance=given["guidance"])
    return output.flatten(2).transpose(1, 2)


def sd3(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    names = ("hidden_states", "timestep", "encoder_hidden_states", "pooled_projections")
    return detected(tensors)(*(given[name] for name in names))


def hunyuan_video(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    names = ("hidden_states", "timestep", "encoder_hidden_states", "pooled_projections")
    latent, step, text, pooled = (given[name] for name in names)
    # diffusers' pipeline multiplies the guidance by 1000, and ComfyUI's model does so itself.
    return detected(tensors)(latent, step, text, pooled, guidance=given["guidance"] / 1000)


def wan_animate(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    sizes = dict(in_dim=36, dim=256, ffn_dim=40, freq_dim=32, text_dim=24, num_heads=2, num_layers=5)
    model = comfy("ldm.wan.model_animate").AnimateWanModel(**sizes, **OPERATIONS)
    kernels = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".kernel")}
    return filled(model, tensors | kernels)(
        given["hidden_states"],
        given["timestep"],
        given["encoder_hidden_states"],
        clip_fea=given["encoder_hidden_states_image"],
        pose_latents=given["pose_hidden_states"],
        face_pixel_values=given["face_pixel_values"],
    )


def zimage(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    sizes = dict(in_channels=16, dim=384, n_heads=3, n_kv_heads=3, n_layers=2, n_refiner_layers=1, cap_feat_dim=24)
    family = dict(axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0, time_scale=1000.0)
    family |= dict(ffn_dim_multiplier=8 / 3, qk_norm=True, z_image_modulation=True, pad_tokens_multiple=32)
    model = comfy("ldm.lumina.model").NextDiT(**sizes, **family, **OPERATIONS)
    # ComfyUI narrows this module in a model of less than 1024 channels, and diffusers does not.
    model.t_embedder = type(model.t_embedder)(1024, output_size=256, **OPERATIONS)
    model.load_state_dict(tensors)
    # ComfyUI counts time the other way, and negates the output.
    output = -model(given["x"][0].transpose(0, 1), 1 - given["t"], given["cap_feats"][0][None], 5)
    return output.transpose(0, 1)


def ltx(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    sizes = dict(num_attention_heads=4, attention_head_dim=12, cross_attention_dim=48, caption_channels=24)
    model = filled(comfy("ldm.lightricks.model").LTXVModel(**sizes, num_layers=2, **OPERATIONS), tensors)
    latent = given["hidden_states"].transpose(1, 2).unflatten(2, (2, 2, 3))
    output = model(latent, given["timestep"] / 1000, given["encoder_hidden_states"], None, frame_rate=25)
    return output.flatten(2).transpose(1, 2)


def sdxl(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    config = comfy("model_detection").detect_unet_config(tensors, "") | dict(num_head_channels=32)
    model = comfy("ldm.modules.diffusionmodules.openaimodel").UNetModel(**config, **OPERATIONS)
    added = given["added_cond_kwargs"]
    sizes = comfy("ldm.modules.diffusionmodules.util").timestep_embedding(added["time_ids"][0], 256)
    vector = torch.cat([added["text_embeds"], sizes.reshape(1, -1)], 1)
    return filled(model, tensors)(given["sample"], given["timestep"], given["encoder_hidden_states"], vector)


def vae(tensors: dict[str, torch.Tensor], given: Any) -> Any:
    config = dict(double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, attn_resolutions=[])
    config |= dict(ch=32, ch_mult=[1, 2, 3, 3], num_res_blocks=2)
    model = filled(comfy("ldm.models.autoencoder").AutoencoderKL(ddconfig=config, embed_dim=4), tensors)
    return model.decode(model.quant_conv(model.encoder(given["sample"])).chunk(2, 1)[0])


# The model, the dialect, and how ComfyUI runs it.
CASES = [
    ("flux2", "native", flux2),
    ("sd35", "native", sd3),
    ("hunyuan-video", "native", hunyuan_video),
    ("hunyuan-video", "comfyui", hunyuan_video),
    ("wan-animate", "native", wan_animate),
    ("zimage", "native", zimage),
    ("ltx", "native", ltx),
    ("sdxl", "native", sdxl),
    ("sdxl-vae", "native", vae),
]


def compare_outputs(folder: Path) -> None:
    for name, dialect, run in CASES:
        case = MODELS[name]
        model = case.build()
        model.save_pretrained(folder / name)
        file = folder / f"{name}-{dialect}.safetensors"
        forge("rename", folder / name, file, "--to", dialect)
        wanted = case.run(model)
        error = float((run(load(file), case.make_inputs()) - wanted).norm() / wanted.norm())
        assert error < 1e-4, (name, dialect, error)


def run_compressed_flux(folder: Path) -> None:
    """Does as the DF11 nodes do: ComfyUI builds the model, and dfloat11 fills it in with no renaming."""
    MODELS["flux"].build(in_channels=64).bfloat16().save_pretrained(folder / "flux")
    plain = folder / "plain.safetensors"
    forge("rename", folder / "flux", plain, "--to", "native", "--add-prefix", "model.diffusion_model.")
    assert any(name.endswith("_norm.scale") for name in load(plain))
    forge("compress", plain, folder / "df11.safetensors", "--verify")
    with safe_open(folder / "df11.safetensors", "pt") as opened:
        patterns = json.loads(opened.metadata()["dfloat11_config"])["pattern_dict"]

    latent, text, pooled = (torch.randn(shape).bfloat16() for shape in [(1, 16, 4, 6), (1, 5, 24), (1, 20)])
    inputs = (latent, torch.tensor([0.5]), text, pooled, torch.tensor([3.5]))
    model = sd.load_diffusion_model(str(plain), dict(dtype=torch.bfloat16)).model.diffusion_model
    wanted = model(*inputs)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    loader = dfloat11_on_cpu.install().DFloat11Model
    loader.from_single_file(str(folder / "df11.safetensors"), patterns, model, device="cpu")
    assert torch.equal(model(*inputs), wanted)


if __name__ == "__main__":
    with torch.no_grad():
        compare_outputs(Path(sys.argv[1]))
        run_compressed_flux(Path(sys.argv[1]))
