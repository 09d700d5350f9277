"""auto-gptq's packer and decoder, and autoawq's."""

import importlib.util
from pathlib import Path

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm

from .common import linears, llama, save_case, under


def gptq_linear():
    """The package itself imports names that transformers no longer has, so only this file is run."""
    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    spec = importlib.util.spec_from_file_location("qlinear", package / "nn_modules/qlinear/qlinear_cuda.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.QuantLinear


def rounded(module, bits, groups, is_symmetric):
    """Puts the weight on a grid, as the methods do before they pack. Returns the scales and zero points."""
    shape = (module.out_features, int(groups.max()) + 1)
    scales = (torch.rand(shape) * 0.2 + 0.1).div(2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if is_symmetric else torch.randint(1, 2**bits, shape)
    codes = torch.randint(0, 2**bits, module.weight.shape)
    module.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
    return scales, zeros


def write_gptq(folder):
    QuantLinear = gptq_linear()
    cases = [(4, 32, True, False), (4, 32, False, False), (4, 64, False, True), (8, 32, True, False)]
    cases += [(8, 64, False, True), (4, -1, True, False), (2, 32, False, False), (3, 32, False, True)]
    for bits, size, sym, desc_act in cases:
        model = llama(torch.float16)
        stored, decoded = {}, {}
        for name, module in linears(model).items():
            width = module.in_features
            groups = (torch.randperm(width) if desc_act else torch.arange(width)) // (size if size > 0 else width)
            scales, zeros = rounded(module, bits, groups, sym)
            packed = QuantLinear(bits, size, width, module.out_features, False)
            packed.pack(module, scales, zeros.half(), groups.int())
            stored |= under(name, packed.state_dict())
            decoded[f"{name}.weight"] = packed(torch.eye(width, dtype=torch.float16)).T
        block = dict(quant_method="gptq", bits=bits, group_size=size, sym=sym, desc_act=desc_act, damp_percent=0.01)
        case = f"gptq-{bits}-{size}" + "-asymmetric" * (not sym) + "-desc_act" * desc_act
        save_case(folder / case, model, stored, decoded, block)
        if (bits, size, sym) == (4, 32, False):
            # GPTQModel does not run here. Its second format has these words with one added to each zero point.
            second = {name: zeros + 0x11111111 for name, zeros in stored.items() if name.endswith("qzeros")}
            save_case(folder / "gptq_v2", model, stored | second, decoded, block | {"checkpoint_format": "gptq_v2"})


def write_awq(folder):
    model = llama(torch.float16)
    stored, decoded = {}, {}
    for name, module in linears(model).items():
        scales, zeros = rounded(module, 4, torch.arange(module.in_features) // 64, False)
        packed = WQLinear_GEMM.from_linear(module, 4, 64, False, scales.T.contiguous(), zeros.T.contiguous())
        stored |= under(name, packed.state_dict())
        decoded[f"{name}.weight"] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    block = dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="gemm")
    save_case(folder / "awq", model, stored, decoded, block)


def write(folder):
    write_gptq(folder)
    write_awq(folder)
