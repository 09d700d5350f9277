"""Runs one peer in the benchmark's folder: `peers.py JOB THREADS`.

Each job imports what it needs and returns its work, whose seconds go to the file `own-seconds`.
For ZipNN that is the work in memory alone; for the others it is from file to file.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]

SOURCE = Path("source")
OUTPUT = Path("output")


def quanto() -> Work:
    from optimum.quanto import QuantizedModelForCausalLM, qfloat8
    from transformers import AutoModelForCausalLM

    def work() -> None:
        model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.bfloat16)
        QuantizedModelForCausalLM.quantize(model, weights=qfloat8, exclude="lm_head").save_pretrained(OUTPUT)

    return work


def llm_compressor(scheme: str, threads: int) -> Work:
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens"]
    return lambda: model_free_ptq(SOURCE, OUTPUT, scheme=scheme, ignore=ignore, max_workers=threads, device="cpu")


def dfloat11() -> Work:
    sys.path.append(str(Path(__file__).parents[2] / "tests/interop"))
    import dfloat11_on_cpu
    from transformers import AutoModelForCausalLM

    compress_model = dfloat11_on_cpu.install().compress_model

    def work() -> None:
        model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.bfloat16)
        # dfloat11 cannot save a tied head.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        compress_model(model, json.loads(Path("patterns.json").read_text()), str(OUTPUT), check_correctness=False)

    return work


def zipnn(is_compressing: bool, threads: int) -> float:
    from zipnn import ZipNN

    codec = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=threads)
    seconds = 0.0
    OUTPUT.mkdir()
    for path in (SOURCE if is_compressing else Path("zipped")).glob("*.safetensors"):
        data = path.read_bytes()
        start = time.perf_counter()
        result = codec.compress(data) if is_compressing else codec.decompress(data)
        seconds += time.perf_counter() - start
        (OUTPUT / path.name).write_bytes(result)
    return seconds


def own_seconds(job: str, threads: int) -> float:
    torch.set_num_threads(threads)
    if job in ("zip", "unzip"):
        return zipnn(job == "zip", threads)
    work = quanto() if job == "quanto" else dfloat11() if job == "dfloat11" else llm_compressor(job, threads)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    Path("own-seconds").write_text(str(own_seconds(sys.argv[1], int(sys.argv[2]))))
