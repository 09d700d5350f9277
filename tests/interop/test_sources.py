"""Files that PyTorch wrote, and a model on the real Hub."""

import argparse
import os
import subprocess
import zipfile

import pytest
import torch
import torch.utils.serialization
import transformers
from huggingface_hub import ModelCard, hf_hub_download, is_offline_mode, list_repo_files, model_info
from support import SMOLLM, assert_same_bits, forge, load

EVERY_VERSION = "bfloat16 float16 float32 float64 complex64 bool uint8 int8 int16 int32 int64".split()
ZIP_ONLY = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz".split()


def refusal(source):
    done = subprocess.run([os.environ["CKPTFORGE"], "inspect", source], capture_output=True, text=True)
    assert done.returncode == 2
    return done.stderr


def peak_mebibytes(*arguments):
    """Read from /proc while it runs, since a child's own count starts from the size of this process."""
    peak, child = 0, subprocess.Popen([os.environ["CKPTFORGE"], *map(str, arguments), "--threads=2", "--quiet"])
    while child.poll() is None:
        with open(f"/proc/{child.pid}/status") as status:
            peak = max([peak] + [int(line.split()[1]) for line in status if line.startswith("VmHWM")])
    assert child.returncode == 0 and peak > 0
    return peak / 1024


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 5), (False, 2), (False, 4)])
def test_every_dtype_and_view_is_what_torch_saved(tmp_path, is_zip, protocol):
    torch.manual_seed(0)
    dtypes = EVERY_VERSION + ZIP_ONLY * is_zip
    tensors = {name: (torch.rand(5, 7) * 100).to(getattr(torch, name)) for name in dtypes}
    tensors |= {f"{name}.turned": tensors[name][1:].T for name in dtypes}
    base = torch.randn(40, 300, 50).bfloat16()
    tensors |= {"base": base, "tied": base, "slice": base[3:5], "stepped": base[::3, 1::2, 7]}
    tensors |= {"permuted": base.permute(2, 0, 1), "expanded": base[0, 0].expand(4, 50), "one": base[1, 2, 3]}
    tensors |= {"empty": torch.zeros(0, 3), "parameter": torch.nn.Parameter(torch.randn(3)), "marked": torch.randn(2)}
    tensors["marked"].note = "an attribute changes how a tensor is pickled"
    tensors |= torch.nn.BatchNorm1d(4).state_dict()
    saved = {"state_dict": tensors, "args": argparse.Namespace(rate=0.1), "step": 2**70, "seen": {1, 2}}
    torch.save(saved, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)

    report = forge("rename", tmp_path / "last.ckpt", tmp_path / "out")
    assert_same_bits(load(tmp_path / "out"), {name: tensor.clone() for name, tensor in tensors.items()})
    assert "args, step, seen" in report["warnings"][0]


def test_a_training_checkpoint_keeps_its_nesting_and_says_where_the_weights_are(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    report = forge("rename", tmp_path / "run.pt", tmp_path / "out", "--drop", "optimizer", "--strip-prefix", "model.")
    assert_same_bits(load(tmp_path / "out"), model.state_dict())
    assert "under `model`" in " ".join(report["warnings"])


def test_class_keys_missing_crcs_and_fp4_are_read(tmp_path):
    pairs = torch.arange(24, dtype=torch.uint8).view(4, 6).view(torch.float4_e2m1fn_x2)
    by_class = {torch.nn.ReLU: torch.ones(2), torch.nn.Tanh: torch.zeros(2)}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"fp4": pairs, "by": by_class}, tmp_path / "model_best.pth.tar")
    forge("rename", tmp_path, tmp_path / "out")
    names = {f"by.torch.nn.modules.activation.{key.__name__}": value for key, value in by_class.items()}
    assert_same_bits(load(tmp_path / "out"), {"fp4": pairs} | names)


