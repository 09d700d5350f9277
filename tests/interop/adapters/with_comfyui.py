"""`python -m adapters.with_comfyui FOLDER [CASE...]` compares `merge` with ComfyUI's patching and diffusers' fusing."""

import copy
import importlib
from functools import partial
from unittest import mock

import diffusers
import peft
import torch
from support import assert_same_bits, forge, load
from tiny import save
from writers.in_comfyui import ops, sd, tiny_wan

from .cases import assert_close, randomise, refusal, run

flux, lora, utils = (importlib.import_module(f"comfy.{name}") for name in ("ldm.flux.model", "lora", "utils"))
RANK = 4


def tiny_flux():
    sizes = dict(
        in_channels=16, out_channels=16, vec_in_dim=32, context_in_dim=48, hidden_size=128, mlp_ratio=4.0, num_heads=1,
        depth=2, depth_single_blocks=1, axes_dim=[16, 56, 56], theta=10000, patch_size=2, qkv_bias=True,
        guidance_embed=True, txt_ids_dims=[],
    )  # fmt: skip
    model = flux.Flux(**sizes, operations=ops.disable_weight_init, device="meta")
    # Black Forest Labs' files call a norm's weight `scale`.
    names = {name.replace("_norm.weight", "_norm.scale"): tensor for name, tensor in model.state_dict().items()}
    return {name: (torch.randn(tensor.shape) * 0.05).bfloat16() for name, tensor in names.items()}


def pair(module, shape, down="lora_down.weight", up="lora_up.weight", alpha=None):
    tensors = {
        f"{module}.{down}": (torch.randn(RANK, *shape[1:]) * 0.1).half(),
        f"{module}.{up}": (torch.randn(shape[0], RANK, *[1] * (len(shape) - 2)) * 0.1).half(),
    }
    return tensors | ({f"{module}.alpha": alpha} if alpha is not None else {})


def matrices(model):
    weights = {name: tensor for name, tensor in model.items() if name.endswith(".weight") and tensor.dim() > 1}
    return {name.removesuffix(".weight"): tensor.shape for name, tensor in weights.items()}


def kohya(model, prefix="lora_unet_"):
    alphas = [torch.tensor(2.5).half(), torch.tensor(3)]
    modules = enumerate(matrices(model).items())
    pairs = [pair(prefix + module.replace(".", "_"), shape, alpha=alphas[at % 2]) for at, (module, shape) in modules]
    return {name: tensor for tensors in pairs for name, tensor in tensors.items()}


def kohya_dora(model):
    tensors = kohya(model)
    for at, (module, (rows, columns)) in enumerate(matrices(model).items()):
        shape = (rows, 1) if at % 2 else (1, columns)
        tensors[f"lora_unet_{module.replace('.', '_')}.dora_scale"] = 0.5 + torch.rand(shape)
    return tensors


def comfy_names(model):
    tensors = {}
    for module, shape in matrices(model).items():
        tensors |= pair(f"diffusion_model.{module}", shape, "lora_A.weight", "lora_B.weight")
        if f"{module}.bias" in model:
            tensors[f"diffusion_model.{module}.diff_b"] = torch.randn(shape[0]) * 0.1
    for name, tensor in model.items():
        if "norm" in name and tensor.dim() == 1 and not name.endswith("bias"):
            tensors[f"diffusion_model.{name.rpartition('.')[0]}.diff"] = torch.randn(tensor.shape) * 0.1
    return tensors


def whole_tensors(model):
    weight, bias = (model[f"txt_in.{part}"] for part in ("weight", "bias"))
    parts = {"img_in.set_weight": model["img_in.weight"], "txt_in.w_norm": weight, "txt_in.b_norm": bias}
    return {f"diffusion_model.{name}": torch.randn_like(tensor) for name, tensor in parts.items()}


def diffusers_flux():
    sizes = dict(num_layers=2, num_single_layers=1, num_attention_heads=1, joint_attention_dim=48)
    return diffusers.FluxTransformer2DModel(**sizes, pooled_projection_dim=32, guidance_embeds=True)


def diffusers_names(_, prefix="transformer.", wanted=""):
    tensors = {}
    for module, shape in matrices(diffusers_flux().state_dict()).items():
        if wanted in module:
            name = prefix + (module.replace(".", "_") if prefix.endswith("_") else module)
            tensors |= pair(name, shape, "lora_A.weight", "lora_B.weight")
    return tensors


def patched_by_comfyui(file, adapters):
    patcher = sd.load_diffusion_model(str(file), model_options={"dtype": torch.float32})
    for adapter, strength in adapters:
        patcher, _ = sd.load_lora_for_models(patcher, None, load(adapter), strength, 0)
    patcher.patch_model(torch.device("cpu"))
    return patcher.model.diffusion_model.state_dict()


