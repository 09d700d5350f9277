import pytest
import tiny
import torch
from support import assert_same_bits, forge, load, load_strictly, logits
from transformers import AutoModelForCausalLM


def logits_of(folder):
    return logits(load_strictly(AutoModelForCausalLM, folder, dtype=torch.float32), tiny.LONG_TOKENS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("dsv4"), tiny.deepseek_v4()
    model.save_pretrained(folder / "default")
    model.save_pretrained(folder / "memory", save_original_format=False)
    return folder


@pytest.mark.parametrize("dialect", ["native", "hf", "hf-per-expert"])
def test_transformers_gives_the_same_logits_from_each_dialect(saved, dialect, tmp_path):
    forge("rename", saved / "default", tmp_path / "ours", "--map", "dsv4", "--to", dialect)
    assert torch.equal(logits_of(tmp_path / "ours"), logits_of(saved / "memory"))

    # What a default save writes depends on what was loaded. All of it must be understood.
    AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32).save_pretrained(tmp_path / "again")
    forge("rename", tmp_path / "again", tmp_path / "hf", "--to", "hf")
    assert_same_bits(load(tmp_path / "hf"), load(saved / "memory"))


def test_a_default_save_after_loading_the_samples_native_names(saved, tmp_path):
    scorer = ["--sub", r"indexer\.weights_proj", "indexer.scorer.weights_proj"]
    forge("rename", saved / "memory", tmp_path / "tiny", "--to", "tiny-native", *scorer)
    load_strictly(AutoModelForCausalLM, tmp_path / "tiny", dtype=torch.float32).save_pretrained(tmp_path / "again")
    forge("rename", tmp_path / "again", tmp_path / "hf", "--to", "hf")
    assert_same_bits(load(tmp_path / "hf"), load(saved / "memory"))


def test_exchanged_experts_would_show(saved, tmp_path):
    swap = [
        "--sub",
        r"(experts\.\d+)\.w1",
        r"\1.x",
        "--sub",
        r"(experts\.\d+)\.w3",
        r"\1.w1",
        "--sub",
        r"\.x\.",
        ".w3.",
    ]
    forge("rename", saved / "memory", tmp_path / "swapped", "--to", "native", *swap)
    assert not torch.equal(logits_of(tmp_path / "swapped"), logits_of(saved / "memory"))
