"""Reads each architecture's facts off transformers. Usage: from_transformers.py WORK PART PARTS [MODEL_TYPE...]

For each model type it writes WORK/TYPE.json, with the entry and with samples for from_vllm.py.
"""

import copy
import importlib
import inspect
import json
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import conversions
import modules
import tomllib
import torch
import transformers
from entry import Table, by_parent, template
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

CONFIGS = tomllib.loads(Path(__file__).with_name("configs.toml").read_text())
MTP = re.compile("mtp|nextn")
SIZE_KEYS = ("hidden_size", "vocab_size", "num_hidden_layers")
# The dialects of mappings/keys/experts.toml, by a part of a name that only they have.
DIALECTS = {
    ".block_sparse_moe.input_linear.": "granite",
    ".block_sparse_moe.experts.*.w1.": "mixtral",
    ".mlp.experts.*.gate_proj.": "per-expert",
    ".mlp.experts.gate_up_proj": "stacked",
}


def rank(model_class: Any) -> tuple[int, str]:
    """Orders classes by how likely a config means them if it names none."""
    endings = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "Model", "")
    name = model_class.__name__
    return next(index for index, ending in enumerate(endings) if name.endswith(ending)), name


def model_classes(config_class: Any) -> list[Any]:
    """Every class that a config of this class may name in `architectures`."""
    try:
        module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    exported = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
    classes = [
        found
        for found in exported
        if inspect.isclass(found)
        and issubclass(found, PreTrainedModel)
        and getattr(found, "config_class", None) is config_class
        and "pretrained" not in found.__name__.lower()
    ]
    return sorted(set(classes), key=rank)


def build(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    return model


def filled(config: Any) -> Any:
    """`config` and its parts, with a value for each key that is unset and that configs.toml has."""
    for key, value in vars(config).items():
        if value is None and key in CONFIGS["unset"]:
            setattr(config, key, CONFIGS["unset"][key])
        elif isinstance(value, transformers.PreTrainedConfig):
            filled(value)
    return config


def buildable(model_type: str, model_class: Any) -> Any:
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(CONFIGS["types"].get(model_type, {})))
    try:
        return config, build(model_class, config)
    except (AttributeError, TypeError, ValueError):
        return filled(config), build(model_class, config)


def first_of_each(names: Any) -> dict[str, str]:
    """The first name with each template."""
    firsts: dict[str, str] = {}
    for name in names:
        firsts.setdefault(template(name), name)
    return firsts