def patches(make_model, adapters, work, prefix="", respell=lambda name: name):
    model = make_model()
    source = save({prefix + respell(name): tensor for name, tensor in model.items()}, work / "base.safetensors")
    files = [(save(make(model), work / f"{at}.safetensors"), strength) for at, (make, strength) in enumerate(adapters)]
    options = [word for file, strength in files for word in ("--lora", f"{file}:{strength}")]
    assert not forge("merge", source, work / "ours.safetensors", *options, "--verify")["warnings"]
    patched = patched_by_comfyui(source, files)
    theirs = {prefix + respell(name): patched[name.replace("_norm.scale", "_norm.weight")].bfloat16() for name in model}
    assert_close(work / "ours.safetensors", theirs, source)


def convolutions(work):
    """No tiny UNet is one that ComfyUI recognises, so these go through its patching without a model."""
    shapes = {name: (6, 8, 3, 3) for name in ("plain", "tucker", "by_output", "by_input")} | {"point": (6, 8, 1, 1)}
    model = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    adapter = kohya(model)
    adapter["lora_unet_tucker.lora_down.weight"] = torch.randn(RANK, 8, 1, 1)
    adapter["lora_unet_tucker.lora_mid.weight"] = torch.randn(RANK, RANK, 3, 3)
    adapter["lora_unet_by_output.dora_scale"] = 1 + torch.rand(6, 1, 1, 1)
    adapter["lora_unet_by_input.dora_scale"] = 1 + torch.rand(1, 8, 1, 1)
    source, file = save(model, work / "base.safetensors"), save(adapter, work / "lora.safetensors")
    forge("merge", source, work / "ours.safetensors", "--lora", f"{file}:0.6")
    found = lora.load_lora(adapter, {f"lora_unet_{name}": f"{name}.weight" for name in shapes})
    theirs = {
        name: lora.calculate_weight([(0.6, found[name], 1.0, None, None)], model[name].clone(), name) for name in model
    }
    assert_close(work / "ours.safetensors", theirs, source)


def fused_by_diffusers(work):
    """diffusers keeps alpha in the file's header. Its adapter goes into the same model under both namings."""
    base = diffusers_flux()
    base.save_pretrained(work / "base")
    adapted = copy.deepcopy(base)
    config = peft.LoraConfig(r=4, lora_alpha=10, alpha_pattern={"to_k": 3}, target_modules=["to_k", "to_v", "linear"])
    adapted.add_adapter(config)
    randomise(adapted.named_parameters())
    adapted.save_lora_adapter(work / "alone")
    layers = peft.get_peft_model_state_dict(adapted)
    diffusers.FluxPipeline.save_lora_weights(work / "piped", layers, transformer_lora_adapter_metadata=config.to_dict())
    adapted.fuse_lora(lora_scale=0.5)
    adapted.unload_lora()
    adapted.save_pretrained(work / "theirs")
    for adapter in ("alone", "piped"):
        forge("merge", work / "base", work / "ours", "--lora", f"{work / adapter}:0.5", "--force")
        assert_close(work / "ours", adapted.state_dict(), work / "base")
    for name in ("base", "theirs"):
        forge("rename", work / name, work / f"{name}.safetensors", "--map", "flux", "--to", "native")
    forge("merge", work / "base.safetensors", work / "ours.safetensors", "--lora", f"{work}/piped:0.5")
    assert_close(work / "ours.safetensors", load(work / "theirs.safetensors"), work / "base.safetensors")


def fused_adapter_into_split_model(work):
    source = save(tiny_flux(), work / "base.safetensors")
    adapter = save(kohya(load(source)), work / "lora.safetensors")
    patched = patched_by_comfyui(source, [(adapter, 1.0)])
    save({name: tensor.bfloat16() for name, tensor in patched.items()}, work / "theirs.safetensors")
    for name in ("base", "theirs"):
        forge("rename", work / f"{name}.safetensors", work / name, "--map", "flux", "--to", "diffusers")
    forge("merge", work / "base", work / "ours", "--lora", adapter, "--verify")
    assert_close(work / "ours", load(work / "theirs"), work / "base")


def text_encoder_without_its_weights(work):
    source = save(tiny_flux(), work / "base.safetensors")
    extra = pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", (8, 8))
    adapter = save(kohya(load(source)) | extra, work / "lora.safetensors")
    assert "lora_te1_text_model" in refusal("merge", source, work / "ours.safetensors", "--lora", adapter)
    forge("rename", adapter, work / "less.safetensors", "--drop", "lora_te*")
    forge("merge", source, work / "ours.safetensors", "--lora", work / "less.safetensors")
    theirs = patched_by_comfyui(source, [(adapter, 1.0)])
    theirs = {name: theirs[name.replace("_norm.scale", "_norm.weight")].bfloat16() for name in load(source)}
    assert_close(work / "ours.safetensors", theirs, source)


