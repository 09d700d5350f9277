"""Runs many cases in one process, since importing the libraries takes longer than any of them."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import torch
from support import load, write_json


def run(cases):
    """Calls each case with a folder of its own. `results.json` then has the failure of each, or null."""
    folder, *wanted = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    results = {}
    for name, case in cases.items():
        if wanted and name not in wanted:
            continue
        torch.manual_seed(0)
        (work := Path(folder) / name).mkdir(parents=True)
        try:
            results[name] = case(work)
        except Exception:
            results[name] = traceback.format_exc()
    write_json(Path(folder) / "results.json", results)


def randomise(parameters):
    """An adapter starts as a change of nothing, which any merge gets right."""
    for name, parameter in parameters:
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * (0.02 if "magnitude" in name else 0.1))


def assert_close(ours, theirs, source):
    """F32 may differ by the order of a sum. A narrower type may differ in the last place, and only rarely."""
    ours, source = (load(side) if isinstance(side, Path) else side for side in (ours, source))
    assert sorted(ours) == sorted(theirs), set(ours) ^ set(theirs)
    assert any(name not in source or not torch.equal(source[name], tensor) for name, tensor in theirs.items())
    for name, tensor in theirs.items():
        if tensor.dtype in (torch.bfloat16, torch.float16):
            limits = dict(rtol=torch.finfo(tensor.dtype).eps, atol=1e-6)
            assert (ours[name] != tensor).sum() <= 1 + tensor.numel() // 200, name
        else:
            limits = dict(rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(ours[name], tensor, **limits, msg=lambda text, name=name: f"{name}: {text}")


def refusal(*arguments, status=2):
    """The errors of a command that must end with `status`."""
    done = subprocess.run([os.environ["CKPTFORGE"], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == status, done.stdout
    return " ".join(json.loads(done.stdout)["errors"])