class Entry:
    """Gathers the facts of all classes of one model type. Names are without the base model's prefix."""

    def __init__(self, config: Any, prefix: str) -> None:
        self.config = config
        self.prefix = prefix
        self.roles: dict[str, str] = {}
        self.lists: dict[str, set[str]] = defaultdict(set)
        self.renames: list[list[Table]] = []
        self.classes: Table = {}
        self.experts: Table = {}
        self.parts: Table = {}
        self.mtp: set[str] = set()
        self.sides: set[int] = set()

    def short(self, model: Any, name: str) -> str:
        return template(name.removeprefix(f"{model.base_model_prefix}.") if model.base_model is not model else name)

    def add(self, model: Any) -> None:
        firsts = first_of_each(name for name, _ in model.named_modules(remove_duplicate=False) if name)
        roles = {name: modules.role(model, name) for name in firsts.values()}
        for name, role in roles.items():
            if role and self.short(model, name) not in self.roles:
                self.add_matrix(model, name, role)
            self.add_stacks(model, name)
            self.add_part(model, name)
        if not self.classes:
            self.lists["strided"] |= {self.short(model, name) for name in modules.with_strided_inputs(model)}
        self.lists["towers"] |= {self.short(model, name) for name in modules.towers(model)}
        self.mtp |= {skipped for skipped in model._keys_to_ignore_on_load_unexpected or () if MTP.search(skipped)}
        self.add_class(model, [name for name, role in roles.items() if role == "heads"])

    def add_matrix(self, model: Any, name: str, role: str) -> None:
        module = model.get_submodule(name)
        short = self.short(model, name)
        self.roles[short] = role
        self.sides |= set(module.weight.shape)
        traits = {"read-directly": modules.is_read_directly(model, name)}
        if role in ("linears", "heads") or (role == "routers" and isinstance(module, torch.nn.Linear)):
            in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
            is_subclass = type(module) is not torch.nn.Linear
            traits |= {
                "subclassed": is_subclass and "GroupedLinear" not in type(module).__name__,
                "own-forward": is_subclass and not modules.acts_as_linear(module),
                "unpacked": modules.is_needed_at_load(model, name),
                "in-fp32": any(re.search(rf"\b{kept}\b", name) for kept in in_fp32),
            }
        for trait in (trait for trait, holds in traits.items() if holds):
            self.lists[trait].add(short)

    def add_stacks(self, model: Any, name: str) -> None:
        module = model.get_submodule(name)
        stacks = [leaf for leaf, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
        if not stacks or "expert" not in (name + type(module).__name__).lower():
            return
        self.lists["stacks"] |= {f"{self.short(model, name)}.{leaf}" for leaf in stacks}
        has_pair = {"gate_up_proj", "down_proj"} <= set(stacks)
        if has_pair and module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1]:
            self.experts["transposed"] = True
        if not getattr(module, "is_concatenated", True):
            self.experts["interleaved"] = True

    def add_part(self, model: Any, name: str) -> None:
        """A part's own model type decides its modules, and a config may choose another than the default."""
        module = model.get_submodule(name)
        if not isinstance(module, PreTrainedModel) or module.base_model is not module:
            return
        for key, part_class in model.config.sub_configs.items():
            is_open = part_class is transformers.AutoConfig
            if is_open and type(module.config) is type(getattr(model.config, key)):
                self.parts.setdefault(key, {"scope": self.short(model, name), "model-type": module.config.model_type})

    def add_class(self, model: Any, heads: list[str]) -> None:
        renames = conversions.describe(model)
        if renames and renames not in self.renames:
            self.renames.append(renames)
        loading = conversions.Loading(model)
        for name in first_of_each(loading.state).values():
            if loading.rename(name) not in loading.state:
                self.lists["unrenamed"].add(self.short(model, name))

        was_tied = getattr(model.config, "tie_word_embeddings", False)
        model.config.tie_word_embeddings = True
        tied = model.get_expanded_tied_weights_keys(all_submodels=True)
        model.config.tie_word_embeddings = was_tied
        aliases = modules.aliases(list(loading.state), tied)
        tied_heads = {head: tied.pop(f"{head}.weight") for head in heads if f"{head}.weight" in tied}
        is_wrapper = model.base_model is not model
        self.classes[type(model).__name__] = {
            "prefix": model.base_model_prefix if is_wrapper else None,
            "outside": sorted(
                {key.partition(".")[0] for key in loading.state if is_wrapper} - {model.base_model_prefix}
            ),
            "renames": self.renames.index(renames) if renames else None,
            "tied": {head: source.removesuffix(".weight") for head, source in tied_heads.items()},
            "ties-more": bool(tied),
            "aliases": {
                alias: listed for alias, listed in aliases.items() if tied_heads.get(alias[: -len(".weight")]) != listed
            },
            "side-entry": modules.is_entered_from_the_side(model),
            "fails-compressed": "generate" if modules.wraps_its_arguments(model) else None,
        }

    def sizes(self) -> list[Table]:
        """The sizes that transformers assumes where a config states none."""
        text = self.config.get_text_config(decoder=True) if self.config.sub_configs else self.config
        part = next((key for key in self.config.sub_configs if getattr(self.config, key) is text), None)
        if text is not self.config and part is None:
            return []
        sizes = []
        for key in SIZE_KEYS:
            keys = sorted({key, text.attribute_map.get(key, key)})
            is_depth = key == "num_hidden_layers"
            value = next((vars(text)[key] for key in keys if key in vars(text)), None)
            if isinstance(value, int) and (is_depth or value in self.sides):
                sizes.append({"part": part, "keys": keys, "depth" if is_depth else "side": value})
        return sizes

    def table(self) -> Table:
        roles = ("linears", "embeddings", "heads", "routers", "conv1d", "kept")
        traits = ("subclassed", "own-forward", "unpacked", "in-fp32", "read-directly", "strided", "unrenamed")
        return {
            "prefix": self.prefix,
            "usual-class": next(iter(self.classes)),
            "tied-by-default": bool(getattr(self.config, "tie_word_embeddings", False)),
            "towers": sorted(self.lists["towers"]),
            "sizes": self.sizes(),
            "mtp": sorted(self.mtp),
            "renames": [{"rules": rules} for rules in self.renames],
            "parts": self.parts,
            "classes": dict(sorted(self.classes.items())),
            **{role: by_parent(name for name, own in self.roles.items() if own == role) for role in roles},
            "experts": self.experts | {"stacks": by_parent(self.lists["stacks"])},
            "transformers": {trait: by_parent(self.lists[trait]) for trait in traits},
        }


