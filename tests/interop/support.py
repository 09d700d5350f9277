"""Running the binary, and comparing what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import load_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA_MEMBERS = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
TOKENS = torch.arange(1, 17)[None]


def forge(*arguments):
    """Runs a command that must succeed, and returns its JSON."""
    done = subprocess.run([os.environ["CKPTFORGE"], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def conda_tool(name, spec):
    """The folder of the commands of a program from conda-forge."""
    done = subprocess.run([Path(__file__).with_name("conda-tool"), name, spec], stdout=subprocess.PIPE, check=True)
    return Path(done.stdout.decode().strip() or pytest.skip(f"installing {name} needs micromamba"))


def in_writers(*arguments):
    """Runs Python where it can import the libraries of `writers/requirements.txt`, and ComfyUI."""
    here = Path(__file__).parent
    folder = subprocess.run(
        [here / "writers/environment"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()
    environment = os.environ | {"PYTHONPATH": f"{folder}:{folder}/ComfyUI"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=here, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


def download(name):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.txt", "*.model"]))
    except OSError:
        pass
    # A mirror may serve a model's files though not their list.
    try:
        return [Path(hf_hub_download(name, file)) for file in ("config.json", "model.safetensors")][0].parent
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded here: {error}")


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def read_json(path):
    return json.loads(path.read_text())


def load(path):
    """The tensors of a file or a folder, by the safetensors library."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def assert_same_bits(ours, theirs):
    assert sorted(ours) == sorted(theirs) and ours
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert tensor.numel() == 0 or torch.equal(raw(ours[name]), raw(tensor)), name


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        result = model.eval()(tokens).logits
    assert result.isfinite().all()
    return result


def load_strictly(model_class, folder, **options):
    """Missing and unexpected keys do not raise in transformers, so they are checked here."""
    model, info = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info[kind] for kind in ("missing_keys", "unexpected_keys", "mismatched_keys")), info
    return model
