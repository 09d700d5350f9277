"""The CUDA kernels and their host code, on the stand-in driver. It shows their logic, and not their speed."""

import importlib.metadata
import json
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
import stand_in
import torch
from safetensors.torch import load_file, save_file
from stand_in import FAULT, ROOT, Driver, Edit
from support import forge

CUDA = ["--device", "cuda"]
UP = "model.layers.0.mlp.up_proj.weight"

# Faults in the encoders and the decoders, each with the checks that it must fail.
WRONG_VALUES: list[tuple[Edit, list[str]]] = [
    (
        ("decode.cuh", "zero_point) * shared.scale", "zero_point) * shared.scale * 2"),
        ["decode mxfp8", "decode fp8 by row"],
    ),
    (("df11_decode.cuh", "| (raw & 0x7f7f7f7f)", "| (raw & 0x7f7f7f7e)"), ["decode df11"]),
    (("df11_encode.cuh", "if (room > 0) stream", "if (room > 7) stream"), ["encode df11"]),
    (("encode_scaled.cuh", "scale = epsilon", "scale = 1"), ["encode fp8 by row", "encode fp8 by block"]),
    (("encode_grouped.cuh", "bits_of(largest) + carry", "bits_of(largest)"), ["encode mxfp8", "encode mxfp4"]),
    (("encode_grouped.cuh", "1.0f / 512.0f", "1.0f / 256.0f"), ["encode nvfp4"]),
    (("encode_grouped.cuh", "loss < least", "loss <= least"), ["encode nf3"]),
]
BLIND_COMPARISONS: list[Edit] = [
    ("compare.cuh", "EACH(i, 4) any", "EACH(i, 3) any"),
    ("compare.cuh", "at < values; at++", "at + 1 < values; at++"),
]
OVERRUN: Edit = ("decode.cuh", "(count - 1) / RUN)", "(count + 256) / RUN)")
NO_BARRIER: Edit = ("df11_decode.cuh", "end));\n        __syncthreads();", "end));")


@pytest.fixture(scope="module")
def official() -> Path:
    return Path(str(importlib.metadata.distribution("dfloat11").locate_file("dfloat11/decode.ptx")))


@pytest.fixture(scope="module")
def common(tmp_path_factory: pytest.TempPathFactory) -> list[Path]:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the stand-in driver needs g++ on x86-64 Linux")
    return stand_in.build_common(tmp_path_factory.mktemp("common"))


@pytest.fixture(scope="module")
def driver(tmp_path_factory: pytest.TempPathFactory, common: list[Path], official: Path) -> Driver:
    return stand_in.build(tmp_path_factory.mktemp("driver"), common, [], official.read_text())


def save_model(folder: Path, rows: int, thin_rows: int = 40) -> Path:
    torch.manual_seed(0)
    shapes = {UP: (rows, 864), UP.replace("up", "down"): (thin_rows, 96), "model.norm.weight": (63,)}
    folder.mkdir()
    tensors = {name: (torch.randn(shape) / 50).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path: Path) -> Path:
    """With ragged edges, and a weight of more than one of the device's pieces."""
    return save_model(tmp_path / "model", 1301)


@pytest.fixture
def small(tmp_path: Path) -> Path:
    return save_model(tmp_path / "small", 70)


def assert_as_on_cpu(driver: Driver, status: int, output: Path, source: Path, *options: object, **settings: str) -> Any:
    """Every figure must be equal, to the last bit."""
    on_cpu = driver.report(status, "verify", output, "--against", source)
    on_device = driver.report(status, "verify", output, "--against", source, *CUDA, *options, **settings)
    assert "stand-in" in on_device["device"] and "device" not in on_cpu
    assert all(on_device[key] == on_cpu[key] for key in ("lossy", "errors"))
    assert [check for check in on_device["checks"] if "kernel" not in check] == on_cpu["checks"]
    return on_device


def test_gpu_check_runs_every_kernel_and_reports_no_timings(driver: Driver, official: Path) -> None:
    report = driver.report(0, "gpu-check", "--official-ptx", official)
    entries = re.findall(r"\.entry (\w+)", (ROOT / "kernels/sm_89.ptx").read_text())
    assert {kernel for check in report["checks"] for kernel in check["kernels"]} == {*entries, "decode", "copy"}
    assert report["speeds"] == [] and report["df11_speedup"] is None and "no clock" in report["warnings"][0]


