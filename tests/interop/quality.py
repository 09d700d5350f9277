"""Prints the mean KL divergence of Granite's hybrids from the original, as the table in docs/hybrid.md.

    CKPTFORGE=target/release/ckptforge "$(tests/interop/environment)/bin/python" tests/interop/quality.py [IMATRIX]

Each variant is built by ckptforge, dequantised, and run in transformers. The texts are the starts of four topics
of the manual that comes with Python. An imatrix of Granite adds a row.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOPICS = ["execmodel", "exceptions", "objects", "import"]
TOKENS = 384
LAYERS, EXPERTS, KEPT = 24, 32, 8
SEEDS = range(4)


def variants(source: str, imatrices: list[str]) -> dict[str, list[dict[str, Any]]]:
    """The stages of each row."""
    hybrid = {"kind": "hybrid", "keep-experts": KEPT}
    tier = {"kind": "quantize", "format": "mxfp8", "include": "self_attn"}
    nf3 = {"kind": "quantize", "format": "nf3", "include": "block_sparse_moe"}
    rows: dict[str, list[dict[str, Any]]] = {
        "MXFP8 tier alone": [tier],
        "all experts NVFP4": [hybrid | {"keep-experts": EXPERTS}],
        "all experts NF3, weighted": [tier, nf3],
        "all experts NF3, absmax": [tier, nf3 | {"scale-rule": "absmax"}],
        "a quarter kept by `score`": [hybrid],
    }
    for imatrix in imatrices:
        command = [os.environ["CKPTFORGE"], "score", source, "--importance", imatrix]
        ranking = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        rows["a quarter kept by `score --importance`"] = [hybrid | {"scores": ranking}]
    for seed in SEEDS:
        chance = random.Random(seed)
        scores = {layer: [chance.random() for _ in range(EXPERTS)] for layer in range(LAYERS)}
        rows[f"a quarter kept at random, seed {seed}"] = [hybrid | {"scores": scores}]
    return rows


def build(source: str, stages: list[dict[str, Any]], folder: Path) -> tuple[int, dict[str, Any]]:
    """The variant's size, and its decoded weights under the names that transformers holds them by."""
    back = [{"kind": "dequantize"}, {"kind": "rename", "to": "granite-stacked"}]
    sizes = []
    for start, recipe, end in [(source, stages, "quantised"), (folder / "quantised", back, "decoded")]:
        (folder / "recipe.json").write_text(json.dumps({"stage": recipe}))
        command = [os.environ["CKPTFORGE"], "run", str(start), str(folder / end), "--force", "--json", "--recipe"]
        done = subprocess.run([*command, str(folder / "recipe.json")], check=True, capture_output=True)
        sizes.append(json.loads(done.stdout)["output"]["bytes"])
    return sizes[0], load_file(folder / "decoded/model.safetensors")


def main() -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source).eval()
    tokens = torch.tensor([tokenizer(" ".join(topics[topic].split())).input_ids[:TOKENS] for topic in TOPICS])
    torch.set_grad_enabled(False)
    original = model(tokens).logits.float().log_softmax(-1)

    print("| variant | MB | mean KL |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, stages in variants(source, sys.argv[1:2]).items():
            size, weights = build(source, stages, Path(folder))
            assert model.load_state_dict(weights, strict=False).missing_keys == ["lm_head.weight"]
            found = model(tokens).logits.float().log_softmax(-1)
            divergence = (original.exp() * (original - found)).sum(-1).mean()
            print(f"| {name} | {size / 1e6:.0f} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    main()
