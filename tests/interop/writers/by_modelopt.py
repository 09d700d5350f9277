"""ModelOpt decodes only its INT8. The other expected values are those that it computed with before the export."""

import copy

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from modelopt.torch.quantization.nn import SequentialQuantizer
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

from .common import linears, llama, save_expected

CONFIGS = """FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY INT8_SMOOTHQUANT INT8_WEIGHT_ONLY
    INT4_AWQ W4A8_AWQ_BETA NVFP4_DEFAULT MXFP8_DEFAULT MXFP4_DEFAULT""".split()


def llama4():
    """Its experts are stacks of [expert, in, out]."""
    sizes = dict(hidden_size=128, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
    config = transformers.Llama4TextConfig(num_hidden_layers=1, num_local_experts=3, vocab_size=96, **sizes)
    config.architectures = ["Llama4ForCausalLM"]
    return transformers.Llama4ForCausalLM(config).eval()


def rounded(weight, quantizer):
    """The simulated forms of NVFP4 and MX need CUDA, so the library's real tensors stand in for those."""
    if isinstance(quantizer, SequentialQuantizer):
        return rounded(weight, quantizer[0])
    if (quantizer.block_sizes or {}).get("type") != "dynamic":
        return quantizer(weight)
    size = quantizer.block_sizes[-1]
    if size == 16:
        codes, scale, second = NVFP4QTensor.quantize(weight, size, None, quantizer.amax.float() / (6 * 448))
        return codes.dequantize(weight.dtype, scale=scale, double_scale=second, block_sizes={-1: size})
    is_fp4 = quantizer.num_bits == (2, 1)
    codes, scale = MXFP4QTensor.quantize(weight, size) if is_fp4 else MXFP8QTensor.quantize(weight)
    return codes.dequantize(weight.dtype, scale=scale, block_sizes={-1: size})


def computed_with(model):
    for name, module in model.named_modules():
        if hasattr(module, "weight_quantizer") and module.weight_quantizer.is_enabled:
            factors = getattr(getattr(module, "input_quantizer", None), "pre_quant_scale", None)
            yield (
                f"{name}.weight",
                rounded(module.weight, module.weight_quantizer) * (1 if factors is None else factors),
            )
        for stack in ("gate_up_proj", "down_proj"):
            if quantizer := getattr(module, f"{stack}_weight_quantizer", None):
                yield f"{name}.{stack}", rounded(getattr(module, stack).mT.contiguous(), quantizer).mT


def decoded_int8(exported):
    for name, module in linears(exported).items():
        weight = from_quantized_weight(module.weight, module.weight_scale, "int8_sq", torch.float32)
        factors = getattr(module.input_quantizer, "pre_quant_scale", None)
        yield f"{name}.weight", weight * (1 if factors is None else factors)


def mixed():
    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    fp8 = {"num_bits": (4, 3), "axis": None}
    config["quant_cfg"] += [
        {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": fp8} for kind in ("weight", "input")
    ]
    return config


def write(folder):
    preset = {name: getattr(mtq, f"{name}_CFG") for name in CONFIGS}
    cases = [(name, llama(torch.float32), config) for name, config in (preset | {"mixed": mixed()}).items()]
    cases += [(f"stacks-{name}", llama4(), preset[name]) for name in CONFIGS[:2] + ["NVFP4_DEFAULT"]]
    for name, model, config in cases:
        mtq.quantize(model, copy.deepcopy(config), lambda model: model(torch.randint(96, (2, 32))))
        requantize_resmooth_fused_llm_layers(model)
        expected = dict(computed_with(model))
        export_hf_checkpoint(model, export_dir=folder / name / "model")
        if "INT8" in name:
            expected = dict(decoded_int8(model))
        save_expected(folder / name, expected, rounds_otherwise=True)
