"""Converts one model in every way, and has each loader that ckptforge names for an output judge it."""

import json
import os
import re
import subprocess
import traceback
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass

from safetensors import safe_open

from .in_transformers import Judge

BOTH = ("transformers", "vllm")
# Each format, as its options, the bits of its codes, and the loaders that it is meant for.
FORMATS = [
    ("--format fp8-channel", 8, BOTH),
    ("--format fp8-block", 8, BOTH),
    ("--format fp8-block --layout compressed-tensors", 8, BOTH),
    ("--format fp8-block --layout deepseek-v4", 8, ("transformers",)),
    ("--format mxfp8", 8, BOTH),
    ("--format mxfp4", 4, BOTH),
    ("--format nvfp4", 4, BOTH),
    ("--format int8", 8, BOTH),
    ("--format int4", 4, BOTH),
    ("--format int4 --asymmetric --group-size 32", 4, BOTH),
    ("--format mxfp8 --layout modelopt", 8, ("vllm",)),
    ("--format nvfp4 --layout modelopt", 4, ("vllm",)),
    ("--format quanto", 8, ("quanto",)),
    ("--qtype qint4", 4, ("quanto",)),
]


TOWERS = ("fp8-channel", "nvfp4", "nvfp4 --layout modelopt")
# Choices that users make, for the models that ask for them.
MORE = {
    "head": {f"quantize --format {name} --include lm_head": 4 for name in ("fp8-channel", "fp8-block", "nvfp4")},
    "fused": {
        "quantize --format nvfp4 --exclude k_proj": 4,
        "quantize --format nvfp4 --include q_proj | quantize --format nvfp4": 4,
    },
    "mix": {
        "quantize --format mxfp8 --include *attn | quantize --format mxfp4": 4,
        "quantize --format nvfp4 --include *attn | quantize --format fp8-channel": 4,
        "quantize --format mxfp8 --layout modelopt --include *attn | quantize --format nvfp4 --layout modelopt": 4,
    },
    "experts": {
        "quantize --format fp8-block --include *attn": 8,
        "quantize --format nvfp4 --include *attn": 4,
        "quantize --format nvfp4 --layout modelopt --include *attn": 4,
        "quantize --format fp8-channel --exclude experts.1": 8,
        "quantize --format mxfp4 | dequantize": 4,
    },
    "towers": {f"quantize --format {name} --include layers --include blocks --allow-unmatched": 4 for name in TOWERS},
    "hybrid": {"hybrid --keep-experts 2 | dequantize": 3},
}


TOWER = re.compile(r"visual|_tower|projector")


@dataclass
class Cell:
    model: str
    loader: str
    command: str
    # Whether it is a format on the whole model or with an exclude, and so counts towards the share that is right.
    counts: bool
    status: str = "no"
    reason: str = ""
    model_class: str = ""
    # Absent for a mix, which the table has no entry for.
    layout: str | None = None
    # What the loader did wrong, or a future for that. Only outputs that are claimed are loaded.
    fault: str | Future | None = None

    @property
    def is_right(self):
        return self.status != "no" and self.fault is None


def forge(*arguments):
    """A refusal is an answer, but any other failure is not."""
    done = subprocess.run([os.environ["CKPTFORGE"], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode in (0, 2), f"{arguments}: {done.stderr}"
    return json.loads(done.stdout) if done.returncode == 0 else {"refusal": done.stderr.strip().splitlines()[-1]}


def largest_layer(source):
    """The layer that holds the most values, so that in a mixture it has experts."""
    sizes = Counter()
    with safe_open(source / "model.safetensors", "pt") as file:
        for name in file.keys():
            if (layer := re.match(r".*?(^|\.)\d+(?=\.)", name)) and not TOWER.search(name):
                sizes[layer[0]] += file.get_tensor(name).numel()
    depth = json.loads((source / "config.json").read_text()).get("num_hidden_layers")
    return max((layer for layer in sizes if not layer.endswith(f"layers.{depth}")), key=sizes.get)


def layout_of(output):
    """As mappings/loaders names it."""
    inspection = forge("inspect", output)
    layouts = list(inspection["layouts"]) or ["plain"]
    is_modelopts = layouts == ["mxfp8"] and inspection["quant_method"] == "modelopt"
    return inspection, None if len(layouts) > 1 else layouts[0] + "/modelopt" * is_modelopts


class Row:
    """The cells of one source."""

    def __init__(self, name, spec, source, work, vllm):
        self.name = name
        self.spec = spec
        self.source = source
        self.work = work
        self.vllm = vllm if spec.get("vllm") else None
        self.judge = Judge(source)
        self.outputs = {}
        self.cells = []

    def convert(self, command):
        """Runs `verb OPTIONS`, or several such joined by ` | `. Returns the report and the folder."""
        if command not in self.outputs:
            earlier, _, last = command.rpartition(" | ")
            report, source = self.convert(earlier) if earlier else ({}, self.source)
            output = self.work / f"{self.name}-{len(self.outputs)}"
            if "refusal" not in report:
                verb, *options = last.split()
                report = forge(verb, source, output, *options, "--verify")
            self.outputs[command] = report, output
        return self.outputs[command]

    def add(self, loader, command, bits, counts=False):
        if loader == "vllm" and not self.vllm:
            return
        cell = Cell(self.name, loader, command, counts, model_class=self.judge.model_class.__name__)
        self.cells.append(cell)
        for cell.command in (command, f"{command} --loader {loader}"):
            report, output = self.convert(cell.command)
            claim = report.get("compatibility", {}).get(loader, {"status": "no", "reason": report.get("refusal", "")})
            cell.status, cell.reason = claim["status"], claim["reason"]
            if cell.status != "no":
                break
        else:
            assert "refusal" in report, f"{self.name}: `{cell.command}` was neither refused nor claimed"
            return
        inspection, cell.layout = layout_of(output)
        assert inspection["compatibility"][loader] == claim, f"{self.name}: inspect disagrees with `{cell.command}`"
        if loader == "vllm":
            cell.fault = self.vllm.judge(self.source_for_vllm(), output, bits, self.spec.get("mtp", False))
            return
        try:
            self.judge.judge(loader, output, bits)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cell.fault = f"{os.path.basename(place.filename)}:{place.lineno} {type(error).__name__} {error}"

    def source_for_vllm(self):
        """vLLM has no rule for some of the names that transformers saves."""
        report, renamed = self.convert("rename --loader vllm")
        return renamed if len(report.get("stages", ())) > 1 else self.source

    def fill(self, only=""):
        """`only` is a regex for the loaders and commands to run."""

        def add(loader, command, *more):
            if re.search(only, f"{loader} {command}"):
                self.add(loader, command, *more)

        layer = largest_layer(self.source)
        for loader in BOTH:
            add(loader, "rename", 16)
        for options, bits, loaders in FORMATS:
            for exclude in ("", f" --exclude {layer}"):
                for loader in loaders:
                    add(loader, f"quantize {options}{exclude}", bits, True)
        add("dfloat11", "cast --dtype bf16 | compress", 16)
        add("transformers", "quantize --format fp8-channel | dequantize", 8)
        for loader in BOTH:
            for command, bits in (item for kind in self.spec.get("more", ()) for item in MORE[kind].items()):
                add(loader, command, bits)
        return self.cells