def shortened(config: Any, model: Any) -> Any:
    """A copy of `config` with only as many layers and experts as it takes to have every kind of module."""
    firsts = first_of_each(model.state_dict()).values()
    depth = 1 + max((int(number) for name in firsts for number in re.findall(r"\.(\d+)\.", name)[:1]), default=1)

    def shorten(values: Table) -> Table:
        layers = next((values[key] for key in ("num_hidden_layers", "depth") if isinstance(values.get(key), int)), 0)
        result = {}
        for key, value in values.items():
            if isinstance(value, dict) and key.endswith("_config"):
                value = shorten(value)
            elif key in ("num_hidden_layers", "depth") and layers > depth:
                value = max(depth, 2)
            elif isinstance(value, list) and len(value) == layers > depth:
                value = value[: max(depth, 2)]
            elif re.fullmatch("num_experts|num_local_experts|n_routed_experts", key) and isinstance(value, int):
                value = min(value, 16)
            result[key] = value
        return result

    try:
        short = type(config).from_dict(shorten(config.to_dict()))
        same = first_of_each(build(type(model), short).state_dict()).keys() == first_of_each(model.state_dict()).keys()
        return short if same else config
    except Exception:
        return config


def sample(model: Any, entry: Entry) -> Table:
    """The config and the tensors of a checkpoint of this class, with the name that transformers gives each."""
    loading = conversions.Loading(model)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    state = {name: tensor for name, tensor in loading.state.items() if name not in tied}
    spellings = {"in-memory": state, "saved": revert_weight_conversion(model, dict(state))}
    # A default save keeps the prefixes that transformers has in memory, where older releases have others.
    model._weight_conversions = loading.transforms or None
    spellings["released"] = revert_weight_conversion(model, dict(state))
    return {
        "config": json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]},
        "tensors": {
            spelling: {
                name: {
                    "shape": list(tensor.shape),
                    "known-as": entry.short(model, name if name in state else loading.rename(name)),
                }
                for name, tensor in tensors.items()
            }
            for spelling, tensors in spellings.items()
            if spelling != "released" or tensors.keys() != spellings["saved"].keys()
        },
    }


def derive(model_type: str, wanted: set[str]) -> Table:
    """`wanted` has the classes of which vLLM needs a sample."""
    config_class = CONFIG_MAPPING[model_type]
    classes = model_classes(config_class)
    entry = config = None
    samples = {}
    for model_class in classes:
        try:
            if entry is None:
                whole, model = buildable(model_type, model_class)
                config = shortened(whole, model)
                entry = Entry(config_class(), model.base_model_prefix)
            model = build(model_class, config)
            entry.add(model)
            if model_class.__name__ in wanted or model.can_generate():
                samples[model_class.__name__] = sample(model, entry)
        except Exception as error:
            print(f"{model_type}: {model_class.__name__} is left out: {error!r:.200}", file=sys.stderr)
    if entry is None or not entry.classes:
        return {}
    saved = {template(name) for one in samples.values() for name in one["tensors"]["saved"]}
    entry.experts["dialect"] = next((to for part, to in DIALECTS.items() if any(part in name for name in saved)), None)
    return {"entry": entry.table(), "samples": samples}


def main(work: Path, part: int, parts: int, model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    # Nothing here has values, and initialising on the meta device takes most of the time.
    PreTrainedModel.init_weights = lambda model: model.tie_weights(recompute_mapping=False)
    wanted = set(json.loads((work / "vllm-classes").read_text()))
    for model_type in sorted(model_types or CONFIG_MAPPING.keys())[part::parts]:
        try:
            found = derive(model_type, wanted)
        except Exception as error:
            print(f"{model_type} is left out: {error!r:.200}", file=sys.stderr)
            continue
        if found:
            (work / f"{model_type}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
