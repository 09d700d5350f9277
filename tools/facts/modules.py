"""What each module of a transformers model is for. The model is on the meta device."""

import contextlib
import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import guard_torch_init_functions
from transformers.pytorch_utils import Conv1D

GATE = re.compile(r"gate|wg|gating|.*_gate")
MODALITY = re.compile(r"vis|image|audio|speech|video|vq|vit|encoder")


def lineage(model: Any, name: str) -> list[Any]:
    """The modules from the model down to `name`."""
    segments = name.split(".") if name else []
    return [model.get_submodule(".".join(segments[:depth])) for depth in range(len(segments) + 1)]


def is_router(model: Any, name: str) -> bool:
    modules = lineage(model, name)
    if "router" in name.lower() or any("Router" in type(module).__name__ for module in modules[-3:]):
        return True
    steps = list(zip(modules, name.split("."), strict=False))[-2:]
    return any(hasattr(parent, "experts") and GATE.fullmatch(child) for parent, child in steps)


def is_head(model: Any, name: str) -> bool:
    """The output embedding, a tied Linear, or a task's own layer outside the base model."""
    base = model.base_model_prefix
    is_outside = model.base_model is not model and not name.startswith(f"{base}.")
    is_tied = any(re.match(target, f"{name}.weight") for target in model._tied_weights_keys or {})
    is_in_a_stack_of_layers = re.search(r"\.\d+\.", name) is not None
    is_output = model.get_submodule(name) is model.get_output_embeddings() or name.endswith("lm_head")
    return is_output or (not is_in_a_stack_of_layers and (is_tied or is_outside))


def acts_as_linear(module: Any) -> bool:
    """Whether a subclass of Linear computes what Linear does. Loaders replace it by a Linear of their own."""
    if type(module).forward is nn.Linear.forward:
        return True
    weights = {"weight": torch.randn(4, 8)} | ({} if module.bias is None else {"bias": torch.randn(4)})
    values = torch.randn(2, 3, 8)
    try:
        found = torch.func.functional_call(module, weights, values)
        return bool(torch.allclose(found, nn.functional.linear(values, *weights.values()), atol=1e-5))
    except Exception:
        return False


def role(model: Any, name: str) -> str | None:
    """The key of the entry under which a module is listed, or None if its weight is no matrix."""
    module = model.get_submodule(name)
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2:
        return None
    if isinstance(module, nn.Embedding):
        return "embeddings"
    if isinstance(module, Conv1D):
        return "conv1d"
    if is_router(model, name):
        return "routers"
    if not isinstance(module, nn.Linear) or isinstance(lineage(model, name)[-2], nn.MultiheadAttention):
        return "kept"
    return "heads" if is_head(model, name) else "linears"


def towers(model: Any) -> list[str]:
    """The outermost modules with Linears that lie beside the language model of a multimodal generator."""
    config = model.config
    text = config.get_text_config(decoder=True)
    parts = [key for module in model.modules() for key in getattr(getattr(module, "config", None), "sub_configs", ())]
    if not model.can_generate() or text is config or not any(MODALITY.search(key) for key in parts):
        return []
    inside = [
        name
        for name, module in model.named_modules()
        if name and isinstance(module, PreTrainedModel) and type(module.config) is type(text)
    ]
    if not inside or config.is_encoder_decoder:
        return []
    around = {name[: dot.start()] for name in inside for dot in re.finditer(r"\.", name)}
    found = []
    for name, module in model.named_modules():
        is_beside = name and name.rpartition(".")[0] in around | {""} and name not in around | set(inside)
        is_within = any(name.startswith(f"{scope}.") for scope in inside)
        has_linear = is_beside and any(isinstance(inner, nn.Linear) for inner in module.modules())
        if has_linear and not is_within and not (isinstance(module, nn.Linear) and name.endswith("head")):
            found.append(name)
    return found


def is_needed_at_load(model: Any, name: str) -> bool:
    """Whether the model's initialisation, which runs at every load, fails if the Linear has no `weight`."""
    modules = lineage(model, name)
    weight = modules[-1]._parameters.pop("weight")
    try:
        with torch.no_grad(), guard_torch_init_functions():
            owner = model
            for module in modules:
                owner = module if isinstance(module, PreTrainedModel) else owner
                owner._init_weights(module)
    except AttributeError:
        return True
    finally:
        modules[-1]._parameters["weight"] = weight
    return False


@functools.cache
def _children_read_directly(owner: type) -> set[str]:
    """Each X for which a method of the class reads `X.weight`."""

    def attributes(function: Any) -> Iterator[Any]:
        return (step.argval if step.opname == "LOAD_ATTR" else None for step in dis.get_instructions(function))

    found = set()
    for name, function in vars(owner).items():
        if inspect.isfunction(function) and not re.search("init|resize|tie_|weight_norm", name):
            pairs = itertools.pairwise(attributes(inspect.unwrap(function)))
            found |= {child for child, attribute in pairs if child and attribute == "weight"}
    return found


def is_read_directly(model: Any, name: str) -> bool:
    """Whether other code reads the module's weight without calling the module."""
    owners: list[type] = [type(owner) for owner in lineage(model, name)[:-1]]
    return any(name.rpartition(".")[2] in _children_read_directly(owner) for owner in owners)


def aliases(names: list[str], tied: dict[str, str]) -> dict[str, str]:
    """For each later name of a tied parameter, the first: `named_parameters` lists only that one.

    `names` are in the order of the state dict. Tied layers are left out, since a template cannot tell them apart.
    """
    firsts: dict[str, str] = {}
    found = {}
    for name in names:
        first = firsts.setdefault(tied.get(name, name), name)
        if first != name and not re.search(r"\.\d+\.", name):
            found[name] = first
    return found


def wraps_its_arguments(model: Any) -> bool:
    """Whether compressed-tensors turns the encoder's output into a dict on its way to the decoder.

    It wraps the `forward` of each module that has tensors of its own, and the wrapper rebuilds every mapping.
    """
    outer = (model, model.base_model)
    has_tensors = any([*module.parameters(recurse=False), *module.buffers(recurse=False)] for module in outer)
    return bool(model.config.is_encoder_decoder and has_tensors)


def with_strided_inputs(model: Any) -> set[str]:
    """The Linears that get an input which is not contiguous. Such inputs come from transposing for a convolution."""
    found: set[str] = set()
    if model.main_input_name != "input_ids" or not any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return found

    def note(name: str, _: Any, inputs: Any) -> None:
        if not inputs[0].reshape(-1, inputs[0].shape[-1]).is_contiguous():
            found.add(name)

    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    hooks = [module.register_forward_pre_hook(functools.partial(note, name)) for name, module in linears]
    # The pass ends where it first needs a value, and has by then been through the first layers.
    with contextlib.suppress(Exception), torch.no_grad(), torch.device("meta"):
        model(input_ids=torch.zeros(1, 4, dtype=torch.long), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def is_entered_from_the_side(model: Any) -> bool:
    """Whether a usual first call reaches inner modules before the model's own `forward`."""
    has_own_generate = model.can_generate() and model.generate.__qualname__ != "GenerationMixin.generate"
    has_parts = any(hasattr(model, method) for method in ("get_text_features", "get_image_features"))
    return bool(model.config.is_encoder_decoder or has_own_generate or has_parts)
