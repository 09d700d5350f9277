"""Prints the mean KL divergence of quantised models from their originals, as the tables in docs/hybrid.md.

    export CKPTFORGE=target/release/ckptforge PYTHONPATH=python
    "$(tests/interop/environment)/bin/python" tests/interop/quality.py granite [IMATRIX]...
    "$(tests/interop/environment)/bin/python" tests/interop/quality.py smollm [IMATRIX]...

Each variant is built by ckptforge, dequantised, and run in transformers. The texts are the starts of four topics of
the manual that comes with Python. No imatrix is made from them, and the searches were tuned on others.
Without an IMATRIX, one is made by `ckptforge.calibrate`.
"""

import argparse
import inspect
import json
import os
import subprocess
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from ckptforge.calibrate.run import calibrate
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOPICS = ["execmodel", "exceptions", "objects", "import"]
TOKENS = 384
EXPERTS, KEPT = 32, 8
REPOSITORY = Path(__file__).parents[2]

Stage = dict[str, Any]


def calibration_text() -> str:
    """A licence and source code, of about 5,000 tokens."""
    licence = " ".join((REPOSITORY / "LICENSE-APACHE").read_text().split())
    return licence + "\n\n" + inspect.getsource(textwrap)[:12000]


def forge(*arguments: object) -> Any:
    command = [os.environ["CKPTFORGE"], *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def variants(name: str, source: str) -> dict[str, Stage]:
    """The stage of each row. Granite's attention stays exact."""
    if name == "smollm":
        stages: dict[str, Stage] = {format: {"format": format} for format in ["nvfp4", "mxfp4", "nf3"]}
        stages["int4"] = {"format": "int4", "group-size": 64}
        stages["asymmetric int4"] = stages["int4"] | {"asymmetric": True}
        return {row: {"kind": "quantize"} | stage for row, stage in stages.items()}
    hybrid = {"kind": "hybrid", "dense": "bf16"}
    quarter = forge("hybrid", source, "unwritten", "--dense=bf16", f"--keep-experts={KEPT}", "--dry-run")
    return {
        "a quarter of each layer's experts kept": hybrid | {"keep-experts": KEPT},
        "the same size by `--fit`": hybrid | {"fit": quarter["output"]["bytes"]},
        "all experts NF3": {"kind": "quantize", "format": "nf3", "include": "block_sparse_moe"},
        "all experts NVFP4": hybrid | {"keep-experts": EXPERTS},
    }


def build(source: str, stage: Stage, folder: Path) -> dict[str, Any]:
    """The variant's decoded weights, under the names that transformers holds them by."""
    back: list[Stage] = [{"kind": "dequantize"}]
    if stage["kind"] == "hybrid" or "include" in stage:
        back.append({"kind": "rename", "to": "granite-stacked"})
    for start, recipe, end in [(source, [stage], "quantised"), (folder / "quantised", back, "decoded")]:
        (folder / "recipe.json").write_text(json.dumps({"stage": recipe}))
        forge("run", start, folder / end, "--force", "--verify", "--recipe", folder / "recipe.json")
    return dict(load_file(folder / "decoded/model.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("imatrices", nargs="*", type=lambda name: Path(name).resolve())
    parser.add_argument("--calibrate", action="store_true", help="add a column from calibrate to the given ones")
    arguments = parser.parse_args()
    source = snapshot_download(MODELS[arguments.model], allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        imatrices = list(arguments.imatrices)
        if arguments.calibrate or not imatrices:
            (folder / "text.txt").write_text(calibration_text())
            imatrices.append(folder / "calibrate.gguf")
            calibrate(source, folder / "text.txt", imatrices[-1], dtype="float32")

        tokenizer = AutoTokenizer.from_pretrained(source)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
        tokens = torch.tensor([tokenizer(" ".join(topics[topic].split())).input_ids[:TOKENS] for topic in TOPICS])
        torch.set_grad_enabled(False)
        original = model(tokens).logits.log_softmax(-1)

        def divergence(stage: Stage) -> float:
            assert model.load_state_dict(build(source, stage, folder), strict=False).missing_keys == ["lm_head.weight"]
            return float((original.exp() * (original - model(tokens).logits.log_softmax(-1))).sum(-1).mean())

        print("| variant | without |", " | ".join(imatrix.name for imatrix in imatrices), "|")
        print("|---|---|" + "---|" * len(imatrices))
        for name, stage in variants(arguments.model, source).items():
            plain = divergence(stage)
            steered = [divergence(stage | {"importance": str(imatrix)}) for imatrix in imatrices]
            cells = " | ".join(f"{figure:.4f} ({figure / plain:.2f})" for figure in steered)
            print(f"| {name} | {plain:.4f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
