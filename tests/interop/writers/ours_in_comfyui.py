"""`python -m writers.ours_in_comfyui FOLDER` checks our outputs against ComfyUI's encoders, and runs them in it."""

import sys
from pathlib import Path

import torch
from support import assert_same_bits, forge, load

from .common import save
from .in_comfyui import encode, forward, tiny_wan

# Our options, ComfyUI's format and options, and the most that the model's output may change.
CASES = [
    ("--format int8-convrot --group-size 64", "int8_tensorwise", dict(convrot_groupsize=64), 0.03),
    ("--format int8-convrot", "int8_tensorwise", dict(convrot_groupsize=256), 0.03),
    ("--format mxfp8 --layout comfy", "mxfp8", {}, 0.06),
    ("--format nvfp4 --layout comfy", "nvfp4", {}, 0.2),
]


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def check_bits(ours, plain, format, options):
    modules = [name.removesuffix(".comfy_quant") for name in ours if name.endswith(".comfy_quant")]
    assert len(modules) >= 18
    rotated = dict(per_channel=True, convrot=True) if options else {}
    for module in modules:
        theirs, _ = encode(plain[f"{module}.weight"].float(), format, **options, **rotated)
        assert_same_bits({name: ours[f"{module}.{name}"] for name in theirs}, theirs)


def check_run(file, original, most):
    """Most faults load without a word, so the output must be that of our own decoding, and near the original."""
    decoded = file.with_name("decoded.safetensors")
    forge("dequantize", file, decoded, "--force", "--allow-unscaled")
    found = forward(file)
    assert 0 < error(found, original) < most and error(found, forward(decoded)) < 0.02, file


def main(folder):
    # On this grid the rotation's sums are exact. Otherwise their last bit depends on the order in which a BLAS adds.
    plain = {name: (tensor * 2**14).round() / 2**14 for name, tensor in tiny_wan().items()}
    source, output = folder / "wan.safetensors", folder / "ours.safetensors"
    save(plain, source)
    original = forward(source)
    for options, format, theirs, most in CASES:
        report = forge("quantize", source, output, *options.split(), "--loader", "comfyui", "--verify", "--force")
        assert report["compatibility"]["comfyui"]["status"] != "no"
        check_bits(load(output), plain, format, theirs)
        check_run(output, original, most)

    for layout in ("current", "legacy"):
        forge("quantize", source, output, "--format", "fp8-comfy", "--layout", layout, "--force")
        check_run(output, original, 0.06)
    forge("quantize", source, folder / "modelopt", "--format", "nvfp4", "--layout", "modelopt")
    forge("quantize", folder / "modelopt", output, "--format", "nvfp4", "--layout", "comfy", "--verify", "--force")
    check_run(output, original, 0.2)
    for name, dtype in [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]:
        forge("cast", source, output, "--dtype", name, "--verify", "--force")
        assert_same_bits(
            load(output), {key: value.to(dtype) if value.dim() > 1 else value for key, value in plain.items()}
        )
        check_run(output, original, 0.2)


torch.manual_seed(0)
torch.set_grad_enabled(False)
main(Path(sys.argv[1]))
