"""`python -m writers LIBRARY FOLDER` writes that library's cases. Each library needs a process of its own."""

import importlib
import sys
from pathlib import Path

import torch

torch.manual_seed(0)
torch.set_grad_enabled(False)
importlib.import_module(f"writers.by_{sys.argv[1]}").write(Path(sys.argv[2]))
