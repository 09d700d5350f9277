"""Draws architectures that the matrix does not have, to try the facts where nobody has looked."""

import random

import tomllib
import torch
import transformers

from . import tiny
from .in_transformers import Judge
from .table import ROOT

MOST_PARAMETERS = 20_000_000


def candidates(known):
    """The usual class of each model type that has Linears and no class among `known`, and whether vLLM
    can build it on a CPU."""
    found = {}
    for path in sorted((ROOT / "mappings/models/generated").glob("*.toml")):
        entry = tomllib.loads(path.read_text())
        if "linears" in entry and not known & entry["classes"].keys():
            found[entry["usual-class"]] = entry["classes"][entry["usual-class"]].get("vllm") == "probed"
    return found


def runs_unquantised(name, folder):
    """Not every default config can be shrunk, and not every model takes the usual inputs."""
    try:
        with torch.device("meta"):
            assert sum(weight.numel() for weight in tiny.create(name, {}).parameters()) < MOST_PARAMETERS
        tiny.build(name, {}, folder)
        Judge(folder).judge("transformers", folder, 16)
    except Exception:
        return False
    return True


def draw(count, seed, known, work):
    """Entries as architectures.toml has them. Every other one is a class that vLLM can build too."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    in_vllm = candidates(known)
    names = random.Random(seed).sample(sorted(in_vllm), len(in_vllm))
    pools = [(name for name in names if in_vllm[name]), (name for name in names if not in_vllm[name])]
    specs = {}
    while len(specs) < count:
        name = next(name for name in pools[len(specs) % 2] if runs_unquantised(name, work / name))
        specs[name] = {"source": work / name, "vllm": in_vllm[name]}
    return specs
