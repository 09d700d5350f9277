"""Distributed checkpoints that PyTorch wrote."""

import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support import assert_same_bits, forge, load, load_strictly, logits
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat

DTYPES = """bfloat16 float16 float32 float64 complex64 bool uint8 int8 int16 int32 int64 uint16 uint32 uint64
float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu""".split()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    script = Path(__file__).with_name("save_distributed.py")
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def refusal(source):
    output = source.with_name("refused")
    done = subprocess.run([os.environ["CKPTFORGE"], "rename", source, output], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert not list(source.parent.glob("refused*"))
    return done.stderr


def chunks(folder):
    """The shards of each tensor, as PyTorch reads them."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: entry.chunks for name, entry in entries.items() if hasattr(entry, "chunks")}


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    ("layout", "line"),
    [
        ("fsdp", "taken from `app.model`; left out: `app.optim` (63 tensors), `step`"),
        ("flat", "taken from the top level; left out: `optimizer` (63 tensors), `train_state` (1 tensor)"),
    ],
    ids=["nested", "flat"],
)
def test_fsdp_with_an_optimiser_gives_the_state_dict(saved, tmp_path, count, layout, line):
    source = saved / f"{layout}-{count}"
    assert max(map(len, chunks(source).values())) == count
    report = forge("rename", source, tmp_path / "out", "--verify")
    assert_same_bits(load(tmp_path / "out"), torch.load(source.with_suffix(".pt")))
    assert [line in warning for warning in report["warnings"]] == [True]
    assert sorted(os.listdir(tmp_path / "out")) == ["ckptforge.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["replicated", "tensor-parallel", "axes"])
def test_shards_on_any_axes_are_joined(saved, tmp_path, name):
    forge("rename", saved / name, tmp_path / "out")
    assert_same_bits(load(tmp_path / "out"), torch.load(saved / f"{name}.pt"))


def test_one_processs_safetensors_file_does_not_pass_for_the_model(saved, tmp_path):
    first, second, *_ = sorted((saved / "pieces").rglob("*.safetensors"))
    assert "one process's part of `rows.weight`" in refusal(second)
    refusal(first.parent)
    (damaged := tmp_path / "damaged.safetensors").write_bytes(second.read_bytes().replace(b"saved_", b"other_"))
    assert "DCP_SHARDING_INFO" in refusal(damaged)
    assert "its tensors are not whole" in str(forge("rename", first, tmp_path / "out")["warnings"])
    (tmp_path / "joined").mkdir()
    consolidate_safetensors_files(str(first.parent), str(tmp_path / "joined"), {"rows.weight": 1})
    assert forge("rename", tmp_path / "joined", tmp_path / "whole")["warnings"] == []
    assert load(tmp_path / "whole")["rows.weight"].shape == (8, 4)


def test_the_saved_checkpoints_have_grids_and_uneven_and_empty_shards(saved):
    grid = chunks(saved / "tensor-parallel")["model.model.layers.0.mlp.down_proj.weight"]
    assert sorted(tuple(chunk.offsets) for chunk in grid) == [(0, 0), (0, 24), (16, 0), (16, 24)]
    axes = chunks(saved / "axes")
    assert sorted(chunk.sizes[2] for chunk in axes["model.7.axis2"]) == [2, 3, 3, 3]
    assert 0 in [chunk.sizes[0] for chunk in axes["model.1.axis0"]]


def test_transformers_runs_the_trained_model(saved, tmp_path):
    forge("cast", saved / "fsdp-4", tmp_path / "out", "--dtype", "bf16", "--config", saved / "config.json")
    expected = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_json_file(saved / "config.json"))
    expected.load_state_dict({name: value.bfloat16() for name, value in torch.load(saved / "fsdp-4.pt").items()})
    ours = load_strictly(transformers.LlamaForCausalLM, tmp_path / "out", dtype=torch.float32)
    assert torch.equal(logits(ours), logits(expected))


def test_the_hint_for_wrappers_works_as_typed(saved, tmp_path):
    [hint] = forge("inspect", saved / "wrapped")["warnings"]
    options = shlex.split(re.search("`rename (.*)`", hint)[1])
    assert "_orig_mod.module." in options and "_checkpoint_wrapped_module" in hint
    forge("rename", saved / "wrapped", tmp_path / "out", *options)
    assert_same_bits(load(tmp_path / "out"), torch.load(saved / "wrapped.pt"))


@pytest.mark.parametrize("flattens", [True, False])
def test_every_dtype_and_memory_order_is_what_torch_saved(tmp_path, flattens):
    torch.manual_seed(0)
    tensors = {f"model.{name}": (torch.rand(5, 7) * 100).to(getattr(torch, name)) for name in DTYPES}
    tensors["model.fp4"] = torch.randint(256, (3, 4), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors["model.turned"] = torch.randn(6, 4).T
    tensors["model.channels_last"] = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors["model.slice"] = torch.randn(9, 4)[2:5, 1:]
    dcp.save(tensors, checkpoint_id=tmp_path / "src", planner=dcp.DefaultSavePlanner(flatten_state_dict=flattens))
    assert forge("rename", tmp_path / "src", tmp_path / "out")["warnings"] == []
    assert_same_bits(load(tmp_path / "out"), tensors)


def test_a_dtype_that_safetensors_lacks_can_be_dropped(tmp_path):
    kept = {"kept": torch.randn(3)}
    dcp.save({"model": kept | {"phases": torch.ones(2, dtype=torch.complex128)}}, checkpoint_id=tmp_path / "src")
    assert "`phases` has the type torch.complex128" in refusal(tmp_path / "src")
    forge("rename", tmp_path / "src", tmp_path / "out", "--drop", "phases")
    assert_same_bits(load(tmp_path / "out"), kept)


class Unchanged(StreamTransformExtension):
    """A transform is refused whatever it does, so this one does nothing."""

    @staticmethod
    def registry_name():
        return "stream.unchanged"

    @staticmethod
    def from_descriptor(version):
        return Unchanged()

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    def transform_from(self, input):
        return input


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"_extensions": [Unchanged()]}, "the transform `stream.unchanged/1`"),
        ({"serialization_format": SerializationFormat.SAFETENSORS}, "`SerializationFormat.SAFETENSORS`"),
    ],
    ids=["transform", "safetensors"],
)
def test_other_ways_to_store_shards_are_refused_by_name(tmp_path, options, words, count):
    weights = {str(number): torch.randn(40, 30) for number in range(count)}
    dcp.save({"model": weights}, storage_writer=dcp.FileSystemWriter(tmp_path / "src", **options))
    assert words in refusal(tmp_path / "src")


def test_metadata_for_each_process_is_refused_by_name(tmp_path):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "src", use_collectives=False)
    assert "use_collectives=False" in refusal(tmp_path / "src")


def test_damage_is_named(saved, tmp_path):
    source = Path(shutil.copytree(saved / "fsdp-4", tmp_path / "src"))
    sound = (source / ".metadata").read_bytes()
    key = "app.model.lm_head.weight"
    for change, words in [
        (lambda shards: shards.pop(2), f"`{key}` is missing the shard at [34, 0]"),
        (lambda shards: shards.append(shards[1]), f"`{key}` has overlapping shards"),
    ]:
        metadata = pickle.loads(sound)
        change(metadata.state_dict_metadata[key].chunks)
        (source / ".metadata").write_bytes(pickle.dumps(metadata))
        assert words in refusal(source)
    (source / ".metadata").write_bytes(sound)

    os.truncate(source / "__1_0.distcp", (source / "__1_0.distcp").stat().st_size - 1)
    assert "__1_0.distcp: truncated" in refusal(source)
    (source / "__3_0.distcp").unlink()
    assert "missing: __3_0.distcp" in refusal(source)
