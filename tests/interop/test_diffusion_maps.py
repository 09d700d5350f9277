"""The key maps of diffusion models, against diffusers' converters and classes, and ComfyUI's classes."""

import json

import diffusers
import pytest
import tiny
import torch
import transformers
from diffusers.loaders import single_file_utils as converters
from support import assert_same_bits, forge, in_writers, load, load_strictly, read_json, write_json
from tiny_diffusion import MODELS, SDXL

# Each converter, and the prefix that it needs.
WHOLE = "model.diffusion_model."
CONVERTERS = {
    "flux2": (converters.convert_flux2_transformer_checkpoint_to_diffusers, ""),
    "wan": (converters.convert_wan_transformer_to_diffusers, WHOLE),
    "zimage": (converters.convert_z_image_transformer_checkpoint_to_diffusers, WHOLE),
    "sd3": (converters.convert_sd3_transformer_checkpoint_to_diffusers, WHOLE),
    "hunyuan-video": (converters.convert_hunyuan_video_transformer_to_diffusers, ""),
    "ltx": (converters.convert_ltx_transformer_checkpoint_to_diffusers, WHOLE),
    "ltx2": (converters.convert_ltx2_transformer_to_diffusers, WHOLE),
    "sd-unet": (converters.convert_ldm_unet_checkpoint, WHOLE),
    "sd-vae": (converters.convert_ldm_vae_checkpoint, "first_stage_model."),
}


def arguments_of(model):
    return json.loads(json.dumps({key: value for key, value in model.config.items() if not key.startswith("_")}))


def made_config(report):
    return [line["what"] for line in report["stages"][0]["changed"] if line["names"] == ["config.json"]]


# test_key_maps.py has FLUX.1, and diffusers' converter leaves the `emb_pos` of FLF2V under its native name.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("flux", "wan-flf2v")])
def test_a_map_equals_diffusers_converter_and_returns_bit_for_bit(name, tmp_path):
    case = MODELS[name]
    with torch.device("meta"):
        wide = dict(num_attention_heads=24) if name == "hunyuan-video" else {}
        model = getattr(diffusers, case.model_class)(**case.options | wide)
    # HunyuanVideo's converter fixes the row counts. No converter looks at the columns.
    shapes = {
        key: (len(tensor), *(min(side, 3) for side in tensor.shape[1:])) for key, tensor in model.state_dict().items()
    }
    if case.map == "sd3":
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    source = tiny.save({key: torch.randn(shape) for key, shape in shapes.items()}, tmp_path / "source.safetensors")
    convert, prefix = CONVERTERS[case.map]

    native = tmp_path / "native.safetensors"
    forge("rename", source, native, "--to", "native", *(["--add-prefix", prefix] if prefix else []))
    assert_same_bits(convert(load(native), config=model.config), load(source))
    forge("rename", native, tmp_path / "ours", "--to", "diffusers")
    assert_same_bits(load(tmp_path / "ours/diffusion_pytorch_model.safetensors"), load(source))
    assert forge("inspect", source)["family"] == dict(map=case.map, dialect="diffusers")
    assert forge("inspect", native)["family"] == dict(map=case.map, dialect="native")


@pytest.mark.parametrize("name", MODELS)
def test_diffusers_builds_the_same_model_from_the_config_that_is_made(name, tmp_path):
    case = MODELS[name]
    model = case.build()
    model.save_pretrained(tmp_path / "theirs")
    native = tmp_path / "lone/native.safetensors"
    forge("rename", tmp_path / "theirs", native, "--to", "native")

    given = []
    if case.given:
        [warning] = forge("rename", native, tmp_path / "bare", "--to", "diffusers")["warnings"]
        assert sorted(warning.split("do not settle ")[1].split(";")[0].split(", ")) == sorted(case.given)
        assert not (tmp_path / "bare/config.json").exists()
        given = ["--config", write_json(tmp_path / "given.json", {key: case.options[key] for key in case.given})]
    report = forge("rename", native, tmp_path / "ours", "--to", "diffusers", "--verify", *given)
    assert len(report["warnings"]) == (name == "hunyuan-video") and made_config(report)

    assert read_json(tmp_path / "ours/config.json")["_class_name"] == case.model_class
    loaded = load_strictly(type(model), tmp_path / "ours")
    assert arguments_of(loaded) == arguments_of(model)
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_the_map_sdxl_vae_settles_the_scale_of_the_latents(tmp_path):
    model = MODELS["sdxl-vae"].build()
    source = tiny.save(model.state_dict(), tmp_path / "source.safetensors")
    forge("rename", source, tmp_path / "native.safetensors", "--to", "native")
    assert forge("rename", tmp_path / "native.safetensors", tmp_path / "ours", "--map", "sdxl-vae")["warnings"] == []
    assert arguments_of(load_strictly(type(model), tmp_path / "ours")) == arguments_of(model)


