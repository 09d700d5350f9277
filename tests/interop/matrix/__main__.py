import argparse
import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import tomllib

from . import run, table
from .diffusion import rows
from .draw import draw
from .vllm_process import Vllm

parser = argparse.ArgumentParser("tests/interop/run-matrix", description="Prints each false claim, and the shares.")
parser.add_argument("models", nargs="*", help="entries of architectures.toml [default: all]")
parser.add_argument("--from", dest="file", type=Path, help="another file of such entries")
parser.add_argument(
    "--draw", type=int, metavar="SEED", help="in place of those, ten architectures that none of them has"
)
parser.add_argument("--diffusion", action="store_true", help="only the rows of diffusers, ComfyUI and mmgp")
parser.add_argument("--only", default="", help="a regex for the loaders and commands to run, such as `vllm.*nvfp4`")
parser.add_argument("--refusals", action="store_true", help="also print the cells that ckptforge says no to")
parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the models and outputs")
parser.add_argument(
    "--write", action="store_true", help="write mappings/loaders/tested and its table in docs/loaders.md"
)
arguments = parser.parse_args()
is_whole = not (arguments.models or arguments.file or arguments.draw is not None)
if arguments.write and (arguments.only or not is_whole):
    parser.error("--write needs the whole matrix, or all of --diffusion")
warnings.simplefilter("ignore")

known = tomllib.loads(arguments.file.read_text()) if arguments.file else run.ARCHITECTURES
with tempfile.TemporaryDirectory() as scratch, contextlib.nullcontext() if arguments.diffusion else Vllm() as vllm:
    work = arguments.keep or Path(scratch)
    specs = {name: known[name] for name in arguments.models or known}
    if arguments.draw is not None:
        specs = draw(10, arguments.draw, {spec.get("class", name) for name, spec in known.items()}, work)
        print("drawn:", ", ".join(specs))
    cells = [] if arguments.diffusion else run.run(specs, work, vllm, arguments.only)
    if arguments.diffusion or is_whole:
        cells += rows.run(work / "diffusion", arguments.only)

for cell in cells:
    if cell.fault or (arguments.refusals and cell.status == "no"):
        print(run.describe(cell))
for group, (right, count) in run.shares(cells).items():
    print(f"{group}: {right} of {count} cells are right")
print(f"false claims: {len(run.false_claims(cells))} in {sum(cell.status != 'no' for cell in cells)} claims")
if arguments.write:
    table.write(table.of_run(cells))
sys.exit(bool(run.false_claims(cells)))
