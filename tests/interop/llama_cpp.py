"""llama.cpp's programs and its converter, and GGUF files as its `gguf` package reads them."""

import functools
import subprocess
from pathlib import Path

import gguf
from support import conda_tool, in_writers


@functools.cache
def programs():
    """The folder of llama.cpp's programs. The version is fixed, since blocks are compared byte for byte."""
    return conda_tool("llama.cpp", "llama.cpp=9222=cpu*")


@functools.cache
def source():
    """The folder with the converter, `gguf-py`, and real vocabularies in `models`."""
    done = subprocess.run([Path(__file__).with_name("llama-cpp-source")], stdout=subprocess.PIPE, check=True)
    return Path(done.stdout.decode().strip())


def run(program, *arguments):
    """The standard output of one of llama.cpp's programs."""
    done = subprocess.run([programs() / program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def convert(folder, output, outtype):
    in_writers(source() / "convert_hf_to_gguf.py", folder, "--outfile", output, "--outtype", outtype)
    return output


def keys(path):
    """Each key's types and value, without those about the header's size and ckptforge's record."""
    fields = gguf.GGUFReader(path).fields.items()
    return {
        name: (field.types, field.contents()) for name, field in fields if not name.startswith(("GGUF.", "ckptforge."))
    }


def tensors(path):
    """Each tensor's type, shape and bytes."""
    return {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes())
        for tensor in gguf.GGUFReader(path).tensors
    }
