"""Compiles kernels.cu with NVRTC, and assembles the result for several GPUs. Run it through `kernels/ptx`."""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# The oldest GPU that each module serves, and the GPUs for which it is assembled as a check.
MODULES = {70: ["sm_70", "sm_80"], 89: ["sm_89", "sm_90", "sm_120"]}
# The last three keep the arithmetic equal to the CPU's.
OPTIONS = ["--std=c++17", "--fmad=false", "--prec-div=true", "--ftz=false"]


def strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*items)


def compile_ptx(libraries: Path, capability: int) -> bytes:
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.1"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    headers = sorted(HERE.glob("*.cuh"))
    texts, names = strings([path.read_bytes() for path in headers]), strings([path.name.encode() for path in headers])
    source = (HERE / "kernels.cu").read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", len(headers), texts, names):
        sys.exit("NVRTC cannot start")
    options = [f"--gpu-architecture=compute_{capability}", *OPTIONS]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), strings([option.encode() for option in options]))
    log = fetch("ProgramLog").decode()
    if failed or log:
        sys.exit(f"kernels.cu does not compile cleanly:\n{log}")
    return fetch("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--check", action="store_true", help="compare with the .ptx files, and write nothing")
    parser.add_argument("--no-assemble", action="store_true", help="do not try the result with the assembler")
    arguments = parser.parse_args()
    for capability, targets in MODULES.items():
        path = HERE / f"sm_{capability}.ptx"
        ptx = compile_ptx(arguments.tools / "cuda_nvrtc/lib", capability)
        if not arguments.check:
            path.write_bytes(ptx)
        elif ptx != path.read_bytes():
            sys.exit(f"{path.name} is out of date: run kernels/ptx")
        if arguments.no_assemble:
            continue
        for target in targets:
            assemble = [arguments.tools / "cuda_nvcc/bin/ptxas", "--warning-as-error"]
            subprocess.run([*assemble, f"-arch={target}", path, "-o", os.devnull], check=True)
        print(f"{path.name} is current, and assembles for {', '.join(targets)}")


if __name__ == "__main__":
    main()
