"""`python -m adapters.with_peft FOLDER [CASE...]` compares `merge` with PEFT's `merge_and_unload`."""

import copy
from functools import partial

import peft
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from support import forge, load, load_strictly, logits
from tiny import save

from .cases import assert_close, randomise, refusal, run

TEXT = dict(
    vocab_size=96, hidden_size=64, intermediate_size=80, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
EXPERTS = TEXT | dict(num_experts_per_tok=2)
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TEXT, attention_bias=True),
    "tied": lambda: transformers.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=4, n_positions=32),
    # With experts half as wide as the model, the matrices of `gate_up_proj` are square.
    "qwen": lambda: transformers.Qwen3MoeConfig(**EXPERTS, num_experts=5, moe_intermediate_size=32),
    "mixtral": lambda: transformers.MixtralConfig(**EXPERTS, num_local_experts=3),
    "granite": lambda: transformers.GraniteMoeConfig(**EXPERTS, num_local_experts=3),
    "gpt-oss": lambda: transformers.GptOssConfig(**EXPERTS | dict(intermediate_size=64), num_local_experts=3),
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CONV1D = ["c_attn", "c_proj", "c_fc"]


def write_base(family, folder, dtype=torch.float32, **saving):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](), dtype=dtype)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.1)
    model.save_pretrained(folder, **saving)
    return model.eval()


def write_adapter(model, folder, **options):
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**dict(r=4, lora_alpha=6) | options))
    randomise(adapted.named_parameters())
    adapted.save_pretrained(folder)
    return adapted.eval()


def merged_by_peft(model, folder):
    return PeftModel.from_pretrained(copy.deepcopy(model), folder).merge_and_unload()


def assert_loads_as(folder, expected, base):
    """Comparing loaded models also checks the config, and what transformers does with a tied head."""
    ours = load_strictly(type(expected), folder, dtype=expected.dtype)
    assert_close(ours.state_dict(), expected.state_dict(), base.state_dict())
    return ours


def merges(family, work, dtype=torch.float32, saving=None, warning=None, **options):
    base = write_base(family, work / "base", dtype, **saving or {})
    adapted = write_adapter(base, work / "adapter", **options)
    report = forge("merge", work / "base", work / "ours", "--lora", work / "adapter", "--verify")
    assert [warning in text for text in report["warnings"]] == [True] if warning else not report["warnings"], report
    ours = assert_loads_as(work / "ours", merged_by_peft(base, work / "adapter"), base)
    if dtype == torch.float32 and not warning:
        torch.testing.assert_close(logits(ours), logits(adapted), rtol=1e-3, atol=1e-4)


