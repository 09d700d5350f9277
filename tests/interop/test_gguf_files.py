"""GGUF as a container, against llama.cpp's programs and its `gguf` package."""

import gguf
import llama_cpp
import numpy as np
import pytest
from support import forge


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    forge("demo", folder := tmp_path_factory.mktemp("demo") / "try")
    return folder / "llama"


def test_llama_cpp_merges_our_splits_to_our_one_file(llama, tmp_path):
    forge("quantize", llama, tmp_path / "whole.gguf", "--format=q4_k_m")
    names = forge("quantize", llama, tmp_path / "m.gguf", "--format=q4_k_m", "--max-shard-size=400kB")["files"]
    assert len(names) > 2
    llama_cpp.run("llama-gguf-split", "--merge", tmp_path / names[0], merged := tmp_path / "merged.gguf")
    assert llama_cpp.tensors(merged) == llama_cpp.tensors(tmp_path / "whole.gguf")
    verified = forge("verify", merged, "--against", llama)
    assert "record in it is ignored" in str(verified["not_checked"])


def test_llama_cpp_loads_our_splits_and_we_load_its_own(llama, tmp_path):
    forge("cast", llama, whole := tmp_path / "whole.gguf", "--dtype=bf16")
    first = forge("cast", llama, tmp_path / "m.gguf", "--dtype=bf16", "--max-shard-size=1MB")["files"][0]
    llama_cpp.run("llama-quantize", tmp_path / first, theirs := tmp_path / "theirs.gguf", "Q5_K_M")
    forge("quantize", llama, ours := tmp_path / "ours.gguf", "--format=Q5_K_M")
    assert llama_cpp.tensors(theirs) == llama_cpp.tensors(ours)

    llama_cpp.run("llama-gguf-split", "--no-tensor-first-split", "--split-max-tensors", 7, whole, tmp_path / "split")
    assert forge("diff", tmp_path / "split.gguf", whole)["same"] == 30


def test_the_record_that_llama_quantize_copies_is_ignored(llama, tmp_path):
    forge("cast", llama, plain := tmp_path / "plain.gguf", "--dtype=f16")
    llama_cpp.run("llama-quantize", plain, theirs := tmp_path / "theirs.gguf", "Q4_K_M")
    assert "ckptforge.manifest" in gguf.GGUFReader(theirs).fields
    assert forge("inspect", theirs)["made_by"] == []
    verified = forge("verify", theirs, "--against", llama)
    assert "record in it is ignored" in str(verified["not_checked"])
    assert len(verified["lossy"]) == 23


@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_L", "Q4_K_M", "Q5_K_S", "Q4_1", "Q5_0", "IQ4_XS", "Q8_0"])
def test_llama_cpp_files_come_back_with_the_values_of_its_package(llama, mix, tmp_path):
    forge("cast", llama, plain := tmp_path / "plain.gguf", "--dtype=bf16")
    llama_cpp.run("llama-quantize", plain, theirs := tmp_path / "theirs.gguf", mix)
    forge("dequantize", theirs, ours := tmp_path / "ours.gguf", "--dtype=f32")
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(ours).tensors}
    for tensor in gguf.GGUFReader(theirs).tensors:
        assert np.array_equal(found[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)), tensor.name


def test_another_alignment_is_read(tmp_path):
    values = np.arange(3 * 32, dtype=np.float32).reshape(3, 32)
    writer = gguf.GGUFWriter(theirs := tmp_path / "theirs.gguf", "made-up")
    writer.add_custom_alignment(256)
    writer.add_tensor("a.weight", values)
    writer.add_tensor("b.weight", -values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    forge("cast", theirs, ours := tmp_path / "ours.gguf", "--dtype=f32")
    assert llama_cpp.tensors(ours) == llama_cpp.tensors(theirs)
