"""The results of the commands. Each has the fields that most callers need, and all of the JSON as `raw`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from .process import Report


@dataclass(frozen=True)
class Totals:
    tensors: int
    bytes: int
    """Of tensor data, without headers."""

    @classmethod
    def of(cls, json: Report) -> "Totals":
        return cls(json["tensors"], json["bytes"])


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    """As safetensors spells it, such as `BF16`."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Compatibility:
    """What one loader makes of a checkpoint."""

    status: Literal["tested", "untested", "no"]
    reason: str

    @classmethod
    def by_loader(cls, json: Report) -> dict[str, "Compatibility"]:
        return {loader: cls(one["status"], one["reason"]) for loader, one in json["compatibility"].items()}


@dataclass(frozen=True)
class Measured:
    """How far one tensor is from its original."""

    name: str
    relative_rms: float

    @classmethod
    def of(cls, json: Report) -> "Measured":
        # JSON has no infinity.
        return cls(json["name"], math.inf if json["relative_rms"] is None else json["relative_rms"])


@dataclass(frozen=True)
class Conversion:
    input: Totals
    output: Totals
    files: list[str]
    compatibility: dict[str, Compatibility]
    checks: list[str]
    """What `verify=True` found true."""
    warnings: list[str]
    raw: Report = field(repr=False)

    @classmethod
    def of(cls, json: Report) -> "Conversion":
        totals = Totals.of(json["input"]), Totals.of(json["output"])
        return cls(*totals, json["files"], Compatibility.by_loader(json), json["checks"], json["warnings"], json)


@dataclass(frozen=True)
class Inspection:
    input: Totals
    tensors: list[Tensor] = field(repr=False)
    layouts: dict[str, int]
    """How many weights each quantised layout has."""
    compatibility: dict[str, Compatibility]
    warnings: list[str]
    raw: Report = field(repr=False)

    @classmethod
    def of(cls, json: Report) -> "Inspection":
        tensors = [Tensor(one["name"], one["dtype"], tuple(one["shape"])) for one in json["tensors"]]
        compatibility = Compatibility.by_loader(json)
        return cls(Totals.of(json["input"]), tensors, json["layouts"], compatibility, json["warnings"], json)


@dataclass(frozen=True)
class Verification:
    """A checkpoint that has passed."""

    input: Totals
    checks: list[str]
    not_checked: list[str]
    lossy: list[Measured] = field(repr=False)
    """The worst first."""
    warnings: list[str]
    raw: Report = field(repr=False)

    @classmethod
    def of(cls, json: Report) -> "Verification":
        not_checked = [f"{one['what']}, since {one['why']}" for one in json["not_checked"]]
        lossy = [Measured.of(one) for one in json["lossy"]]
        return cls(Totals.of(json["input"]), json["checks"], not_checked, lossy, json["warnings"], json)


@dataclass(frozen=True)
class Diff:
    same: bool
    differences: list[str]
    """A sentence on each kind of difference."""
    warnings: list[str]
    raw: Report = field(repr=False)

    @classmethod
    def of(cls, json: Report) -> "Diff":
        return cls(json["ok"], json["errors"], json["warnings"], json)
