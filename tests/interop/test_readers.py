"""Each reader against the decoder of the library that writes the format, on files that the library made."""

import json

import pytest
import torch
from safetensors import safe_open
from support import forge, in_writers, load

DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
LIBRARIES = ["compressed_tensors", "gptq", "bitsandbytes", "mlx", "torchao", "comfyui", "modelopt", "quark"]


def check(case, work):
    expected = load(case / "expected.safetensors")
    with safe_open(case / "expected.safetensors", "pt") as file:
        rounds_otherwise = json.loads(file.metadata()["rounds_otherwise"])
    [dtype] = {tensor.dtype for tensor in expected.values()}
    source = case / "model"
    assert "unknown" not in forge("inspect", source)["layouts"]
    forge("verify", source)
    forge("dequantize", source, work / "plain", "--dtype", DTYPES[dtype], "--verify")
    found = load(work / "plain")
    for name, wanted in expected.items():
        tolerance = 4 * torch.finfo(dtype).eps * float(wanted.abs().max()) * rounds_otherwise
        torch.testing.assert_close({name: found[name]}, {name: wanted}, rtol=0, atol=tolerance)
    assert all(name.rsplit(".")[-1] in ("weight", "bias", "modulation") or name in expected for name in found)
    assert forge("inspect", work / "plain").get("quant_method") is None

    # A rename takes every piece along.
    forge("rename", source, work / "renamed", "--sub", r"\.0\.", ".7.", "--verify")
    forge("dequantize", work / "renamed", work / "plain", "--dtype", DTYPES[dtype], "--force")
    renamed = load(work / "plain")
    assert all(torch.equal(renamed[name.replace(".0.", ".7.")], tensor) for name, tensor in found.items())


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_values_are_the_writers_own(library, tmp_path):
    in_writers("-m", "writers", library, tmp_path / "cases")
    cases = sorted((tmp_path / "cases").glob("[!.]*"))
    faults = []
    for case in cases:
        (work := tmp_path / case.name).mkdir()
        try:
            check(case, work)
        except AssertionError as error:
            faults.append(f"{case.name}: {error}")
    assert cases and faults == []
