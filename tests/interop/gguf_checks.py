"""Comparing a language model's GGUF with another, and with the model in transformers."""

import llama_cpp
import numpy as np
import torch
import transformers
from support import forge, load_strictly, logits

PROMPT = "the work and any derivative works thereof, you may not use this file except in compliance with the license"
RUNNING = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]


def cast(source, output, dtype="f32"):
    forge("cast", source, output, "--dtype", dtype)
    return output


def assert_same(ours, theirs):
    assert sorted(ours) == sorted(theirs) and ours
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def differing_keys(ours, theirs):
    ours, theirs = llama_cpp.keys(ours), llama_cpp.keys(theirs)
    return {name for name in ours | theirs if ours.get(name) != theirs.get(name)}


def in_transformers(folder):
    # Only the eager attention caps its logits, as Gemma 2 asks.
    return load_strictly(transformers.AutoModelForCausalLM, folder, dtype=torch.float32, attn_implementation="eager")


def last_logits(file, scratch, text=PROMPT):
    """The prompt's ids, and llama.cpp's logits after them."""
    llama_cpp.run("llama-debug", "-m", file, "-p", text, "--save-logits", "--logits-output-dir", scratch, *RUNNING)
    ids = np.fromfile(scratch / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return torch.tensor(ids).long()[None], torch.tensor(np.fromfile(scratch / f"llamacpp-{file.stem}.bin", np.float32))


def assert_runs_as_in_transformers(file, folder, scratch, text=PROMPT):
    model = in_transformers(folder)
    prompt, found = last_logits(file, scratch, text)
    expected = logits(model, prompt)[0, -1]
    assert (found - expected).norm() < 2e-3 * expected.norm()

    # The cache of a prompt has a magic number, a version, a count, and then the ids of prompt and continuation.
    cache = scratch / "cache"
    greedy = ["-n", 12, "--temp", 0, "-no-cnv", "--prompt-cache", cache, "--prompt-cache-all"]
    llama_cpp.run("llama-completion", "-m", file, "-p", text, *greedy, *RUNNING)
    words = np.fromfile(cache, np.int32)
    ids = torch.tensor(words[3 : 3 + words[2]]).long()[None]
    length = prompt.shape[1]
    assert ids.shape[1] > length
    assert logits(model, ids)[0, length - 1 : -1].argmax(-1).tolist() == ids[0, length:].tolist()