def one_adapter_for_a_tied_pair(work):
    """PEFT's own merge adds this adapter twice, once for each module, so the trained model is the reference."""
    base = write_base("tied", work / "base")
    adapted = write_adapter(base, work / "adapter", target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert not forge("merge", work / "base", work / "ours", "--lora", work / "adapter")["warnings"]
    ours = load_strictly(type(base), work / "ours")
    torch.testing.assert_close(logits(ours), logits(adapted), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(logits(ours), logits(adapted.merge_and_unload()), atol=0.01)


def added_tokens(family, work):
    base = write_base(family, work / "base")
    grown = copy.deepcopy(base)
    grown.resize_token_embeddings(101, mean_resizing=False)
    write_adapter(grown, work / "adapter", target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    report = forge("merge", work / "base", work / "ours", "--lora", work / "adapter", "--verify")
    assert "tokenizer" in report["warnings"][0]
    assert_loads_as(work / "ours", merged_by_peft(grown, work / "adapter"), base)


def two_adapters_with_strengths(work):
    base = write_base("llama", work / "base")
    write_adapter(base, work / "a", target_modules=["embed_tokens", *ATTENTION])
    write_adapter(base, work / "b", target_modules=["embed_tokens", "q_proj", "up_proj"], r=2)
    forge("merge", work / "base", work / "ours", "--lora", f"{work}/a:0.7", "--lora", f"{work}/b:-1.5", "--verify")
    both = PeftModel.from_pretrained(copy.deepcopy(base), work / "a", "a")
    both.load_adapter(work / "b", "b")
    for module in both.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("a", 0.7)
            module.set_scale("b", -1.5)
    assert_loads_as(work / "ours", both.merge_and_unload(adapter_names=["a", "b"]), base)


def quantised_base(work):
    write_base("llama", work / "plain", torch.bfloat16)
    forge("quantize", work / "plain", work / "base", "--format", "fp8-channel")
    decoding = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = transformers.LlamaForCausalLM.from_pretrained(work / "base", quantization_config=decoding)
    base = transformers.LlamaForCausalLM.from_pretrained(work / "plain")
    base.load_state_dict({name: loaded.state_dict()[name] for name in base.state_dict()})
    write_adapter(base, work / "adapter", target_modules=ATTENTION)
    forge("merge", work / "base", work / "ours", "--lora", work / "adapter", "--verify")
    assert load(work / "ours")["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    ours = transformers.LlamaForCausalLM.from_pretrained(work / "ours", quantization_config=decoding).state_dict()
    theirs = merged_by_peft(base, work / "adapter").state_dict()
    assert_close({name: ours[name] for name in theirs}, theirs, base.state_dict())


def qlora(work):
    """The adapter is trained on bitsandbytes' NF4, of which no part can stay quantised."""
    write_base("llama", work / "plain", torch.bfloat16)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load_base = partial(transformers.LlamaForCausalLM.from_pretrained, device_map="cpu")
    load_base(work / "plain", quantization_config=nf4).save_pretrained(work / "base")
    write_adapter(load_base(work / "base"), work / "adapter", target_modules=ATTENTION)
    forge("merge", work / "base", work / "ours", "--lora", work / "adapter", "--verify")
    decoded = load_base(work / "base").dequantize()
    theirs = merged_by_peft(decoded, work / "adapter").state_dict()
    assert_close(load_strictly(type(decoded), work / "ours").state_dict(), theirs, decoded.state_dict())


def native_names(work, is_tied=False):
    """Meta's files have the rows of q and k in another order."""
    config = transformers.LlamaConfig(**TEXT, tie_word_embeddings=is_tied)
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.save_pretrained(work / "base")
    write_adapter(base, work / "adapter", target_modules="all-linear", use_dora=True)
    merged_by_peft(base, work / "adapter").save_pretrained(work / "theirs")
    for name in ("base", "theirs"):
        forge("rename", work / name, work / f"native-{name}", "--map", "llama", "--to", "native")
    forge("merge", work / "native-base", work / "ours", "--lora", work / "adapter", "--verify")
    assert_close(work / "ours", load(work / "native-theirs"), work / "native-base")


def gpt2_as_released(work):
    """The released files lack the prefix `transformer.`."""
    base = write_base("gpt2", work / "base")
    file = work / "base/model.safetensors"
    save({name.removeprefix("transformer."): tensor for name, tensor in load(file).items()}, file)
    write_adapter(base, work / "adapter", target_modules=CONV1D)
    forge("merge", work / "base", work / "ours", "--lora", work / "adapter")
    assert_loads_as(work / "ours", merged_by_peft(base, work / "adapter"), base)


def renamed_at_load(work):
    """transformers gives LLaVA's modules other names than its files have."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TEXT))
    base = transformers.LlavaForConditionalGeneration(config)
    base.save_pretrained(work / "base")
    assert "language_model.model.norm.weight" in load(work / "base")
    write_adapter(base, work / "adapter", target_modules=["q_proj", "linear_1", "patch_embedding"])
    forge("merge", work / "base", work / "ours", "--lora", work / "adapter")
    assert_loads_as(work / "ours", merged_by_peft(base, work / "adapter"), base)


def one_adapter_for_each_expert(work):
    """Before transformers stacked its experts, each was a Linear with an adapter of its own."""
    base = write_base("qwen", work / "base", save_original_format=False)
    base.save_pretrained(work / "apart")
    tensors = {}
    for name, weight in load(work / "apart").items():
        if ".experts." in name:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) * 0.1
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) * 0.1
    save(tensors, work / "adapter/adapter_model.safetensors")
    LoraConfig(r=4, lora_alpha=6, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(
        work / "adapter"
    )
    forge("merge", work / "base", work / "ours", "--lora", work / "adapter", "--verify")
    assert_loads_as(work / "ours", merged_by_peft(base, work / "adapter"), base)


def convolutions(work, **options):
    layers = dict(line=torch.nn.Conv1d(6, 5, 3), plane=torch.nn.Conv2d(6, 5, (3, 2)), point=torch.nn.Conv2d(6, 5, 1))
    base = torch.nn.ModuleDict(layers | dict(cube=torch.nn.Conv3d(6, 5, 2), norm=torch.nn.BatchNorm2d(5)))
    source = save(base.state_dict(), work / "base.safetensors")
    write_adapter(base, work / "adapter", target_modules=[*layers, "cube"], modules_to_save=["norm"], **options)
    forge("merge", source, work / "ours.safetensors", "--lora", work / "adapter", "--verify")
    assert_close(work / "ours.safetensors", merged_by_peft(base, work / "adapter").state_dict(), source)


def peft_merge_verifies(work):
    base = write_base("llama", work / "base", torch.bfloat16)
    write_adapter(base, work / "adapter", target_modules="all-linear", use_dora=True)
    merged_by_peft(base, work / "adapter").save_pretrained(work / "theirs")
    report = forge(
        "verify", work / "theirs", "--against", work / "base", "--lora", work / "adapter", "--max-error", 0.01
    )
    assert all(measured["relative_rms"] < 0.005 for measured in report["lossy"])
    wrong = ["verify", work / "theirs", "--against", work / "base", "--lora", f"{work}/adapter:0.9"]
    assert "beyond the --max-error" in refusal(*wrong, "--max-error", 0.01, status=1)


def refused(work):
    base = write_base("qwen", work / "base")
    attention = dict(target_modules=["q_proj"])
    configs = [
        (peft.LoHaConfig(**attention), "LOHA"),
        (peft.IA3Config(**attention, feedforward_modules=[]), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (LoraConfig(**attention, init_lora_weights="pissa"), "pissa"),
        (LoraConfig(**attention, trainable_token_indices=[3]), "trainable_token_indices"),
        (LoraConfig(**attention, task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (LoraConfig(target_modules=[], target_parameters=STACKS[:1]), "square"),
    ]
    for number, (config, word) in enumerate(configs):
        get_peft_model(copy.deepcopy(base), config).save_pretrained(adapter := work / str(number))
        assert word in refusal("merge", work / "base", work / "ours", "--lora", adapter)
        assert "is an adapter" in refusal("quantize", adapter, work / "ours", "--format", "fp8-channel")


CASES = {
    "dense": partial(merges, "llama", target_modules="all-linear"),
    "bf16": partial(merges, "llama", dtype=torch.bfloat16, target_modules="all-linear"),
    "f16": partial(merges, "llama", dtype=torch.float16, target_modules="all-linear"),
    "biases": partial(merges, "llama", target_modules=ATTENTION, bias="lora_only", lora_bias=True),
    "tied-head-saved": partial(merges, "tied", target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "tied-embedding-saved": partial(merges, "tied", target_modules=["q_proj"], modules_to_save=["embed_tokens"]),
    "tied-both-adapted": partial(merges, "tied", target_modules=["embed_tokens", "lm_head"], warning="is tied"),
    "tied-kept": partial(
        merges, "tied", target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "tied-one-adapter": one_adapter_for_a_tied_pair,
    "added-tokens": partial(added_tokens, "llama"),
    "added-tokens-tied": partial(added_tokens, "tied"),
    "gpt2-head": partial(merges, "gpt2", target_modules=[*CONV1D, "lm_head"], warning="is tied"),
    "gpt2-as-released": gpt2_as_released,
    "experts-stacked": partial(
        merges, "qwen", saving=dict(save_original_format=False), target_parameters=STACKS, target_modules=[]
    ),
    "experts-by-module": partial(merges, "mixtral", target_modules=["q_proj", "w1", "w2", "w3", "gate"]),
    "experts-each": one_adapter_for_each_expert,
    "two-adapters": two_adapters_with_strengths,
    "quantised-base": quantised_base,
    "qlora": qlora,
    "native-names": native_names,
    "native-names-tied": partial(native_names, is_tied=True),
    "renamed-at-load": renamed_at_load,
    "convolutions": convolutions,
    "convolutions-dora": partial(convolutions, use_dora=True),
    "peft-merge-verifies": peft_merge_verifies,
    "refused": refused,
}  # fmt: skip
for family in ("qwen", "mixtral", "granite", "gpt-oss"):
    CASES[f"experts-{family}"] = partial(merges, family, target_modules=["q_proj"], target_parameters=STACKS)

# Each option on a dense model, a mixture of experts and GPT-2.
for family, modules, embedding, norm in [
    ("llama", ATTENTION, "embed_tokens", "input_layernorm"),
    ("qwen", ATTENTION, "embed_tokens", "input_layernorm"),
    ("gpt2", CONV1D, "wte", "ln_1"),
]:
    check = partial(merges, family, target_modules=modules, fan_in_fan_out=family == "gpt2")
    stacks = dict(target_parameters=STACKS) if family == "qwen" else {}
    ranks = {modules[0]: 2, rf"1\..*{modules[1]}": 7, "experts.down_proj": 3}
    alphas = {modules[1]: 11, rf"0\..*{modules[0]}": 1.5, "gate_up_proj": 9}
    tie = dict(warning="is tied") if family == "gpt2" else {}
    CASES |= {
        f"{family}-rslora": partial(check, use_rslora=True, **stacks),
        f"{family}-patterns": partial(check, rank_pattern=ranks, alpha_pattern=alphas, **stacks),
        f"{family}-embedding": partial(check, target_modules=[embedding, *modules], **tie),
        f"{family}-saved": partial(check, modules_to_save=[norm, "lm_head"], **stacks),
        f"{family}-dora": partial(check, use_dora=True),
        f"{family}-embedding-dora": partial(check, target_modules=[embedding], use_dora=True, **tie),
    }

run(CASES)
