import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from .common import linears, llama, save_case, under


def quantize(weight, args):
    size = {"tensor": None, "channel": weight.shape[-1]}.get(args.strategy, args.group_size)
    groups = weight.reshape(1, -1) if size is None else weight.unflatten(-1, (-1, size))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    return {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}


def write(folder):
    cases = [("pack-quantized", bits, symmetric, "group") for bits in range(1, 9) for symmetric in (True, False)]
    cases += [("pack-quantized", 4, True, "channel"), ("pack-quantized", 3, False, "channel")]
    cases += [("int-quantized", 8, symmetric, "channel") for symmetric in (True, False)]
    cases += [("int-quantized", 8, True, "tensor"), ("int-quantized", 4, True, "group")]
    for index, (format, bits, symmetric, strategy) in enumerate(cases):
        model = llama([torch.bfloat16, torch.float16, torch.float32][index % 3])
        size = 32 if strategy == "group" else None
        args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=size)
        scheme = QuantizationScheme(targets=["Linear"], weights=args, format=format)
        compressor = BaseCompressor.get_value_from_registry(format)
        stored, decoded = {}, {}
        for name, module in linears(model).items():
            tensors = compressor.compress(quantize(module.weight.data, args), scheme)
            stored |= under(name, tensors)
            decoded[f"{name}.weight"] = compressor.decompress(dict(tensors), scheme)["weight"]
        block = QuantizationConfig(
            config_groups={"group_0": scheme}, format=format, ignore=["lm_head"], quantization_status="compressed"
        )
        case = f"{format}-{bits}-{strategy}" + "-asymmetric" * (not symmetric)
        save_case(folder / case, model, stored, decoded, block.model_dump(mode="json"))
