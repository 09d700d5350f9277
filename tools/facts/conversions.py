"""How transformers changes a file's names, and joins or cuts its tensors, as it loads them."""

import re
from typing import Any

from entry import Table
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

# The chains of operations that a key map can redo. Any other is called `other`.
OPERATIONS = {
    ("MergeModulelist0",): "stack",
    ("MergeModulelist0", "Concatenate1"): "stack",
    ("Concatenate0",): "join",
    ("Chunk0",): "split",
    ("Transpose",): "transpose-stack",
}


def _operation(converter: Any) -> str:
    if any(getattr(step, "num_shards_attribute", None) for step in converter.operations):
        return "other"
    steps = tuple(f"{type(step).__name__}{getattr(step, 'dim', '')}" for step in converter.operations)
    is_fixed_transpose = steps == ("Transpose",) and not converter.operations[0].check_dims
    return "other" if is_fixed_transpose else OPERATIONS.get(steps, "other")


def _regex(pattern: str) -> str:
    """The regex that transformers compiles a source pattern to."""
    regex = pattern.replace("*.", r".*\.")
    return regex + r"\b" if re.search("[a-zA-Z0-9]$", regex) else regex


def describe(model: Any) -> list[Table]:
    rules: list[Table] = []
    for transform in get_model_conversion_mapping(model, add_legacy=False):
        sources = [_regex(pattern) for pattern in transform.source_patterns]
        scope = transform.scope_prefix
        if isinstance(transform, WeightConverter):
            rule = {"from": sources, "to": transform.target_patterns, "op": _operation(transform)}
        elif len(transform.target_patterns) > 1:
            # Whether these apply depends on the keys that came before.
            rule = {"from": sources, "to": transform.target_patterns[:1], "op": "other"}
        else:
            rule = {"from": sources, "to": transform.target_patterns}
        rules.append(rule | {"scope": scope})
    return rules


class Loading:
    """transformers' own renaming of keys, for one model."""

    def __init__(self, model: Any) -> None:
        self.transforms = transforms = get_model_conversion_mapping(model, add_legacy=False)
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self.renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        self.prefix = model.base_model_prefix
        self.state = model.state_dict()

    def rename(self, key: str) -> str:
        return str(rename_source_key(key, self.renamings, self.converters, self.prefix, self.state)[0])
