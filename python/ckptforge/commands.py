"""The commands as functions. A keyword is the flag of that name."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .process import CheckFailed, Progress, Report, run
from .results import Conversion, Diff, Inspection, Verification

Location = str | os.PathLike[str]
"""A path, or an address with `hf://`, `s3://` or `gs://`."""
Stage = Mapping[str, Any]
"""As in a recipe: `{"kind": "quantize", "format": "mxfp8"}`."""


def call(command: str, locations: Sequence[Location], progress: Progress | None, **options: Any) -> Report:
    flags = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                flags.append(flag if value is True else f"{flag}={plain(value)}")
    # After `--`, a name that starts with a dash is still a name.
    return run([command, *flags, "--", *(os.fspath(place) for place in locations)], progress=progress)


def plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def may_name_files(value: Any) -> bool:
    """Whether an option is a string or a path, or a list of them, as `lora` may be."""
    return all(isinstance(plain(item), str) for item in (value if isinstance(value, list | tuple) else [value]))


def convert(
    source: Location,
    destination: Location,
    recipe: Location | Stage | Sequence[Stage],
    *,
    loader: str | None = None,
    component: str | list[str] | None = None,
    config: Location | None = None,
    max_shard_size: int | str | None = None,
    pre_tokenizer: str | None = None,
    allow_unmatched: bool = False,
    overlay: bool = False,
    base: Location | None = None,
    verify: bool = False,
    max_error: float | None = None,
    max_size: int | str | None = None,
    strict: bool = False,
    dry_run: bool = False,
    force: bool = False,
    follow_links: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Runs `recipe`: a file, a built-in one's name, a stage, or a list of stages."""
    with tempfile.TemporaryDirectory() as folder:
        overrides: list[str] = []
        if not isinstance(recipe, str | os.PathLike):
            stages = [recipe] if isinstance(recipe, Mapping) else recipe
            recipe = Path(folder) / "recipe.json"
            recipe.write_text(json.dumps({"stage": list(map(dict, stages))}, default=os.fspath), encoding="utf-8")
            # A path in a file counts from the file's folder, and one from `--set` from the current folder.
            overrides = [
                f"{number}.{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}"
                for number, stage in enumerate(stages, 1)
                for key, value in stage.items()
                if may_name_files(value)
            ]
        report = call(
            "run",
            [source, destination],
            progress,
            recipe=recipe,
            set=overrides,
            loader=loader,
            component=component,
            config=config,
            max_shard_size=max_shard_size,
            pre_tokenizer=pre_tokenizer,
            allow_unmatched=allow_unmatched,
            overlay=overlay,
            base=base,
            verify=verify,
            max_error=max_error,
            max_size=max_size,
            strict=strict,
            dry_run=dry_run,
            force=force,
            follow_links=follow_links,
            threads=threads,
        )
    return Conversion.of(report)


def inspect(source: Location, *, follow_links: bool = False) -> Inspection:
    """Reads a checkpoint's headers."""
    return Inspection.of(call("inspect", [source], None, follow_links=follow_links))


def verify(
    checkpoint: Location,
    *,
    against: Location | None = None,
    map: Location | None = None,
    base: Location | None = None,
    importance: Location | None = None,
    lora: Location | list[Location] | None = None,
    max_error: float | None = None,
    report: Location | None = None,
    follow_links: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Raises `CheckFailed` unless the checkpoint passes."""
    sources = {"against": against, "map": map, "base": base, "importance": importance, "lora": lora}
    others = {"max_error": max_error, "report": report, "follow_links": follow_links, "threads": threads}
    return Verification.of(call("verify", [checkpoint], progress, **sources, **others))


def diff(
    a: Location,
    b: Location,
    *,
    map: Location | None = None,
    base: Location | None = None,
    max_error: float | None = None,
    follow_links: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares two checkpoints. That they differ is a result, and no exception."""
    options = {"map": map, "base": base, "max_error": max_error, "follow_links": follow_links, "threads": threads}
    try:
        return Diff.of(call("diff", [a, b], progress, **options))
    except CheckFailed as differing:
        return Diff.of(differing.report)
