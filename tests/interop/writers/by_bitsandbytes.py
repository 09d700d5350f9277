import bitsandbytes.functional as functional
import torch
import transformers

from .common import linears, llama, save_expected


def decode(weight):
    if hasattr(weight, "SCB"):
        return functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return functional.dequantize_4bit(weight.data, weight.quant_state)


def write(folder):
    four = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    cases = {
        "nf4": four,
        "fp4": four | dict(bnb_4bit_quant_type="fp4"),
        "nf4-nested": four | dict(bnb_4bit_use_double_quant=True),
        "nf4-in-bf16": four | dict(bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=torch.bfloat16),
        "fp4-in-f32": four | dict(bnb_4bit_quant_type="fp4", bnb_4bit_quant_storage=torch.float32),
        "int8": dict(load_in_8bit=True),
    }
    plain = folder / ".plain"
    llama().save_pretrained(plain)
    for case, options in cases.items():
        config = transformers.BitsAndBytesConfig(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
        model.save_pretrained(folder / case / "model")
        decoded = {f"{name}.weight": decode(module.weight) for name, module in linears(model).items()}
        save_expected(folder / case, decoded)
