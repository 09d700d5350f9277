"""Converts, inspects, verifies and compares model checkpoints, by running the `ckptforge` binary.

>>> import ckptforge
>>> report = ckptforge.convert("model", "fp8", [{"kind": "quantize", "format": "fp8-channel"}], verify=True)
>>> report.output.bytes
"""

from .commands import convert, diff, inspect, verify
from .process import CheckFailed, Error, InputError, Interrupted, IoError, Progress, run
from .results import Compatibility, Conversion, Diff, Inspection, Measured, Tensor, Totals, Verification

__all__ = [
    "CheckFailed",
    "Compatibility",
    "Conversion",
    "Diff",
    "Error",
    "InputError",
    "Inspection",
    "Interrupted",
    "IoError",
    "Measured",
    "Progress",
    "Tensor",
    "Totals",
    "Verification",
    "convert",
    "diff",
    "inspect",
    "run",
    "verify",
]