def test_wan_animates_blur_kernels_pass_through_as_in_diffusers_converter(tmp_path):
    names = [f"convs.{block}.{conv}.0.kernel" for block in range(1, 8) for conv in ("conv2", "skip")]
    names += [f"convs.{block}.conv1.0.weight" for block in range(1, 8)] + ["convs.0.0.weight", "convs.8.weight"]
    tensors = {f"motion_encoder.enc.net_app.{name}": torch.randn(4, 4) for name in names}
    forge("rename", tiny.save(tensors, tmp_path / "native.safetensors"), tmp_path / "ours", "--to", "diffusers")
    assert_same_bits(load(tmp_path / "ours"), converters.convert_wan_transformer_to_diffusers(dict(tensors)))
    forge("rename", tmp_path / "ours", tmp_path / "back", "--to", "native")
    assert_same_bits(load(tmp_path / "back"), tensors)


def test_comfyui_computes_what_diffusers_does_and_runs_a_compressed_flux(tmp_path):
    in_writers("-m", "writers.maps_in_comfyui", tmp_path)


RELEASED = {
    "FluxTransformer2DModel": {},
    "Flux2Transformer2DModel": {},
    "WanVACETransformer3DModel": {},
    "LTXVideoTransformer3DModel": {},
    "LTX2VideoTransformer3DModel": dict(rope_type="split"),
    "UNet2DConditionModel": SDXL
    | dict(
        block_out_channels=[320, 640, 1280], transformer_layers_per_block=[1, 2, 10], attention_head_dim=[5, 10, 20]
    ),
}


@pytest.mark.parametrize("model_class", RELEASED)
def test_the_shapes_of_a_released_model_settle_its_config(model_class, tmp_path):
    with torch.device("meta"):
        model = getattr(diffusers, model_class)(**RELEASED[model_class])
    header, end = {}, 0
    for key, tensor in model.state_dict().items():
        header[key] = dict(dtype="BF16", shape=tensor.shape, data_offsets=[end, end := end + 2 * tensor.numel()])
    text = json.dumps(header).encode()
    with open(tmp_path / "sparse.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)

    report = forge("rename", tmp_path / "sparse.safetensors", tmp_path / "out", "--to", "diffusers", "--dry-run")
    assert report["warnings"] == []
    assumed = dict(each.split(" = ") for each in made_config(report)[0].split("released models ")[1].split(", "))
    assert {key: json.loads(value) for key, value in assumed.items()}.items() <= arguments_of(model).items()


def test_umt5_loads_in_transformers_and_gates_as_wans_code_does(tmp_path):
    torch.manual_seed(0)
    sizes = dict(vocab_size=50, d_model=24, d_kv=10, d_ff=40, num_layers=2, num_heads=3)
    model = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.save_pretrained(tmp_path / "theirs")
    native = tmp_path / "lone/native.safetensors"
    forge("rename", tmp_path / "theirs", native, "--to", "native")
    assert forge("rename", native, tmp_path / "ours", "--to", "hf", "--verify")["warnings"] == []
    assert_same_bits(load(tmp_path / "ours"), load(tmp_path / "theirs"))
    loaded = load_strictly(transformers.UMT5EncoderModel, tmp_path / "ours")
    tokens = torch.arange(40)[None]
    assert torch.equal(loaded(tokens).last_hidden_state, model(tokens).last_hidden_state)

    # In Wan's encoder, `gate` is a Linear and then a GELU, and `fc1` has no activation.
    gate, fc1, fc2 = (load(native)[f"blocks.1.ffn.{part}.weight"] for part in ("gate.0", "fc1", "fc2"))
    hidden = torch.randn(5, 24)
    by_wan = (hidden @ fc1.T * torch.nn.functional.gelu(hidden @ gate.T, approximate="tanh")) @ fc2.T
    torch.testing.assert_close(loaded.encoder.block[1].layer[1].DenseReluDense(hidden), by_wan)


RELATIVES = {
    "ChromaTransformer2DModel": dict(num_layers=1, num_single_layers=1),
    "HunyuanVideo15Transformer3DModel": dict(num_layers=1),
    "LTX2VideoTransformer3DModel": dict(num_layers=1, gated_attn=True, cross_attn_mod=True),  # LTX-2.3
    "Lumina2Transformer2DModel": dict(num_layers=1),
    "PixArtTransformer2DModel": dict(num_layers=1),
    "QwenImageTransformer2DModel": dict(num_layers=1),
    "SanaTransformer2DModel": dict(num_layers=1),
    "ControlNetModel": {},
    "UNet2DModel": {},
    "AutoencoderKLFlux2": {},
    "AutoencoderKLWan": {},
    "T5EncoderModel": {},
}


@pytest.mark.parametrize("model_class", RELATIVES)
def test_a_relative_that_has_no_map_is_taken_for_no_family(model_class, tmp_path):
    with torch.device("meta"):
        if model_class == "T5EncoderModel":
            model = transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu"))
        else:
            model = getattr(diffusers, model_class)(**RELATIVES[model_class])
    source = tiny.save({key: torch.zeros(1) for key in model.state_dict()}, tmp_path / "source.safetensors")
    assert forge("inspect", source)["family"] is None
