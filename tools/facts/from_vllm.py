"""Adds vLLM's facts to the entries. Usage: from_vllm.py WORK classes, or from_vllm.py WORK PART PARTS [MODEL_TYPE...]

It builds each class on the meta device under a quantisation config that only takes notes, and follows a
sample's tensors into the parameters. It writes WORK/TYPE.vllm.
"""

import importlib
import json
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import tomllib
import torch
import vllm_on_cpu
from entry import Table, by_parent, template
from tracing import Origins
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import _VLLM_MODELS, ModelRegistry

EXTRA_KEYS = tomllib.loads(Path(__file__).with_name("configs.toml").read_text())["vllm"]
NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
EMPTY = torch.empty
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
BLOCK = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": FP8 | {"strategy": "channel", "dynamic": False},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
# The spellings of an expert's gate, up and down projections.
EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


@dataclass
class Question:
    """A module's question to the quantisation config, with what that config had been told by then."""

    name: str
    mappers: list[Any]
    packed: dict[str, list[str]]

    def is_ignored(self, entries: list[str], name: str | None = None) -> bool:
        """Whether an ignore list with these entries would reach the module, or the one called `name`."""
        for mapper in self.mappers:
            entries = mapper.apply_list(entries)
        try:
            return bool(should_ignore_layer(name or self.name, entries, self.packed))
        except ValueError:
            return False


class Notes:
    """What a model's modules asked of its quantisation config. Every answer is that the module is plain."""

    def __init__(self) -> None:
        # Keyed by the module and not its id, which another may get when a class builds one and drops it.
        self.questions: dict[Any, list[Question]] = defaultdict(list)
        mappers: list[Any] = []

        def ask(config: Any, layer: Any, layer_name: str) -> None:
            self.questions[layer].append(Question(layer_name, [*mappers], {**config.packed_modules_mapping}))

        CompressedTensorsConfig.get_scheme_dict = ask
        CompressedTensorsConfig.apply_vllm_mapper = lambda config, mapper: mappers.append(mapper)


def with_key(config: Table, key: str) -> Table:
    parts = {name: with_key(part, key) for name, part in config.items() if name.endswith("_config") and part}
    return {key: EXTRA_KEYS[key]} | config | parts


def build(values: Table, needed: set[str], computes_tables: bool = False) -> tuple[Any, Any, Notes]:
    """Returns vLLM's config and model. A few classes read tables that they compute, which the meta device cannot.

    The keys that the config turns out to lack are added to `needed`.
    """
    notes = Notes()
    empty_on_meta = mock.patch("torch.empty", lambda *size, **more: EMPTY(*size, **more | {"device": "meta"}))
    try:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(values | {"quantization_config": BLOCK}))
            config = vllm_on_cpu.engine_config(folder)
            with vllm_on_cpu.building(config), empty_on_meta if computes_tables else torch.device("meta"):
                return config, initialize_model(config), notes
    except Exception as error:
        missing = [
            key for key in EXTRA_KEYS if re.search(rf"\b{key}\b", str(error)) and with_key(values, key) != values
        ]
        needed.update(missing[:1] or re.findall(r"Config' object has no attribute '(\w+)'", str(error)))
        if missing:
            return build(with_key(values, missing[0]), needed, computes_tables)
        if "meta tensor" in str(error) and not computes_tables:
            return build(values, needed, computes_tables=True)
        raise


def is_weight(name: str, tensor: Table) -> bool:
    rank = len(tensor["shape"])
    return (rank == 2 and name.endswith(".weight")) or (rank == 3 and "experts" in tensor["known-as"])


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def one_of_each(tensors: Table) -> Table:
    """The first tensor with each template. A fused module's parts all lie in the same layer."""
    firsts: Table = {}
    for name in tensors:
        firsts.setdefault(template(name), name)
    layer_of = {name: re.sub(r"(\.\d+\.).*", r"\1", name) for name in tensors}
    layers = {layer_of[name] for name in firsts.values()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if layer_of[name] in layers and not re.search(r"experts\.[1-9]", name)
    }


