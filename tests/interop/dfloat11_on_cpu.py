"""Runs the unmodified dfloat11 package with no GPU, by standing in for cupy.

The stand-in kernel follows the GPU kernel's rules: one lane for each 64-bit chunk, which starts at its gap;
values placed by `output_positions`; and a launch limit of 48 KiB of shared memory.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

SHARED_MEMORY_LIMIT = 48 * 1024
FIRST_POINTER = 240
BLOCKS_AT_ONCE = 64


def _view(address: int, count: int, element: Any = ctypes.c_uint8) -> np.ndarray:
    return np.ctypeslib.as_array((element * count).from_address(address))


def _decode_lanes(luts: np.ndarray, stream: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The exponents that start in each chunk, a row a chunk, padded with -1."""
    lanes = len(gaps)
    padded = np.zeros(lanes * 8 + 16, np.int64)
    padded[: len(stream)] = stream
    windows = padded[:-4] << 32 | padded[1:-3] << 24 | padded[2:-2] << 16 | padded[3:-1] << 8 | padded[4:]
    live = np.arange(lanes)
    bit = live * 64 + gaps
    exponents = np.full((lanes, 64), -1, np.int16)
    for step in range(64):
        window = windows[bit[live] >> 3] >> (8 - (bit[live] & 7))
        cell = luts[0, (window >> 24) & 255]
        for shift in (16, 8, 0):
            points = cell >= FIRST_POINTER
            cell[points] = luts[256 - cell[points], (window[points] >> shift) & 255]
        if not luts[-1, cell].all():
            raise RuntimeError("a code of length zero: the GPU kernel would never finish")
        exponents[live, step] = cell
        bit[live] += luts[-1, cell]
        live = live[bit[live] < live * 64 + 64]
    return exponents


def _launch(grid: tuple[int], block: tuple[int], shared_mem: int, args: list[int]) -> None:
    if shared_mem > SHARED_MEMORY_LIMIT:
        raise RuntimeError(f"{shared_mem} B of shared memory: a GPU would refuse this launch")
    blocks, threads = grid[0], block[0]
    luts_at, stream_at, raw_at, positions_at, gaps_at, out_at, rows, stream_bytes, count = args
    luts = _view(luts_at, rows * 256).reshape(rows, 256).astype(np.int64)
    stream, raw, out = _view(stream_at, stream_bytes), _view(raw_at, count), _view(out_at, count, ctypes.c_uint16)
    positions = np.append(_view(positions_at, blocks, ctypes.c_uint32), count).astype(np.int64)
    gaps = np.unpackbits(_view(gaps_at, blocks * threads * 5 // 8)).reshape(-1, 5) @ [16, 8, 4, 2, 1]

    for first in range(0, blocks, BLOCKS_AT_ONCE):
        start, end = first * threads, min(blocks, first + BLOCKS_AT_ONCE) * threads
        decoded = _decode_lanes(luts, stream[start * 8 : end * 8 + 16], gaps[start:end])
        for index, lanes in enumerate(decoded.reshape(-1, threads * 64), first):
            low, high = positions[index], min(positions[index + 1], count)
            exponents = lanes[lanes >= 0][: high - low].astype(np.uint16)
            if len(exponents) < high - low:
                raise RuntimeError(f"block {index}: output_positions disagrees with the stream")
            rest = raw[low:high].astype(np.uint16)
            out[low:high] = (rest & 128) << 8 | exponents << 7 | rest & 127


def _stand_in(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(members)


@functools.cache
def install() -> ModuleType:
    """Returns the dfloat11 module. Call it before anything else imports that."""
    _stand_in(
        "cupy",
        RawModule=lambda path: SimpleNamespace(get_function=lambda name: _launch),
        ndarray=type("ndarray", (), {}),
        cuda=SimpleNamespace(Device=lambda index: contextlib.nullcontext()),
    )
    if not importlib.util.find_spec("pkg_resources"):
        _stand_in("pkg_resources", resource_filename=lambda package, file: file)
    # dfloat11 looks for it where it was before transformers 5.
    no_init_weights = importlib.import_module("transformers.initialization").no_init_weights
    vars(importlib.import_module("transformers.modeling_utils")).setdefault("no_init_weights", no_init_weights)
    return importlib.import_module("dfloat11")