def all_in_one_sdxl(work):
    """SDXL's second text encoder has OpenCLIP's names and a fused attention, and its adapters have transformers'."""
    first, second = "conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."
    shapes = {
        "attn.in_proj_weight": (24, 8), "attn.in_proj_bias": (24,), "attn.out_proj.weight": (8, 8), "ln_1.weight": (8,),
        "ln_2.weight": (8,), "mlp.c_fc.weight": (12, 8), "mlp.c_proj.weight": (8, 12),
    }  # fmt: skip
    shapes = {f"{second}transformer.resblocks.{at}.{name}": shape for at in (0, 1) for name, shape in shapes.items()}
    ends = {
        "token_embedding.weight": (9, 8),
        "positional_embedding": (5, 8),
        "ln_final.bias": (8,),
        "text_projection": (8, 8),
    }
    shapes |= {second + name: shape for name, shape in ends.items()}
    shapes[first + "text_model.encoder.layers.0.mlp.fc1.weight"] = (12, 8)
    shapes["model.diffusion_model.input_blocks.4.1.proj_in.weight"] = (6, 6)
    model = {name: torch.randn(shape) for name, shape in shapes.items()}

    def as_loaded(tensors):
        tensors = utils.clip_text_transformers_convert(dict(tensors), second, "clip_g.transformer.")
        return {
            name.replace(first, "clip_l.transformer.").removeprefix("model."): value for name, value in tensors.items()
        }

    loaded = as_loaded(model)
    adapter = {}
    for start, prefix in [
        ("clip_l.transformer.", "lora_te1_"),
        ("clip_g.transformer.", "lora_te2_"),
        ("diffusion_model.", "lora_unet_"),
    ]:
        own = {name.removeprefix(start): value for name, value in loaded.items() if name.startswith(start)}
        adapter |= kohya({name: value for name, value in own.items() if "embedding" not in name}, prefix)
    source, file = save(model, work / "base.safetensors"), save(adapter, work / "lora.safetensors")
    forge("merge", source, work / "ours.safetensors", "--lora", file, "--verify")

    names = {"lora_unet_input_blocks_4_1_proj_in": "diffusion_model.input_blocks.4.1.proj_in.weight"}
    found = lora.load_lora(adapter, lora.model_lora_keys_clip(mock.Mock(state_dict=lambda: loaded), names))
    assert len(found) == len(adapter) // 3 == 15
    patches = {name: [(1.0, patch, 1.0, None, None)] for name, patch in found.items()}
    theirs = {name: lora.calculate_weight(patches.get(name, []), value.clone(), name) for name, value in loaded.items()}
    assert_close(as_loaded(load(work / "ours.safetensors")), theirs, loaded)

    # The key map itself, there and back.
    alone = ["--keep", second, "--strip-prefix", second]
    forge("rename", source, work / "hf.safetensors", *alone, "--map", "open-clip", "--to", "hf")
    forge("rename", work / "hf.safetensors", work / "back.safetensors", "--map", "open-clip", "--to", "native")
    for file, tensors, start in [("hf", loaded, "clip_g.transformer."), ("back", model, second)]:
        own = {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}
        assert_same_bits(load(work / f"{file}.safetensors"), own)


in_flux = partial(patches, tiny_flux)
run(
    {
        "kohya": partial(in_flux, [(kohya, 0.8)]),
        "kohya-dora": partial(in_flux, [(kohya_dora, 1.0)]),
        "kohya-dora-weaker": partial(in_flux, [(kohya_dora, 0.4)]),
        "comfyui": partial(in_flux, [(comfy_names, -0.5)]),
        "whole-tensors": partial(in_flux, [(whole_tensors, 1.0)]),
        "diffusers": partial(in_flux, [(diffusers_names, 1.0)]),
        "diffusers-only-k": partial(in_flux, [(partial(diffusers_names, wanted="to_k"), 1.0)]),
        "diffusers-underscored": partial(in_flux, [(partial(diffusers_names, prefix="lora_transformer_"), 1.0)]),
        "three-spellings": partial(
            in_flux,
            [(kohya, 0.3), (partial(diffusers_names, wanted="attn"), 1.2), (comfy_names, 1.0)],
            prefix="model.diffusion_model.",
            respell=lambda name: name.replace("_norm.scale", "_norm.weight"),
        ),
        "wan": partial(patches, tiny_wan, [(comfy_names, 1.0), (kohya, 0.5)]),
        "convolutions": convolutions,
        "fused-by-diffusers": fused_by_diffusers,
        "fused-into-split": fused_adapter_into_split_model,
        "all-in-one-sdxl": all_in_one_sdxl,
        "text-encoder": text_encoder_without_its_weights,
    }
)
