"""Loads the model and the text, runs the one on the other, and writes the file."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from .names import entries_of
from .statistics import Collector, Sums


class CalibrationError(Exception):
    """The model or the text cannot give statistics."""


@dataclass(frozen=True)
class Summary:
    """What a written file holds."""

    entries: int
    tokens: int
    unreached: int
    """How many matrices of experts no token reached."""


def chunks_of(text: str, tokenizer: Any, size: int, most: int | None) -> torch.Tensor:
    """The text as rows of `size` tokens. Each starts with the tokens that the tokenizer puts before any text."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    has_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    start = [tokenizer.bos_token_id] if has_start else []
    step = size - len(start)
    rows = [start + tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step)]
    if not rows:
        raise CalibrationError(f"the text has {len(tokens)} tokens, which is less than one chunk of {size}")
    return torch.tensor(rows[:most])


def load_model(name: str, device_map: str, dtype: str, trust_remote_code: bool) -> Any:
    # Only the eager implementation multiplies by each expert on its own.
    model, report = AutoModelForCausalLM.from_pretrained(
        name,
        device_map=device_map,
        dtype=dtype,
        experts_implementation="eager",
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        missing = ", ".join(sorted(report["missing_keys"])[:5])
        raise CalibrationError(f"transformers did not find these weights, and would run random ones: {missing}")
    if getattr(model, "hf_quantizer", None) is not None:
        raise CalibrationError("the model is quantised, so its products are hidden; run `ckptforge dequantize` first")
    return model.eval()


def collect(model: Any, chunks: torch.Tensor) -> dict[str, Sums]:
    """The statistics of `model` on `chunks` of tokens, by the names of their entries."""
    collector = Collector(model)
    with collector.watching():
        for chunk in tqdm(chunks, unit="chunk", disable=None):
            model(chunk[None].to(model.device), use_cache=False)
    for module, sums in collector.sums.items():
        if not sums.squares.isfinite().all():
            raise CalibrationError(f"the input of `{module}` is not finite; try --dtype bfloat16 or float32")
    return {entry: sums for module, sums in collector.sums.items() for entry in entries_of(module)}


def write(entries: dict[str, Sums], chunks: torch.Tensor, dataset: str, path: Path) -> Summary:
    """Writes the file whole, or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        staged = Path(folder) / path.name
        writer = gguf.GGUFWriter(staged, "imatrix")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", [dataset])
        writer.add_uint32("imatrix.chunk_count", chunks.shape[0])
        writer.add_uint32("imatrix.chunk_size", chunks.shape[1])
        for name, sums in sorted(entries.items()):
            writer.add_tensor(f"{name}.in_sum2", sums.squares.cpu().numpy())
            writer.add_tensor(f"{name}.counts", sums.counts.float()[:, None].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        os.replace(staged, path)
    unreached = sum(int((sums.counts == 0).sum()) for sums in entries.values())
    return Summary(len(entries), chunks.numel(), unreached)


def calibrate(
    model: str,
    text: Path,
    output: Path,
    *,
    chunk_size: int = 512,
    chunks: int | None = None,
    device_map: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Summary:
    """Writes the imatrix of `model`, a folder or a name on the Hub, on at most `chunks` chunks of `text`."""
    try:
        words = text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CalibrationError(f"{text} is not UTF-8: {error}") from error
    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    tokens = chunks_of(words, tokenizer, chunk_size, chunks)
    entries = collect(load_model(model, device_map, dtype, trust_remote_code), tokens)
    return write(entries, tokens, text.name, output)