def test_a_tensor_without_values_can_be_dropped(tmp_path):
    kept = {"w": torch.ones(2)}
    others = {"mask": torch.eye(3).to_sparse(), "cache": torch.empty(3, device="meta"), "ema": torch.nn.Linear(2, 2)}
    torch.save({"state_dict": kept | others}, tmp_path / "run.pt")
    forge("rename", tmp_path / "run.pt", tmp_path / "out", "--verify", *(f"--drop={name}" for name in others))
    assert_same_bits(load(tmp_path / "out"), kept)


@pytest.mark.parametrize("sizes", [("50kB", "5GB"), ("5GB", "50kB")])
def test_a_folder_that_was_saved_twice_gives_what_transformers_loads(tmp_path, sizes):
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, vocab_size=64)
    for size in sizes:
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "twice", max_shard_size=size)
    report = forge("rename", tmp_path / "twice", tmp_path / "out")
    assert "model.safetensors is taken" in " ".join(report["warnings"])
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "twice")
    assert_same_bits(load(tmp_path / "out"), loaded.state_dict())


def test_the_hubs_library_reads_our_model_card(smollm, tmp_path):
    original = ModelCard.load(hf_hub_download(SMOLLM, "README.md"))
    forge("quantize", smollm, tmp_path / "out", "--format=mxfp8")
    card = ModelCard.load(tmp_path / "out/README.md")
    changes = {"base_model": SMOLLM, "base_model_relation": "quantized", "tags": [*original.data.tags, "mxfp8"]}
    assert card.data.to_dict() == original.data.to_dict() | changes
    assert card.text.endswith(original.text) and "Format: mxfp8" in card.text


def test_what_cannot_be_read_exactly_is_refused(tmp_path):
    for saved, words in [
        (torch.nn.Linear(2, 2), "state_dict()"),
        ({"model": torch.nn.Linear(2, 2), "optimizer": {"step": torch.ones(1)}}, "`model` is a whole object"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two tensors are called `a.b`"),
        ({"w": torch.eye(3).to_sparse()}, "`w` is sparse"),
        ({"w": torch.empty(3, device="meta")}, "meta device"),
        ({"w": torch.ones(2, dtype=torch.complex64).conj()}, "conjugated"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "ComplexDoubleStorage"),
    ]:
        torch.save(saved, tmp_path / "bad.pt")
        assert words in refusal(tmp_path / "bad.pt")

    torch.save({"w": torch.ones(99)}, tmp_path / "sound.pt")
    with zipfile.ZipFile(tmp_path / "sound.pt") as sound:
        with zipfile.ZipFile(tmp_path / "bad.pt", "w", zipfile.ZIP_DEFLATED) as deflated:
            for name in sound.namelist():
                deflated.writestr(name, sound.read(name))
    assert "compressed after" in refusal(tmp_path / "bad.pt")
    torch.save({"w": torch.ones(99)}, tmp_path / "bad.pt", _use_new_zipfile_serialization=False)
    os.truncate(tmp_path / "bad.pt", (tmp_path / "bad.pt").stat().st_size - 1)
    assert "truncated" in refusal(tmp_path / "bad.pt")


@pytest.mark.skipif(is_offline_mode(), reason="HF_HUB_OFFLINE is set")
def test_a_pth_file_and_the_hub_stream_to_the_same_bytes_as_the_folder(smollm, tmp_path, monkeypatch):
    try:
        list_repo_files(SMOLLM, revision=model_info(SMOLLM).sha)
    except OSError as error:
        pytest.skip(f"the Hub does not list {SMOLLM} by commit here: {error}")
    torch.save(load(smollm), tmp_path / "model.pth")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-cache"))
    written = []
    for source in (smollm / "model.safetensors", tmp_path / "model.pth", f"hf://{SMOLLM}/model.safetensors"):
        assert peak_mebibytes("quantize", source, tmp_path / "out.safetensors", "--force") < 128
        written.append((tmp_path / "out.safetensors").read_bytes())
    assert written.count(written[0]) == 3 and not (tmp_path / "no-cache").exists()
