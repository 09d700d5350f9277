import torch
import transformers
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from .common import linears, llama, save_case


def by_config(config):
    def quantize(weight):
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
        linear.weight.data = weight
        ao.quantize_(linear, config)
        return linear.weight

    return quantize


def nvfp4(is_swizzled):
    def quantize(weight):
        scale = per_tensor_amax_to_scale(weight.abs().max())
        return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=is_swizzled)

    return quantize


def write(folder):
    asymmetric = dict(granularity=ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC)
    cases = {
        "float8-row": by_config(ao.Float8WeightOnlyConfig()),
        "float8-tensor": lambda weight: ao.Float8Tensor.from_hp(weight, granularity=ao.PerTensor()),
        "float8-block": lambda weight: ao.Float8Tensor.from_hp(weight, granularity=ao.PerBlock([64, 64])),
        "int8": by_config(ao.Int8WeightOnlyConfig(version=2)),
        "intx-4": by_config(ao.IntxWeightOnlyConfig(torch.int4, **asymmetric)),
        "mxfp8": lambda weight: MXTensor.to_mx(weight, torch.float8_e4m3fn),
        "mxfp4-swizzled": lambda weight: MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, is_swizzled_scales=True),
        "nvfp4": nvfp4(False),
        "nvfp4-swizzled": nvfp4(True),
    }
    block = transformers.TorchAoConfig(ao.Float8WeightOnlyConfig()).to_dict()
    for case, quantize in cases.items():
        model = llama()
        quantized = {f"{name}.weight": quantize(module.weight.data) for name, module in linears(model).items()}
        stored, metadata = flatten_tensor_state_dict(model.state_dict() | quantized)
        decoded = {name: weight.dequantize() for name, weight in quantized.items()}
        save_case(folder / case, model, stored, decoded, block, metadata)
