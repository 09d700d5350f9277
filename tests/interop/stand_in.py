"""Builds the stand-in CUDA driver of tests/stand_in, and runs the binary on it."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptx_to_cpp import translate

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests/stand_in"
FLAGS = ["-std=c++17", "-g1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
# Only device memory needs watching, and the stand-in's small stacks have no room for guards.
SANITIZER = ["-fsanitize=address", "--param=asan-stack=0"]
# The exit status after the sanitizer or the stand-in itself has found a fault.
FAULT = 86

# A file of kernels/, text that occurs there once, and what replaces it.
Edit = tuple[str, str, str]


def compiler(*arguments: object) -> str:
    return subprocess.run(["g++", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@dataclass
class Driver:
    folder: Path

    def run(self, *arguments: object, **settings: str) -> "subprocess.CompletedProcess[str]":
        environment = {
            **os.environ,
            "LD_LIBRARY_PATH": str(self.folder),
            "LD_PRELOAD": compiler("-print-file-name=libasan.so"),
            "ASAN_OPTIONS": f"detect_leaks=0:detect_stack_use_after_return=0:exitcode={FAULT}",
            **settings,
        }
        command = [os.environ["CKPTFORGE"], *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def report(self, status: int, *arguments: object, **settings: str) -> Any:
        """The JSON of a command that must end with `status`."""
        done = self.run(*arguments, "--json", **settings)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)


def build_common(folder: Path) -> list[Path]:
    """The parts that hold no kernel. They need no checks of their own: memcpy and memset are checked anyway."""
    for source in SOURCES.glob("*.cpp"):
        compiler(*FLAGS, "-O2", "-c", source, "-o", folder / f"{source.stem}.o")
    return sorted(folder.glob("*.o"))


def edited_kernels(folder: Path, edits: list[Edit]) -> Path:
    """Compiles a copy of kernels/ after `edits`."""
    kernels = shutil.copytree(ROOT / "kernels", folder / "kernels")
    for name, old, new in edits:
        text = (kernels / name).read_text()
        assert text.count(old) == 1, f"{name} should hold `{old}` once"
        (kernels / name).write_text(text.replace(old, new))
    subprocess.run([kernels / "ptx", "--no-assemble"], check=True)
    return kernels


def build(folder: Path, common: list[Path], edits: list[Edit], official: str = "", capability: int = 89) -> Driver:
    """A driver that runs the committed PTX, or that of the kernels after `edits`, and the `official` PTX."""
    kernels = edited_kernels(folder, edits) if edits else ROOT / "kernels"
    ours = (kernels / f"sm_{capability}.ptx").read_text()
    source = folder / "kernels.cpp"
    source.write_text(translate(ours) + translate(official) + f"int CAPABILITY = {capability};\n")
    # A faulty driver sees only small inputs, so its time goes in compiling.
    level = "-O0" if edits else "-O1"
    compiler(*FLAGS, *SANITIZER, level, "-shared", "-I", SOURCES, source, *common, "-o", folder / "libcuda.so.1")
    return Driver(folder)
