import dfloat11_on_cpu
import pytest
import torch
from support import LLAMA_MEMBERS, assert_same_bits, forge, load, logits, read_json, write_json
from transformers import AutoModelForCausalLM

dfloat11 = dfloat11_on_cpu.install()

LAYERS = {r"model\.layers\.\d+": LLAMA_MEMBERS}


@pytest.mark.parametrize(
    "patterns",
    [
        # The reference encodes 4 MB a second, so the whole model is a slow check.
        {r"model\.layers\.(0|7|29)": LLAMA_MEMBERS, r"model\.layers\.3\.mlp\.up_proj": []},
        pytest.param(LAYERS, marks=pytest.mark.slow),
    ],
)
def test_smollm_equals_the_reference_and_both_come_back(smollm, patterns, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    theirs = tmp_path / "theirs"
    dfloat11.compress_model(model, patterns, str(theirs), save_single_file=False, check_correctness=False)

    forge("compress", smollm, tmp_path / "ours", "--patterns", theirs / "config.json")
    assert_same_bits(load(tmp_path / "ours"), load(theirs))
    assert (
        read_json(tmp_path / "ours/config.json")["dfloat11_config"]
        == read_json(theirs / "config.json")["dfloat11_config"]
    )

    forge("decompress", tmp_path / "ours", tmp_path / "back")
    assert_same_bits(load(tmp_path / "back"), load(smollm))
    forge("decompress", theirs, tmp_path / "their_back", "--shapes", smollm)
    assert_same_bits(load(tmp_path / "their_back"), load(smollm))


@pytest.mark.parametrize("extra", [{}, {r"model\.embed_tokens": []}])
def test_the_official_loader_gives_the_sources_logits(smollm, extra, tmp_path):
    patterns = write_json(tmp_path / "patterns.json", LAYERS | extra)
    forge("compress", smollm, tmp_path / "ours", "--patterns", patterns, "--max-shard-size", "100MB")
    found = logits(dfloat11.DFloat11Model.from_pretrained(str(tmp_path / "ours"), device="cpu"))
    assert torch.equal(found, logits(AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)))
