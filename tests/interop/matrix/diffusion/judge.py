"""`python -m matrix.diffusion.judge LOADER FOLDER` runs the jobs in FOLDER/LOADER.json, and adds each one's errors.

ComfyUI and mmgp patch other libraries as they are imported, so each loader has a process of its own.
"""

import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file


def judge(loader, work):
    outputs = importlib.import_module(f"matrix.diffusion.in_{loader}").outputs
    wanted = load_file(work / "wanted.safetensors")
    file = work / f"{loader}.json"
    jobs = json.loads(file.read_text())
    for job in jobs:
        try:
            found = outputs(Path(job["output"]), job["class"])
            job["errors"] = [
                (name, float((values.float() - wanted[name]).norm() / wanted[name].norm())) for name, values in found
            ]
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            job["raised"] = f"{os.path.basename(place.filename)}:{place.lineno} {type(error).__name__} {error}"
    file.write_text(json.dumps(jobs))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    judge(sys.argv[1], Path(sys.argv[2]))
