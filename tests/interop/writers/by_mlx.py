import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model

from .common import llama


def write(folder):
    def mixed(path, _):
        return {"bits": 6, "group_size": 32} if "down_proj" in path else "o_proj" not in path

    cases = {f"affine-{bits}": ("affine", bits, 64, None) for bits in (2, 3, 4, 5, 6, 8)}
    cases |= {"mixed": ("affine", 4, 128, mixed), "mxfp4": ("mxfp4", 4, 32, None)}
    cases |= {"mxfp8": ("mxfp8", 8, 32, None), "nvfp4": ("nvfp4", 4, 16, None)}
    plain = folder / ".plain"
    llama().save_pretrained(plain)
    for case, (mode, bits, size, predicate) in cases.items():
        model, config = quantize_model(*load_model(plain), size, bits, mode=mode, quant_predicate=predicate)
        (folder / case / "model").mkdir(parents=True)
        tensors = dict(tree_flatten(model.parameters()))
        mx.save_safetensors(str(folder / case / "model/model.safetensors"), tensors, {"format": "mlx"})
        (folder / case / "model/config.json").write_text(json.dumps(config))
        decoded = {
            f"{name}.weight": mx.dequantize(m.weight, m.scales, m.get("biases"), m.group_size, m.bits, m.mode)
            for name, m in model.named_modules()
            if "scales" in m
        }
        mx.save_safetensors(str(folder / case / "expected.safetensors"), decoded, {"rounds_otherwise": "false"})