def test_gpu_check_passes_on_a_gpu_with_no_fp8_instructions(common: list[Path], tmp_path: Path) -> None:
    assert stand_in.build(tmp_path, common, [], capability=70).report(0, "gpu-check")["checks"]


@pytest.mark.parametrize(
    "options",
    [
        "quantize --qtype qfloat8",
        "quantize --qtype e5m2",
        "quantize --qtype qfloat8_e4m3fnuz",
        "quantize --qtype qint8",
        "quantize --qtype qint4",
        "quantize --format fp8-block",
        "quantize --format fp8-block --layout deepseek-v4",
        "quantize --format fp8-comfy",
        "quantize --format mxfp8 --scale-rule floor",
        "quantize --format mxfp4",
        "quantize --format nvfp4",
        "quantize --format nvfp4 --layout modelopt",
        "quantize --format nf3",
        "quantize --format int4 --group-size 32",
        "quantize --format int4 --group-size 32 --asymmetric",
        "quantize --format int8",
        "quantize --format int8-convrot --group-size 16",
        "cast --dtype e4m3",
        "cast --dtype f16",
    ],
)
def test_every_format_has_the_figures_of_the_cpu(driver: Driver, model: Path, tmp_path: Path, options: str) -> None:
    thin_too = ["--include", "*_proj"] if "fp8-block" in options else []
    forge(*options.split(), model, tmp_path / "out", *thin_too)
    report = assert_as_on_cpu(driver, 0, tmp_path / "out", model)
    assert len(report["lossy"]) >= 2
    assert ("decoded on the CPU: model.layers.0.mlp" in str(report["warnings"])) == ("qint4" in options)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_comfyuis_tiled_scales_have_the_figures_of_the_cpu(driver: Driver, tmp_path: Path, name: str) -> None:
    # This layout takes rows in multiples of the group's size. The last tile of 128 scale rows is still ragged.
    model = save_model(tmp_path / "model", 1312, thin_rows=96)
    forge("quantize", model, tmp_path / "out", "--format", name, "--layout", "comfy")
    report = assert_as_on_cpu(driver, 0, tmp_path / "out", model)
    assert len(report["lossy"]) == 2 and "decoded on the CPU" not in str(report["warnings"])


def test_a_quantised_source_is_decoded_on_the_device_too(driver: Driver, small: Path, tmp_path: Path) -> None:
    forge("quantize", small, tmp_path / "nvfp4", "--format", "nvfp4")
    forge("dequantize", tmp_path / "nvfp4", tmp_path / "back")
    # With no manifest, as another tool's output.
    save_file(load_file(tmp_path / "back/model.safetensors"), tmp_path / "theirs.safetensors")
    report = assert_as_on_cpu(driver, 0, tmp_path / "theirs.safetensors", tmp_path / "nvfp4")
    assert report["lossy"][0]["relative_rms"] > 0 and "decoded on the CPU" not in str(report["warnings"])


def test_damage_gets_the_verdict_of_the_cpu(driver: Driver, small: Path, tmp_path: Path) -> None:
    forge("quantize", small, tmp_path / "out", "--format", "mxfp8")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "out/model.safetensors").items()}
    tensors[UP].view(torch.uint8)[3, :48] = 0
    tensors["model.norm.weight"][-1] += 1
    save_file(tensors, tmp_path / "out/model.safetensors")
    errors = json.dumps(assert_as_on_cpu(driver, 1, tmp_path / "out", small)["errors"])
    assert "beyond the e4m3 budget" in errors and "bit for bit are not: model.norm.weight" in errors


def test_a_wrong_official_kernel_is_told_from_ours(
    common: list[Path], official: Path, small: Path, tmp_path: Path
) -> None:
    idle = re.sub(r"st\.global.*", "", official.read_text())
    faulty = stand_in.build(tmp_path, common, [OVERRUN], idle)
    forge("compress", small, tmp_path / "df11", "--for", "storage")
    report = faulty.report(1, "verify", tmp_path / "df11", *CUDA, "--official-ptx", official)
    assert len(report["errors"]) == 1 and "dfloat11's kernel and the CPU" in report["errors"][0]

    # The same build shows that the sanitizer is awake.
    done = faulty.run("gpu-check")
    assert done.returncode == FAULT and "heap-buffer-overflow" in done.stderr


