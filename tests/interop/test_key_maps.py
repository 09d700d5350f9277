import re

import diffusers
import pytest
import tiny
import torch
import transformers
from diffusers.loaders import single_file_utils
from support import GRANITE, assert_same_bits, download, forge, load, load_strictly, logits, read_json, write_json
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

COMMON = dict(vocab_size=90, hidden_size=48, num_hidden_layers=2, num_attention_heads=6, intermediate_size=56)
MLA = dict(
    q_lora_rank=20, kv_lora_rank=12, qk_rope_head_dim=4, qk_nope_head_dim=6, v_head_dim=14, num_key_value_heads=6
)
ROUTED = dict(n_routed_experts=12, n_group=1, topk_group=1, first_k_dense_replace=1, moe_intermediate_size=10)
MIXTURES = {
    "Qwen3MoeConfig": dict(num_experts=12, moe_intermediate_size=10, num_key_value_heads=2),
    "Qwen2MoeConfig": dict(
        num_experts=12, moe_intermediate_size=10, num_key_value_heads=2, shared_expert_intermediate_size=22
    ),
    "MixtralConfig": dict(num_local_experts=12, num_key_value_heads=2),
    "DeepseekV3Config": MLA | ROUTED,
    "Glm4MoeConfig": ROUTED | dict(num_key_value_heads=2),
    "GraniteMoeConfig": dict(num_local_experts=12, num_key_value_heads=2),
}


@pytest.mark.parametrize("family", MIXTURES)
def test_stacking_equals_transformers(family, tmp_path):
    model = tiny.randomised(getattr(transformers, family)(**COMMON, **MIXTURES[family], num_experts_per_tok=2))
    model.save_pretrained(tmp_path / "released")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    special = {"MixtralConfig": ("mixtral", "stacked"), "GraniteMoeConfig": ("granite", "granite-stacked")}
    released, stacked = special.get(family, ("per-expert", "stacked"))

    forge("rename", tmp_path / "released", tmp_path / "up", "--to", stacked)
    assert_same_bits(load(tmp_path / "up"), load(tmp_path / "stacked"))
    forge("rename", tmp_path / "stacked", tmp_path / "down", "--to", released)
    assert_same_bits(load(tmp_path / "down"), load(tmp_path / "released"))


@pytest.mark.parametrize(("family", "dialect"), [("gpt_oss", "gpt-oss"), ("llama4_text", "llama4")])
def test_an_unstacked_expert_computes_what_transformers_does(family, dialect, tmp_path):
    sizes = dict(num_key_value_heads=2, head_dim=8, num_local_experts=3, num_experts_per_tok=1)
    model = tiny.randomised(transformers.AutoConfig.for_model(family, **COMMON, **sizes, intermediate_size_mlp=20))
    model.save_pretrained(tmp_path / "stacked")
    forge("rename", tmp_path / "stacked", tmp_path / "apart", "--to", "per-expert")
    apart, block = load(tmp_path / "apart"), "mlp" if family == "gpt_oss" else "feed_forward"

    def linear(part, inputs):
        module = f"model.layers.1.{block}.experts.2.{part}_proj"
        return torch.nn.functional.linear(inputs, apart[f"{module}.weight"], apart.get(f"{module}.bias"))

    experts, token = getattr(model.model.layers[1], block).experts, torch.randn(1, 48)
    gate, up = linear("gate", token), linear("up", token)
    if family == "gpt_oss":
        ours = linear("down", (up + 1) * gate * torch.sigmoid(gate * experts.alpha))
        theirs = experts(token, torch.tensor([[2]]), torch.ones(1, 1))
    else:
        ours, theirs = linear("down", up * torch.nn.functional.silu(gate)), experts(token.repeat(3, 1))[2:]
    torch.testing.assert_close(ours, theirs)
    forge("rename", tmp_path / "apart", tmp_path / "again", "--to", dialect)
    assert_same_bits(load(tmp_path / "again"), load(tmp_path / "stacked"))


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_metas_ranks_merge_to_the_model(embedding_axis, tmp_path):
    model = tiny.randomised(transformers.LlamaConfig(**COMMON, num_key_value_heads=2, rms_norm_eps=1e-5))
    model.save_pretrained(tmp_path / "theirs")
    forge("rename", tmp_path / "theirs", tmp_path / "native", "--to", "native")
    axes = dict(wq=0, wk=0, wv=0, w1=0, w3=0, output=0, wo=1, w2=1, tok_embeddings=embedding_axis)
    (tmp_path / "meta").mkdir()
    for rank in range(2):
        tensors = load(tmp_path / "native")
        for name, tensor in tensors.items():
            if (axis := axes.get(name.split(".")[-2])) is not None:
                tensors[name] = tensor.chunk(2, axis)[rank].clone()
        torch.save(tensors, tmp_path / f"meta/consolidated.0{rank}.pth")
    params = dict(dim=48, n_layers=2, n_heads=6, n_kv_heads=2, norm_eps=1e-5, multiple_of=8)
    write_json(tmp_path / "meta/params.json", params)
    forge("rename", tmp_path / "meta", tmp_path / "hf", "--to", "hf", "--verify")
    loaded = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "hf", dtype=torch.float32)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.slow
