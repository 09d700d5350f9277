"""`calibrate` and `--importance`, against llama.cpp and against sums taken without either."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from ckptforge.calibrate.run import collect, load_model, write
from matrix import tiny as matrix
from support import conda_tool, forge, load

REPOSITORY = Path(__file__).parents[2]
TOKENS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))


def entries(path):
    return {tensor.name: torch.tensor(tensor.data.copy()) for tensor in gguf.GGUFReader(path).tensors}


def calibrated(source, path, device_map="cpu"):
    write(collect(load_model(str(source), device_map, "float32", False), TOKENS), TOKENS, "tokens", path)
    return path


def steered(report):
    """How many weights got which rule."""
    return {tally["what"].split(" by ", 1)[1]: tally["count"] for tally in report["stages"][0]["changed"]}


def mixtral(folder):
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, vocab_size=96)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_key_value_heads=2)).eval()
    model.save_pretrained(folder)
    return model


def test_each_expert_counts_only_its_own_tokens(tmp_path):
    model = mixtral(tmp_path / "source")
    found = entries(calibrated(tmp_path / "source", tmp_path / "i.gguf"))
    experts, calls = model.model.layers[1].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    with torch.no_grad():
        model(TOKENS)
        [(states, chosen, _)] = calls
        for expert in range(8):
            own = states[(chosen == expert).any(-1)]
            gate, up = (own @ experts.gate_up_proj[expert].T).chunk(2, -1)
            for key, inputs in {"gate": own, "up": own, "down": torch.nn.functional.silu(gate) * up}.items():
                name = f"blk.1.ffn_{key}_exps.weight"
                assert found[f"{name}.counts"][expert] == len(own)
                torch.testing.assert_close(found[f"{name}.in_sum2"][expert], inputs.square().sum(0), rtol=1e-3, atol=0)
    assert found["blk.1.ffn_down_exps.weight.counts"].sum() == 2 * TOKENS.numel()


def test_layers_that_are_offloaded_give_the_same_sums(tmp_path):
    mixtral(tmp_path / "source")
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", device_map=places, offload_folder=tmp_path / "offload", experts_implementation="eager"
    )
    write(collect(model, TOKENS), TOKENS, "tokens", tmp_path / "offloaded.gguf")
    assert (tmp_path / "offloaded.gguf").read_bytes() == calibrated(tmp_path / "source", tmp_path / "i").read_bytes()


@pytest.mark.parametrize(
    "name",
    "Phi3 GPTNeoX Falcon Qwen2Moe DeepseekV3 DeepseekV4 GraniteMoe GptOss Llama4 Qwen3Next".split(),
)
def test_every_quantised_weight_finds_what_calibrate_wrote(name, tmp_path):
    import tomllib

    name += "ForCausalLM"
    spec = tomllib.loads((Path(matrix.__file__).parent / "architectures.toml").read_text())[name]
    matrix.build(name, spec, tmp_path / "source")
    imatrix = calibrated(tmp_path / "source", tmp_path / "i.gguf")
    assert max(map(len, entries(imatrix))) < 64
    report = forge("quantize", tmp_path / "source", tmp_path / "out", "--format=mxfp4", "--importance", imatrix)
    rules = steered(report)
    # transformers does not build the MTP layer, which has 20 weights.
    assert rules.pop("the plain rule, since the imatrix lacks them", 0) == 20 * spec.get("mtp", False)
    assert rules.pop("importance") > 0 and set(rules) <= {"the plain rule, since no token reached them"}, report
    forge("verify", tmp_path / "out", "--against", tmp_path / "source", "--importance", imatrix)


def as_gguf(source, path):
    """A Llama for llama.cpp, in F32, which is its fastest type without AVX."""
    config, tokenizer = (json.loads((source / name).read_text()) for name in ["config.json", "tokenizer.json"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load(source).items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_llama_cpp_writes_the_same_statistics_and_accepts_ours(smollm, tmp_path):
    tools = conda_tool("llama.cpp", "llama.cpp=*=cpu*")

    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    (text := tmp_path / "text.txt").write_text(" ".join((REPOSITORY / "LICENSE-APACHE").read_text().split()))
    ours, theirs, older = (tmp_path / name for name in ["ours.gguf", "theirs.gguf", "older.dat"])
    calibrate = [sys.executable, "-m", "ckptforge.calibrate", smollm, text, "--chunk-size=64", "--chunks=2"]
    run(*calibrate, "-o", ours, "--dtype=float32", env=os.environ | {"PYTHONPATH": str(REPOSITORY / "python")})
    model = as_gguf(smollm, tmp_path / "model.gguf")
    imatrix = [tools / "llama-imatrix", "-m", model, "-f", text, "-c", 64, "-b", 64, "--chunks", 2, "--no-ppl"]
    run(*imatrix, "-o", theirs)
    run(*imatrix, "-o", older, "--output-format", "dat")

    found = entries(ours)
    for name, sums in entries(theirs).items():
        assert (found[name].flatten() - sums.flatten()).norm() <= 0.02 * sums.norm(), name
    said = run(tools / "llama-quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "Q4_0")
    assert f"loaded {len(found) // 2} importance matrix entries" in said and "did not find weights for blk" not in said

    errors = []
    for file in (ours, theirs, older):
        report = forge("quantize", smollm, tmp_path / "out", "--format=nvfp4", "--importance", file, "--force")
        assert steered(report) == {"importance": 210}
        errors.append(report["tiers"][0]["weighted_relative_rms"])
    assert max(errors) < 1.01 * min(errors)
