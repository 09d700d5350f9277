import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

from .common import linears, llama, save_expected


def write(folder):
    for scheme in ["fp8", "ptpc_fp8", "mxfp4", "int8", "int4_wo_32", "uint4_wo_64", "int4_wo_per_channel", "nvfp4"]:
        quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme))
        model = quantizer.quantize_model(llama(), torch.utils.data.DataLoader(torch.randint(96, (2, 32))))
        model = quantizer.freeze(model)
        decoded = {
            f"{name}.weight": module.get_quant_weight(module.weight).clone() for name, module in linears(model).items()
        }
        export_safetensors(model, folder / scheme / "model")
        save_expected(folder / scheme, decoded)
