"""GGUF's blocks against ggml's own encoders and the `gguf` package's decoders, on rows chosen to be hard."""

import ctypes
import functools
import os
import subprocess

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from support import forge

Type = gguf.GGMLQuantizationType
WIDTH = 768
ROWS = 11

# The mix whose base is each type. MXFP4 is for experts only.
MIXES = {name: name for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "IQ4_NL", "IQ4_XS")}
MIXES |= {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}


@functools.cache
def ggml():
    return ctypes.CDLL(str(llama_cpp.programs().parent / "lib/libggml-base.so"))


def ggml_blocks(kind, values, importance=None):
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(rows.shape, Type[kind]), np.uint8)
    source, target, weights = (
        ctypes.c_void_p(None if array is None else array.ctypes.data) for array in (rows, blocks, importance)
    )
    ggml().ggml_quantize_chunk(int(Type[kind]), source, target, *map(ctypes.c_int64, (0, *rows.shape)), weights)
    return blocks.reshape(-1, gguf.GGML_QUANT_SIZES[Type[kind]][1])


def hard_rows():
    random = np.random.default_rng(1)
    shape = (ROWS, WIDTH)

    def bell():
        return random.standard_normal(shape)

    def shared(run, least, most):
        return np.repeat(random.uniform(least, most, (ROWS, WIDTH // run)), run, axis=1)

    just_under_a_power = 2 ** shared(32, -30, 8).round() * (1 - shared(32, 0, 40).round() * 2**-24)
    kinds = [
        bell() * 0.02,
        random.standard_t(1.5, shape) * 0.01,
        bell() * (random.random(shape) < 0.05),
        bell() * 0,
        np.where(bell() > 0, bell() * 0, abs(bell())),
        shared(32, -1, 1),
        shared(32, -1, 1) * (1 + bell() * 10 ** shared(32, -8, -2)),
        (abs(bell()) + 1) * np.sign(shared(32, -1, 1)),
        random.integers(-8, 9, shape) / 4,
        random.integers(-254, 255, shape) / 2,
        bell() * 10 ** shared(256, -46, -3),
        bell() * 10 ** shared(16, -46, 1),
        bell() * 1e-39,
        bell() * 2000,
        np.sign(bell()) * just_under_a_power,
    ]
    return np.concatenate(kinds).astype(np.float32)


def importances():
    """None, a usual one, one with columns and whole groups of zeros, and one of every magnitude."""
    random = np.random.default_rng(2)
    holes = random.random(WIDTH) * (random.random(WIDTH) < 0.3) * np.repeat(random.random(WIDTH // 32) < 0.7, 32)
    made = [np.exp(2 * random.standard_normal(WIDTH)), holes, 10 ** random.uniform(-20, 12, WIDTH)]
    return [None, *(importance.astype(np.float32) for importance in made)]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def expert(layer):
    return f"blk.{layer}.ffn_up_exps.weight"


def write_model(path, tensors):
    """Each of `tensors` becomes the one expert of a layer, to which every mix gives its base type."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(tensors))
    writer.add_head_count(1)
    for layer, tensor in enumerate(tensors):
        if tensor.dtype == torch.bfloat16:
            writer.add_tensor(expert(layer), tensor[None].view(torch.uint8).numpy(), raw_dtype=Type.BF16)
        else:
            writer.add_tensor(expert(layer), tensor[None].numpy())
    return finish(writer)


def write_imatrix(path, by_layer):
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for layer, importance in enumerate(by_layer):
        if importance is not None:
            writer.add_tensor(f"{expert(layer)}.in_sum2", importance[None])
            writer.add_tensor(f"{expert(layer)}.counts", np.ones((1, 1), np.float32))
    return finish(writer)


@pytest.mark.parametrize("simd", ["best", "baseline"])
@pytest.mark.parametrize("kind", MIXES)
def test_blocks_equal_ggmls(kind, simd, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFORGE_SIMD", simd)
    rows = torch.from_numpy(hard_rows())
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    takes_importance = kind not in ("Q8_0", "MXFP4")
    weightings = importances() if takes_importance else [None]
    cases = [(rows.to(dtype), importance) for dtype in dtypes for importance in weightings]
    source = write_model(tmp_path / "source.gguf", [values for values, _ in cases])
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", [importance for _, importance in cases])
    options = ["--importance", imatrix] if takes_importance else []
    forge("quantize", source, tmp_path / "ours.gguf", "--format", MIXES[kind], *options)

    written = llama_cpp.tensors(tmp_path / "ours.gguf")
    for layer, (values, importance) in enumerate(cases):
        theirs = ggml_blocks(kind, values.float().numpy(), importance)
        found_kind, _, data = written[expert(layer)]
        assert found_kind == kind
        ours = np.frombuffer(data, np.uint8).reshape(theirs.shape)
        if kind == "MXFP4":
            # For an amax just over 2^-126 ggml writes a scale that its own validation refuses.
            refused = theirs[:, 0] == 255
            assert refused.mean() < 0.01 and not ours[refused, 0].any()
            ours, theirs = ours[~refused], theirs[~refused]
        assert np.flatnonzero((ours != theirs).any(axis=1)).tolist() == [], layer


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1", "Q4_K", "Q6_K"])
@pytest.mark.parametrize(("value", "reason"), [(np.nan, "NaN"), (-np.inf, "infinity"), (5e8, "so large")])
def test_what_llama_quantize_refuses_is_refused(kind, value, reason, tmp_path):
    rows = hard_rows()[:ROWS]
    rows[7, 300] = value
    if np.isfinite(value):
        blocks = ggml_blocks(kind, rows)
        is_valid = ggml().ggml_validate_row_data
        is_valid.restype = ctypes.c_bool
        assert not is_valid(int(Type[kind]), ctypes.c_void_p(blocks.ctypes.data), ctypes.c_size_t(blocks.size))
    source = write_model(tmp_path / "source.gguf", [torch.from_numpy(rows)])
    command = [os.environ["CKPTFORGE"], "quantize", source, tmp_path / "ours.gguf", "--format", MIXES[kind]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and reason in done.stderr and expert(0) in done.stderr
    assert not (tmp_path / "ours.gguf").exists()


def test_any_blocks_decode_as_in_the_gguf_package(tmp_path):
    random = np.random.default_rng(3)
    writer = gguf.GGUFWriter(tmp_path / "blocks.gguf", "llama")
    writer.add_block_count(1)
    expected = {}
    for kind in [*MIXES, "NVFP4"]:
        blocks = random.integers(0, 256, gguf.quant_shape_to_byte_shape((64, WIDTH), Type[kind]), np.uint8)
        writer.add_tensor(f"{kind}.weight", blocks, raw_dtype=Type[kind])
        with np.errstate(all="ignore"):
            expected[f"{kind}.weight"] = gguf.dequantize(blocks, Type[kind]).ravel()
    forge("dequantize", finish(writer), tmp_path / "floats.gguf", "--dtype", "f32")

    written = llama_cpp.tensors(tmp_path / "floats.gguf")
    assert sorted(written) == sorted(expected)
    for name, theirs in expected.items():
        ours = np.frombuffer(written[name][2], np.float32)
        numbers = ~np.isnan(theirs)
        assert np.array_equal(np.isnan(ours), ~numbers), name
        assert np.array_equal(ours[numbers].view(np.uint32), theirs[numbers].view(np.uint32)), name
