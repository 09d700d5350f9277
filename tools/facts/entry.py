"""One architecture's facts, and how they are written as TOML. mappings/models/README.md has the keys."""

import json
import re
import textwrap
from collections.abc import Iterable
from typing import Any

Table = dict[str, Any]

WIDTH = 120


def template(name: str) -> str:
    """`layers.*.mlp` for `layers.7.mlp`."""
    return ".".join("*" if segment.isdigit() else segment for segment in name.split("."))


def by_parent(modules: Iterable[str]) -> dict[str, list[str]]:
    """A set of modules as entries keep it: the last segments, under all that comes before them."""
    grouped: dict[str, list[str]] = {}
    for module in sorted(set(modules)):
        parent, _, last = module.rpartition(".")
        grouped.setdefault(parent, []).append(last)
    return dict(sorted(grouped.items()))


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        items = ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items() if _is_set(item))
        return f"{{ {items} }}" if items else "{}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return f"'{value}'" if isinstance(value, str) and "\\" in value else json.dumps(value)


def _is_set(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_set, value.values()))
    return value is not None and value is not False and value != []


def _line(key: str, value: Any) -> str:
    line = f"{_key(key)} = {_value(value)}"
    if len(line) <= WIDTH or not isinstance(value, list):
        return line
    if isinstance(value[0], dict) and "rules" in value[0]:
        lists = ("".join(f"        {_value(rule)},\n" for rule in one["rules"]) for one in value)
        items = [f"{{ rules = [\n{rules}    ] }}," for rules in lists]
    elif isinstance(value[0], str) and not any(" " in item for item in value):
        items = textwrap.wrap(_value(value)[1:-1] + ",", WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    else:
        items = [_value(item) + "," for item in value]
    return "\n    ".join([f"{_key(key)} = [", *items]) + "\n]"


def render(table: Table, path: tuple[str, ...] = ()) -> str:
    """TOML without the keys that are false or empty. Each class takes one line."""
    table = {key: value for key, value in table.items() if _is_set(value) or "classes" in (key, *path)}
    nested = {key: value for key, value in table.items() if isinstance(value, dict) and path != ("classes",)}
    lines = [_line(key, value) for key, value in table.items() if key not in nested]
    header = [f"\n[{'.'.join(map(_key, path))}]"] if path and (lines or not nested) else []
    own = "".join(line + "\n" for line in header + lines)
    return own + "".join(render(value, (*path, key)) for key, value in nested.items())