def experts_one_by_one(sample: Table, names: tuple[str, str, str]) -> Table:
    """A sample's first experts under `names`, in the place where its saved files have them."""
    stacks = {tensor["known-as"]: tensor["shape"] for tensor in sample["tensors"]["in-memory"].values()}
    tensors = {}
    for name, tensor in one_of_each(sample["tensors"]["saved"]).items():
        gate_up = stacks.get(tensor["known-as"].replace("down_proj", "gate_up_proj"))
        if gate_up and tensor["known-as"].endswith("experts.down_proj"):
            down = stacks[tensor["known-as"]]
            is_transposed = gate_up[2] == 2 * down[1]
            hidden, width = (down[2], down[1]) if is_transposed else (down[1], down[2])
            scope = re.sub(r"\.(experts\..*|output_linear\.weight)", "", name)
            for part, shape in zip(names, ([width, hidden], [width, hidden], [hidden, width]), strict=True):
                tensors[f"{scope}.experts.0.{part}.weight"] = {"shape": shape, "known-as": tensor["known-as"]}
    return tensors


class Loaded:
    """Where some tensors end up when `model` loads them."""

    def __init__(self, model: Any, tensors: Table) -> None:
        self.tensors = tensors
        self.origins = Origins()
        self.model = model
        self.refused = set()
        self.load(list(tensors))
        # A refusal ends the load, so what has not arrived is tried alone.
        for name in sorted(tensors.keys() - self.arrived()):
            error = self.load([name])
            if isinstance(error, KeyError) or "no module or parameter" in str(error):
                self.refused.add(name)
        self.read = self.arrived()
        self.refused -= self.read

    def load(self, names: list[str]) -> Exception | None:
        weights = [(name, self.origins.tensor(name, self.tensors[name]["shape"])) for name in names]
        try:
            with self.origins:
                self.model.load_weights(iter(weights))
        except Exception as error:
            return error
        return None

    def arrived(self) -> set[str]:
        return {name for parameter in self.model.parameters() for name in self.origins.of(parameter)}

    def known_as(self, names: Any) -> set[str]:
        return {self.tensors[name]["known-as"] for name in names}


