"""A tiny random model of each family that has a GGUF form, with widths that are multiples of 256."""

import functools
import json
import struct
from pathlib import Path

import llama_cpp
import tokenizers
import torch
import transformers
from support import in_writers, read_json, write_json

VOCABULARY = 512
TEXT = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text()

# No value is a default of transformers or of llama.cpp, so that a key that is lost shows.
SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=1024, rms_norm_eps=2e-5, rope_theta=500.0,
    bos_token_id=1, eos_token_id=2, pad_token_id=None,
)  # fmt: skip
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
GRANITE = dict(attention_multiplier=0.1, embedding_multiplier=2.0, residual_multiplier=0.7, logits_scaling=1.5)
GEMMA = dict(head_dim=128, query_pre_attn_scalar=128, sliding_window=8)
DEEPSEEK = dict(
    num_hidden_layers=3, first_k_dense_replace=1, num_key_value_heads=4, q_lora_rank=256, kv_lora_rank=256,
    qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=64, n_routed_experts=8, num_experts_per_tok=2,
    moe_intermediate_size=256, n_shared_experts=2, routed_scaling_factor=1.25,
)  # fmt: skip
FAMILIES: dict[str, dict] = {
    "llama": {},
    "mistral": dict(head_dim=128, sliding_window=None),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen2": {},
    "qwen2_moe": EXPERTS | dict(shared_expert_intermediate_size=768),
    "qwen3": dict(head_dim=128),
    "qwen3_moe": EXPERTS | dict(head_dim=128, norm_topk_prob=True),
    "gemma": dict(head_dim=128, rope_theta=10000.0),
    "gemma2": GEMMA | dict(rope_theta=10000.0, attn_logit_softcapping=4.0, final_logit_softcapping=6.0),
    "gemma3_text": GEMMA | dict(num_hidden_layers=6, rope_local_base_freq=100.0),
    "granite": GRANITE,
    "granitemoe": GRANITE | dict(num_local_experts=4, num_experts_per_tok=2, tie_word_embeddings=True),
    "olmo2": {},
    "olmoe": dict(num_experts=4, num_experts_per_tok=2, num_key_value_heads=4, rms_norm_eps=1e-5),
    "smollm3": dict(num_hidden_layers=4),
    "phi3": dict(original_max_position_embeddings=1024),
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK | dict(n_group=2, topk_group=1),
    "deepseek_v4": dict(
        num_hidden_layers=3, num_key_value_heads=1, head_dim=128, qk_rope_head_dim=16, q_lora_rank=256, o_groups=2,
        o_lora_rank=128, intermediate_size=None, moe_intermediate_size=256, n_routed_experts=4, num_experts_per_tok=2,
        index_n_heads=2, index_head_dim=128, index_topk=4, sliding_window=16, compress_ratios=[128, 4, 0],
        num_hash_layers=1, routed_scaling_factor=1.25, swiglu_limit=2.0, compress_rope_theta=2e4, hc_sinkhorn_iters=3,
    ),
}  # fmt: skip


def config_of(family, **changes):
    sizes = SIZES | FAMILIES[family] | changes
    if sizes["intermediate_size"] is None:
        del sizes["intermediate_size"]
    # transformers changes the dictionaries that it is given.
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(sizes)))


def randomise(model):
    """Gives each layer outputs about as large as its inputs, so that every tensor and the rope affect the logits."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif tensor.dim() > 1:
            tensor.normal_(0.0, tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(1.0 if "norm" in name and "gemma" not in model.config.model_type else 0.0, 0.2)
    return model


def save(family, folder, dtype=torch.bfloat16, **changes):
    """Saves a model with its tokenizer in `folder`, and returns that. `changes` are to its config."""
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes), dtype=dtype)
    randomise(model).save_pretrained(folder)
    (save_sentencepiece if "gemma" in family else save_byte_level)(folder)
    if family == "phi3":
        # The converter tells Phi-4's kind of tokenizer from Phi-3's by this class.
        settings = folder / "tokenizer_config.json"
        write_json(settings, read_json(settings) | dict(tokenizer_class="GPT2Tokenizer"))
    return folder


@functools.cache
def byte_level():
    """A vocabulary that is trained here, with SmolLM2's pre-tokenizer."""
    split = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = split.Sequence([split.Digits(True), split.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=split.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def save_byte_level(folder):
    byte_level().save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<|im_start|>", eos_token="<|im_end|>")
    write_json(folder / "tokenizer_config.json", settings)


def save_sentencepiece(folder):
    """A tokenizer.model with a piece for each byte and for some runs of letters. Its protobuf is written by hand."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    words = sorted({"▁" + word[:length] for word in TEXT.lower().split() if word.isalpha() for length in range(4)})
    normal = [*"abcdefghijklmnopqrstuvwxyz", *words]
    pieces = [("<unk>", 2), ("<bos>", 3), ("<eos>", 3), *((f"<0x{byte:02X}>", 6) for byte in range(256))]
    pieces += [(text, 1) for text in normal[: VOCABULARY - len(pieces)]]
    model = b"".join(
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -rank) + bytes([0x18, kind]))
        for rank, (text, kind) in enumerate(pieces)
    )
    bpe_with_byte_fallback = field(2, b"\x18\x02\x98\x02\x01")
    without_normalising = field(3, field(1, b"identity") + b"\x18\x00\x20\x00")
    (folder / "tokenizer.model").write_bytes(model + bpe_with_byte_fallback + without_normalising)
    write_json(folder / "tokenizer_config.json", dict(bos_token="<bos>", eos_token="<eos>", unk_token="<unk>"))


CONVERT_ALL = """
import json, runpy, sys
script, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [script.rpartition("/")[0], script.rpartition("/")[0] + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
for folder, output, outtype in jobs:
    sys.argv = [script, folder, "--outfile", output, "--outtype", outtype]
    runpy.run_path(script, run_name="__main__")
"""


def convert_all(jobs):
    """Runs llama.cpp's converter on each (folder, output, outtype), in one process, since its start is slow.

    The converter knows a pre-tokenizer only by the hash of a released vocabulary, so it is told this one's name.
    """
    jobs = json.dumps([[str(part) for part in job] for job in jobs])
    in_writers("-c", CONVERT_ALL, llama_cpp.source() / "convert_hf_to_gguf.py", jobs)
