"""Compiles kernels.cu with NVRTC, and assembles the result for several GPUs. Run it through `kernels/ptx`."""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PTX = HERE / "kernels.ptx"
# The last three keep the arithmetic equal to the CPU's.
OPTIONS = ["--gpu-architecture=compute_70", "--std=c++17", "--fmad=false", "--prec-div=true", "--ftz=false"]
TARGETS = ["sm_80", "sm_90", "sm_120"]


def strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*items)


def compile_ptx(libraries: Path) -> bytes:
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
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), strings([option.encode() for option in OPTIONS]))
    log = fetch("ProgramLog").decode()
    if failed or log:
        sys.exit(f"kernels.cu does not compile cleanly:\n{log}")
    return fetch("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--check", action="store_true", help="compare with kernels.ptx, and write nothing")
    parser.add_argument("--no-assemble", action="store_true", help="do not try the result with the assembler")
    arguments = parser.parse_args()
    ptx = compile_ptx(arguments.tools / "cuda_nvrtc/lib")
    if not arguments.check:
        PTX.write_bytes(ptx)
    elif ptx != PTX.read_bytes():
        sys.exit("kernels.ptx is out of date: run kernels/ptx")
    if arguments.no_assemble:
        return
    for target in TARGETS:
        ptxas = arguments.tools / "cuda_nvcc/bin/ptxas"
        subprocess.run([ptxas, f"-arch={target}", "--warning-as-error", PTX, "-o", os.devnull], check=True)
    print(f"kernels.ptx is current, and assembles for {', '.join(TARGETS)}")


if __name__ == "__main__":
    main()