class Facts:
    """What the classes of one model type do with the modules of its entry."""

    def __init__(self) -> None:
        self.fused: list[list[str]] = []
        self.plain: set[str] = set()
        self.unread: set[str] = set()
        self.unlisted: set[str] = set()
        self.reordered: set[str] = set()
        self.head_names: set[str] = set()
        self.read: set[str] = set()
        self.names: dict[str, set[str]] = defaultdict(set)
        self.expert_names: list[list[str]] = []

    def probe(self, sample: Table, needed: set[str]) -> None:
        config, model, notes = build(sample["config"], needed)
        with vllm_on_cpu.building(config), torch.device("meta"):
            spellings = [Loaded(model, one_of_each(tensors)) for tensors in sample["tensors"].values()]
            for names in EXPERT_NAMES:
                experts = Loaded(model, experts_one_by_one(sample, names))
                if experts.tensors and experts.read == experts.tensors.keys() and [*names] not in self.expert_names:
                    self.expert_names.append([*names])
        # Some routers get their bias only from a key that releases have.
        if (
            any(name.endswith("e_score_correction_bias") for name in spellings[-1].refused)
            and "topk_method" not in needed
        ):
            needed.add("topk_method")
            return self.probe(sample | {"config": with_key(sample["config"], "topk_method")}, needed)
        best = max(spellings[::-1], key=lambda loaded: len(loaded.known_as(loaded.read)))
        weights = [name for name, tensor in best.tensors.items() if is_weight(name, tensor)]
        if 4 * len(best.read.intersection(weights)) < len(weights):
            raise LookupError("it reads few of the weights")
        readable = set().union(*(loaded.known_as(loaded.read) for loaded in spellings))
        for loaded in spellings:
            dropped = {
                name for name in loaded.tensors.keys() - loaded.read if loaded.tensors[name]["known-as"] in readable
            }
            # One name is enough to tell a spelling by, so other tensors are listed only if every weight is read.
            unread = {
                name for name in loaded.refused | dropped if is_weight(name, loaded.tensors[name])
            } or loaded.refused
            self.unread |= {template(module_of(name)) for name in unread}
            self.read |= {template(module_of(name)) for name in loaded.read}
        for module in model.modules():
            if isinstance(module, ParallelLMHead):
                asked = (question.name for question in notes.questions.get(module, ()))
                self.head_names |= {name for name in asked if "lm_head" not in name}
            for parameter in module.parameters(recurse=False):
                parts = [name for name in best.origins.of(parameter) if name in weights]
                if parts:
                    self.add(parts, best, notes.questions.get(module))

    def add(self, parts: list[str], loaded: Loaded, asked: list[Question] | None) -> None:
        """`parts` are the weights that make one parameter, and `asked` is what its module asked the config."""
        known = list(dict.fromkeys(module_of(loaded.tensors[name]["known-as"]) for name in parts))
        if len(known) > 1 and known not in self.fused:
            self.fused.append(known)
        self.reordered |= set(map(module_of, loaded.known_as(loaded.origins.reordered.intersection(parts))))
        if asked is None:
            self.plain |= set(known)
        elif len({question.name for question in asked}) > 1:
            # Routed experts are asked for by the projections of the first. A list names all beneath their module.
            scope = asked[0].name.rsplit(".", 2)[0]
            if not asked[0].is_ignored([re.sub(r"\.experts\..*|$", ".experts", parts[0], count=1)], scope):
                self.add_name(known, scope)
        elif not asked[0].is_ignored([module_of(name) for name in parts]):
            own = asked[0].name
            if own and NUMBER.findall(own) == NUMBER.findall(parts[0]) and asked[0].is_ignored([own]):
                self.add_name(known, own)
            else:
                self.unlisted |= set(known)

    def add_name(self, modules: list[str], name: str) -> None:
        for module in modules:
            self.names[module].add(template(name))

    def table(self, entry: Table) -> Table:
        def modules(*keys: str) -> set[str]:
            tables = [entry["experts"]["stacks"] if key == "stacks" else entry[key] for key in keys]
            return {f"{parent}.{last}".lstrip(".") for table in tables for parent in table for last in table[parent]}

        quantisable = modules("linears", "stacks", "routers", "conv1d", "kept")
        return {
            "fused": sorted(parts for parts in self.fused if set(parts) <= quantisable),
            "expert-names": self.expert_names,
            "head-names": sorted(self.head_names),
            "plain": by_parent(self.plain & modules("linears", "stacks", "heads")),
            "reordered": by_parent(self.reordered & modules("linears")),
            "unlisted": by_parent(self.unlisted & quantisable),
            "unread": by_parent(self.unread - self.read),
            "names": {known: sorted(names) for known, names in sorted(self.names.items()) if known in quantisable},
        }


def derive(path: Path) -> None:
    found = json.loads(path.read_text())
    facts = Facts()
    probed = []
    needed: dict[str, set[str]] = defaultdict(set)
    for name, sample in found["samples"].items():
        try:
            facts.probe(sample, needed[name])
            probed.append(name)
        except Exception as error:
            print(f"{path.stem}: {name} is not probed: {' '.join(repr(error).split()):.240}", file=sys.stderr)
    keys = {name: sorted(keys) for name, keys in needed.items()}
    path.with_suffix(".vllm").write_text(
        json.dumps({"probed": probed, "keys": keys, "facts": facts.table(found["entry"])})
    )


def packed_modules() -> Table:
    """Every class in vLLM's registry, with the modules that it says it fuses."""
    classes: Table = {}
    for name in sorted(_VLLM_MODELS):
        model_class = ModelRegistry._try_load_model_cls(name)
        packed = getattr(model_class, "packed_modules_mapping", {}).values()
        classes[name] = sorted(list(parts) for parts in packed if len(parts) > 1 and "experts" not in parts[0])
    return classes


def main(work: Path, arguments: list[str]) -> None:
    warnings.simplefilter("ignore")
    if arguments == ["classes"]:
        (work / "vllm-classes").write_text(json.dumps(packed_modules()))
        return
    part, parts, *model_types = arguments
    paths = [work / f"{model_type}.json" for model_type in model_types] or sorted(work.glob("*.json"))
    importlib.import_module("vllm.model_executor.models.transformers")
    for path in filter(Path.exists, paths[int(part) :: int(parts)]):
        # Building a model changes its class and vLLM's settings, so each type gets a process of its own.
        process = multiprocessing.get_context("fork").Process(target=derive, args=[path])
        process.start()
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