def test_planted_faults_fail_both_commands(common: list[Path], small: Path, tmp_path: Path) -> None:
    faulty = stand_in.build(tmp_path, common, [edit for edit, _ in WRONG_VALUES])
    report = faulty.report(1, "gpu-check")
    failed = {check["name"] for check in report["checks"] if check["failed"]}
    assert re.search(r"scale bytes\[\d+\] is 0x\w+, and the CPU's is 0x", str(report["errors"]).replace("\\", ""))
    assert "no clock" in report["warnings"][0], "a failed case must not stop the timing"
    assert failed >= {name for _, names in WRONG_VALUES for name in names}
    assert not failed & {"compare bytes", "compare values", "encode nf3 absmax"}
    for index, (options, words) in enumerate([("quantize", "beyond"), ("compress --for storage", "differently")]):
        forge(*options.split(), small, tmp_path / str(index), "--verify")
        assert words in faulty.report(1, "verify", tmp_path / str(index), "--against", small, *CUDA)["errors"][0]


def test_gpu_check_finds_comparisons_that_miss_a_value(common: list[Path], tmp_path: Path) -> None:
    done = stand_in.build(tmp_path, common, BLIND_COMPARISONS).run("gpu-check")
    assert done.returncode == 1
    assert re.findall(r"FAILED +(.*):", done.stdout) == ["compare bytes", "compare values"]


def test_the_stand_in_finds_a_missing_barrier(common: list[Path], small: Path, tmp_path: Path) -> None:
    forge("compress", small, tmp_path / "df11", "--for", "storage")
    done = stand_in.build(tmp_path, common, [NO_BARRIER]).run("verify", tmp_path / "df11", *CUDA)
    assert done.returncode == FAULT and "shared memory" in done.stderr


def test_no_device_and_no_memory_are_clear_errors(driver: Driver, model: Path) -> None:
    for command in (["gpu-check"], ["verify", str(model), "--against", str(model), *CUDA]):
        assert "finds no device" in driver.report(3, *command, STAND_IN_DEVICES="0")["errors"][0]
        assert "out of memory" in driver.report(3, *command, STAND_IN_MEMORY="100000")["errors"][0]


def test_gpu_check_reports_the_cases_before_the_device_failed(driver: Driver) -> None:
    report = driver.report(3, "gpu-check", STAND_IN_MEMORY="100000")
    assert not report["ok"] and "the case was " in report["errors"][0]
    assert sum(check["cases"] for check in report["checks"]) > 500


def test_a_driver_that_lacks_a_call_is_a_clear_error(common: list[Path], tmp_path: Path) -> None:
    stand_in.compiler("-shared", "-x", "c++", "/dev/null", "-o", tmp_path / "libcuda.so.1")
    assert "lacks cuInit" in Driver(tmp_path).report(3, "gpu-check")["errors"][0]


def test_a_toolkits_stub_does_not_hide_the_driver(driver: Driver, small: Path, tmp_path: Path) -> None:
    stand_in.compiler("-shared", "-x", "c++", "/dev/null", "-o", tmp_path / "libcuda.so")
    forge("quantize", small, tmp_path / "out")
    assert_as_on_cpu(driver, 0, tmp_path / "out", small, LD_LIBRARY_PATH=f"{tmp_path}:{driver.folder}")


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8"])
def test_smollm_quantised(driver: Driver, smollm: Path, tmp_path: Path, format: str) -> None:
    forge("quantize", smollm, tmp_path / "out", "--format", format, "--include", "*_proj")
    # Its embedding alone is larger than this.
    report = assert_as_on_cpu(driver, 0, tmp_path / "out", smollm, "--threads", 2, STAND_IN_MEMORY=str(32 << 20))
    assert len(report["lossy"]) == 210


def test_smollm_compressed(driver: Driver, smollm: Path, official: Path, tmp_path: Path) -> None:
    forge("compress", smollm, tmp_path / "out")
    report = assert_as_on_cpu(driver, 0, tmp_path / "out", smollm, "--official-ptx", official)
    assert sum("30 DF11 groups decode to the same bits" in check for check in report["checks"]) == 2