def test_granite_unstacks_and_restacks_to_the_same_bits(tmp_path):
    granite = download(GRANITE)
    forge("rename", granite, tmp_path / "apart", "--to", "per-expert")
    forge("rename", tmp_path / "apart", tmp_path / "again", "--to", "granite")
    source = load(granite)
    assert_same_bits(load(tmp_path / "again"), source)
    up = source["model.layers.5.block_sparse_moe.input_linear.weight"][17].chunk(2)[1]
    assert torch.equal(load(tmp_path / "apart")["model.layers.5.mlp.experts.17.up_proj.weight"], up)


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
def test_native_files_load_with_transformers_permute_and_a_made_config(family, tmp_path):
    params = dict(dim=48, n_layers=2, n_heads=6, n_kv_heads=2, head_dim=16, norm_eps=1e-4, rope_theta=5e4)
    params |= dict(multiple_of=8) if family == "llama" else dict(hidden_dim=56)
    sizes = dict(num_key_value_heads=2, head_dim=16, rms_norm_eps=1e-4, rope_theta=5e4)
    if family == "mixtral":
        params["moe"], sizes["num_local_experts"] = dict(num_experts=3, num_experts_per_tok=2), 3
    model = tiny.randomised(transformers.AutoConfig.for_model(family, **COMMON, **sizes))
    model.save_pretrained(tmp_path / "theirs")
    theirs = load(tmp_path / "theirs")

    (tmp_path / "native").mkdir()
    forge("rename", tmp_path / "theirs", tmp_path / "native/consolidated.safetensors", "--to", "native")
    native = load(tmp_path / "native")
    for ours, name, heads in [("wq", "q_proj", 6), ("wk", "k_proj", 2)]:
        weight = native[f"layers.1.attention.{ours}.weight"].numpy()
        permuted = LlamaTensorProcessor()._reverse_permute_weights(weight, 6, heads)
        assert torch.equal(torch.from_numpy(permuted), theirs[f"model.layers.1.self_attn.{name}.weight"])
    if family != "mixtral":
        for ours, name in [("w1", "gate"), ("w2", "down"), ("w3", "up")]:
            assert torch.equal(
                native[f"layers.0.feed_forward.{ours}.weight"], theirs[f"model.layers.0.mlp.{name}_proj.weight"]
            )

    write_json(tmp_path / "native/params.json", params)
    assert forge("rename", tmp_path / "native", tmp_path / "hf", "--to", "hf")["warnings"] == []
    assert read_json(tmp_path / "hf/config.json")["model_type"] == family
    loaded = load_strictly(transformers.AutoModelForCausalLM, tmp_path / "hf", dtype=torch.float32)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_deepseek_v3_has_a_rule_for_every_tensor_that_transformers_saves(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **COMMON, **MLA, **ROUTED, num_experts_per_tok=2)
    tiny.randomised(config).save_pretrained(tmp_path / "hf")
    forge("rename", tmp_path / "hf", tmp_path / "native", "--to", "native")
    words = dict(
        embed_tokens="embed", lm_head="head", input_layernorm="attn_norm", post_attention_layernorm="ffn_norm",
        self_attn="attn", mlp="ffn", q_a_proj="wq_a", q_a_layernorm="q_norm", q_b_proj="wq_b", o_proj="wo",
        kv_a_proj_with_mqa="wkv_a", kv_a_layernorm="kv_norm", kv_b_proj="wkv_b", gate_proj="w1", down_proj="w2",
        up_proj="w3", e_score_correction_bias="bias",
    )  # fmt: skip
    expected = {
        re.sub(r"\w+", lambda word: words.get(word[0], word[0]), name.removeprefix("model.")): tensor
        for name, tensor in load(tmp_path / "hf").items()
    }
    assert_same_bits(load(tmp_path / "native"), expected)


def assert_equals_diffusers_converter(tensors, convert, tmp_path):
    """Our native names are right if diffusers' own converter takes them back to where we began."""
    source = tiny.save({name: torch.randn(shape) for name, shape in tensors.items()}, tmp_path / "source.safetensors")
    forge("rename", source, tmp_path / "native.safetensors", "--to", "native", "--add-prefix", "model.diffusion_model")
    theirs = convert(load(tmp_path / "native.safetensors"))
    assert_same_bits(theirs, load(source))
    forge("rename", tmp_path / "native.safetensors", tmp_path / "ours", "--to", "diffusers")
    assert_same_bits(load(tmp_path / "ours/diffusion_pytorch_model.safetensors"), theirs)


def test_flux_equals_diffusers_converter(tmp_path):
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, guidance_embeds=True)
    # The converter fixes the row counts, and never looks at the columns.
    shapes = {name: (len(tensor), 2)[: tensor.ndim] for name, tensor in model.state_dict().items()}
    assert_equals_diffusers_converter(
        shapes, single_file_utils.convert_flux_transformer_checkpoint_to_diffusers, tmp_path
    )


@pytest.mark.parametrize("kind", ["t2v", "i2v", "vace"])
def test_wan_equals_diffusers_converter(kind, tmp_path):
    sizes = dict(num_attention_heads=2, attention_head_dim=12, text_dim=10, freq_dim=8, ffn_dim=30, num_layers=2)
    if kind == "vace":
        model = diffusers.WanVACETransformer3DModel(**sizes, vace_layers=[0, 1])
    else:
        model = diffusers.WanTransformer3DModel(
            **sizes, **(dict(image_dim=14, added_kv_proj_dim=24) if kind == "i2v" else {})
        )
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    assert_equals_diffusers_converter(shapes, single_file_utils.convert_wan_transformer_to_diffusers, tmp_path)
