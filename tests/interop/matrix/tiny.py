"""A tiny random checkpoint of any class in transformers, and inputs for it."""

import inspect
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_model_conversion_mapping

# Each size, and the keys under which configs have it. The sides of matrices are multiples of 128.
SIZES = {
    256: "hidden_size d_model n_embd n_embed dim embed_dim word_embed_proj_dim out_hidden_size pooler_hidden_size "
    "projection_dim embedding_size q_lora_rank max_position_embeddings n_positions num_position_embeddings",
    384: "intermediate_size intermediate_size_mlp ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size dense_intermediate_size",
    512: "vocab_size kv_lora_rank",
    128: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim index_head_dim",
    64: "qk_rope_head_dim max_source_positions max_target_positions max_length",
    32: "image_size",
    8: "patch_size",
    4: "num_experts num_local_experts n_routed_experts linear_num_value_heads num_experts_per_tok moe_topk",
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrunk(default, overrides):
    """The arguments for a small config of the same class. What a config derives is left for it to derive."""
    accepted = inspect.signature(type(default).__init__).parameters
    aliases = {stored: alias for alias, stored in default.attribute_map.items() if stored not in accepted}
    values = {}
    for stored, value in vars(default).items():
        key = aliases.get(stored, stored)
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = {"model_type": value.model_type} | shrunk(value, overrides.get(key, {}))
        elif key in TOKENS and value is not None:
            values[key] = TOKENS[key]
        elif key in accepted and key in SIZE_OF and (type(value) is int or key == "head_dim"):
            values[key] = SIZE_OF[key]
        elif key.endswith(("_token_id", "_token_index")) and type(value) is int:
            values[key] = 490 + len(values) % 20
        elif key.endswith("suppress_tokens"):
            values[key] = None
    if "qk_rope_head_dim" in values:
        values.pop("head_dim", None)
    if default.is_encoder_decoder:
        values["decoder_start_token_id"] = 1
    return values | {key: value for key, value in overrides.items() if not key.endswith("_config")}


def create(name, spec):
    model_class = getattr(transformers, spec.get("class", name))
    config_class = model_class.config_class
    return model_class(config_class(**shrunk(config_class(), spec.get("config", {}))))


def build(name, spec, folder):
    torch.manual_seed(0)
    model = create(name, spec)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            # Each matrix has a size of its own, so that a scale that is given to another shows.
            if weight.ndim == 2 and key.endswith("weight") or weight.ndim == 3 and "experts" in key:
                weight.normal_(0, 0.03 * 2 ** (2 * torch.rand(()).item() - 1))
            elif weight.is_floating_point():
                weight.add_(0.02 * torch.randn_like(weight))
    model.to(getattr(torch, spec.get("dtype", "bfloat16")))
    if spec.get("names") == "released":
        # As if it had been loaded from a release of transformers 4, whose prefixes a save then restores.
        model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    model.save_pretrained(folder, save_original_format=spec.get("names") != "in-memory")
    if spec.get("mtp"):
        add_mtp_layer(folder)
    if spec.get("stores-head"):
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] = model.lm_head.weight.detach().clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_mtp_layer(folder):
    """Releases of DeepSeek-V3's kind have one more layer, which predicts a further token."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    last, extra = (f"model.layers.{config['num_hidden_layers'] + step}." for step in (-1, 0))
    width = config["hidden_size"]
    tensors |= {name.replace(last, extra): tensor.clone() for name, tensor in tensors.items() if last in name}
    tensors |= {
        f"{extra}{norm}.weight": torch.ones(width).bfloat16() for norm in ("enorm", "hnorm", "shared_head.norm")
    }
    tensors[f"{extra}eh_proj.weight"] = (0.03 * torch.randn(width, 2 * width)).bfloat16()
    tensors[f"{extra}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{extra}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def inputs(model):
    """For `forward`. A multimodal generator gets only text; its towers are judged by their weights."""
    generator = torch.Generator().manual_seed(1)
    config = model.config
    accepted = inspect.signature(model.forward).parameters

    def random(*shape):
        return torch.randn(*shape, generator=generator)

    given = {}
    if "input_ids" in accepted:
        given["input_ids"] = torch.randint(3, 250, (1, 16), generator=generator)
    if "pixel_values" in accepted and not (given and model.can_generate()):
        size = getattr(config, "vision_config", config).image_size
        given["pixel_values"] = random(1, 3, size, size)
    if not given and "input_features" in accepted:
        given["input_features"] = random(1, config.num_mel_bins, 2 * config.max_source_positions)
    if not given:
        is_spectrogram = hasattr(config, "num_mel_bins")
        given["input_values"] = random(1, config.max_length, config.num_mel_bins) if is_spectrogram else random(1, 4000)
    if config.is_encoder_decoder:
        given["decoder_input_ids"] = torch.randint(3, 250, (1, 6), generator=generator)
    return given
