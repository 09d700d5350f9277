"""The committed table of what is tested, which the binary reads, and its summary in docs/loaders.md."""

import json
from collections import defaultdict
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "mappings/loaders/tested"
PAGE = ROOT / "docs/loaders.md"
LOADERS = ("transformers", "vllm", "quanto", "dfloat11", "diffusers", "comfyui", "mmgp")
HEADING = "# Written by `tests/interop/run-matrix --write`: for each class, the layouts in which it was right.\n"
START = "<!-- The matrix writes this table. -->\n"


def of_run(cells):
    """{loader: {class: layouts}}. A layout is tested if it was claimed, and every such cell was right."""
    outcomes = defaultdict(list)
    for cell in cells:
        if cell.status != "no" and cell.layout:
            outcomes[cell.loader, cell.model_class, cell.layout].append(cell.is_right)
    table = {cell.loader: defaultdict(list) for cell in cells}
    for (loader, model_class, layout), rights in sorted(outcomes.items()):
        if all(rights):
            table[loader][model_class].append(layout)
    return table


def committed():
    return {loader: tomllib.loads((FOLDER / f"{loader}.toml").read_text()) for loader in LOADERS}


def summary(table):
    """For each layout that ckptforge writes, how many classes are tested in each loader that takes it."""
    profiles = {path.stem: tomllib.loads(path.read_text()) for path in sorted(FOLDER.parent.glob("*.toml"))}
    commands = {"plain": "renamed or cast", "quanto-packed": "`--qtype qint4`", "df11": "`compress`"}
    for loader in (*LOADERS, *profiles):
        for layout, takes in profiles[loader].get("layouts", {}).items():
            if "format" in takes:
                option = f" --layout {takes['layout']}" if "layout" in takes else ""
                commands.setdefault(layout, f"`--format {takes['format']}{option}`")
    lines = [f"| output | {' | '.join(LOADERS)} | meant for, outside the matrix |", "|---" * (len(LOADERS) + 2) + "|"]
    for layout, command in sorted(commands.items(), key=lambda item: (item[0] != "plain", item[0] == "df11", item[0])):
        counts = [sum(layout in layouts for layouts in table[loader].values()) or "" for loader in LOADERS]
        others = [
            name for name, profile in profiles.items() if layout in profile.get("layouts", {}) and name not in LOADERS
        ]
        lines.append(f"| {command} | {' | '.join(map(str, counts))} | {', '.join(others)} |")
    return "".join(line + "\n" for line in lines)


def page_with(table):
    before, after = PAGE.read_text().split(START)
    return before + START + summary(table) + after[after.index("\n\n") + 1 :]


def write(table):
    """The loaders that `table` lacks keep what is committed for them."""
    FOLDER.mkdir(exist_ok=True)
    for loader, classes in table.items():
        # A family such as FLUX.1 has a dot, which in a bare key would open a table.
        keys = {name: json.dumps(name) if "." in name else name for name in classes}
        lines = [f"{keys[name]} = {json.dumps(layouts)}\n" for name, layouts in classes.items()]
        (FOLDER / f"{loader}.toml").write_text(HEADING + "".join(lines))
    PAGE.write_text(page_with(committed()))
