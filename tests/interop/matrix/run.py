"""Runs rows of the matrix, and sums them up."""

import contextlib
import io
from concurrent.futures import Future
from pathlib import Path

import tomllib
import torch
import transformers

from . import tiny
from .cells import Row, forge

ARCHITECTURES = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text())
# The loaders whose cells are counted together.
GROUPS = {"transformers with quanto": ("transformers", "quanto"), "vllm": ("vllm",)}
GROUPS |= {loader: (loader,) for loader in ("diffusers", "comfyui", "mmgp")}


def run(specs, work, vllm, only=""):
    """The cells of each model in `specs`. One with a `source` is a folder of the caller's, and the others are built."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # vLLM takes the other core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cells = []
    for name, spec in specs.items():
        source = Path(spec.get("source", work / name))
        # The loaders print progress bars.
        with contextlib.redirect_stderr(io.StringIO()):
            if "demo" in spec:
                forge("demo", work / f"{name}-all")
                source = work / f"{name}-all" / spec["demo"]
            elif "source" not in spec:
                tiny.build(name, spec, source)
            cells += Row(name, spec, source, work, vllm).fill(only)
    torch.set_num_threads(threads)
    for cell in cells:
        if isinstance(cell.fault, Future):
            cell.fault = cell.fault.result()
    return cells


def describe(cell):
    text = f"{cell.model} in {cell.loader}, `{cell.command}`: {cell.status}: {cell.fault or cell.reason}"
    return " ".join(text.split())[:330]


def false_claims(cells):
    return [describe(cell) for cell in cells if cell.fault]


def shares(cells):
    """For each group of loaders, how many of its cells are right, and how many there are."""
    counted = {
        group: [cell for cell in cells if cell.counts and cell.loader in loaders] for group, loaders in GROUPS.items()
    }
    return {group: (sum(cell.is_right for cell in own), len(own)) for group, own in counted.items() if own}
