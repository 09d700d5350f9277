import json

import torch
import transformers
from safetensors.torch import save_file


def llama(dtype=torch.bfloat16):
    sizes = dict(hidden_size=128, intermediate_size=384, num_attention_heads=4, num_key_value_heads=2, vocab_size=96)
    config = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def linears(model):
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear) and name != "lm_head"}


def under(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def save(tensors, file, metadata=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"} | (metadata or {}))


def save_expected(case, decoded, rounds_otherwise=False):
    """`rounds_otherwise` says that the library's decoder rounds in between, so that its last bits differ."""
    save(decoded, case / "expected.safetensors", {"rounds_otherwise": json.dumps(rounds_otherwise)})


def save_case(case, model, stored, decoded, block, metadata=None, rounds_otherwise=False):
    """Writes `model` with the tensors `stored` in place of the weights that are `decoded`."""
    plain = {name: tensor for name, tensor in model.state_dict().items() if name not in decoded}
    save(plain | stored, case / "model/model.safetensors", metadata)
    config = model.config.to_dict() | {"quantization_config": block}
    (case / "model/config.json").write_text(json.dumps(config))
    save_expected(case, decoded, rounds_otherwise)
