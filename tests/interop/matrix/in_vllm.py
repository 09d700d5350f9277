"""Loads outputs with vLLM's own config, model classes and `load_weights`, and reads the weights back.

Each line of stdin is a JSON request, and each gets one line of JSON on the file descriptor that the argument names.
It runs through tools/vllm/python. No kernel runs, and vLLM does not check a quantised model for parameters that were
never loaded, so these start as NaN.
"""

import functools
import json
import os
import sys
import traceback

import torch
import vllm_on_cpu
from compare import check_weights
from vllm.model_executor.model_loader import get_model_loader

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
STEMS = ("weight", "w13_weight", "w2_weight")


def load(folder, is_mtp):
    speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}} if is_mtp else {}
    config = vllm_on_cpu.engine_config(folder, **speculation)
    with vllm_on_cpu.building(config):
        loader = get_model_loader(config.load_config)
        model_config = config.model_config
        model = loader.create_model(config, model_config)
        if is_mtp:
            # The main model has now told the config, which both share, which modules are fused.
            model_config = config.speculative_config.draft_model_config
            model = loader.create_model(config, model_config)
        for name, parameter in model.named_parameters():
            if "weight" in name.rpartition(".")[2] and parameter.is_contiguous() and parameter.ndim:
                parameter.data.view(torch.uint8).fill_(255)
        loader.load_weights(model, model_config)
    return model


def nibbles(words):
    return ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8


def decode(parameters, stem, layer):
    """The weight's values, by what the parameters that vLLM made imply."""
    codes = parameters.get(f"{stem}_packed", parameters.get(stem))
    scales = parameters.get(f"{stem}_scale_inv", parameters.get(f"{stem}_scale"))
    if scales is None:
        return codes.float()
    if codes.dtype == torch.int32:
        codes = nibbles(codes)
        if (zero_points := parameters.get(f"{stem}_zero_point")) is not None:
            codes -= (
                nibbles(zero_points.mT)
                .mT[..., : codes.shape[-2], :]
                .repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)
            )
    elif codes.dtype == torch.uint8:
        codes = torch.stack([E2M1[(codes & 15).long()], E2M1[(codes >> 4).long()]], -1).flatten(-2)
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    rows, columns = codes.shape[-2:]
    is_by_row = scales.shape[-2] == rows
    block = (1, columns // scales.shape[-1]) if is_by_row else getattr(layer, "weight_block_size", None) or (128, 128)
    values = (
        codes.float() * scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    )

    def single(scale):
        """After loading, a fused Linear takes the largest global scale, and an expert takes its gate's."""
        return scale.max() if values.ndim == 2 else scale.reshape(len(values), -1)[:, 0, None, None]

    if f"{stem}_global_scale" in parameters:
        return values / single(parameters[f"{stem}_global_scale"])
    if f"{stem}_scale_2" in parameters:
        return values * single(parameters[f"{stem}_scale_2"])
    return values


def weights(folder, is_mtp):
    found = {}
    for name, layer in load(folder, is_mtp).named_modules():
        parameters = {key: value.data for key, value in layer.named_parameters(recurse=False)}
        for stem in (stem for stem in STEMS if stem in parameters or f"{stem}_packed" in parameters):
            found[f"{name}.{stem}"] = decode(parameters, stem, layer)
        found |= {f"{name}.{key}": value for key, value in parameters.items() if key.endswith("bias")}
    return found


@functools.lru_cache(maxsize=2)
def weights_of_source(folder, is_mtp):
    """Without what the source does not fill either."""
    found = weights(folder, is_mtp)
    loaded = {name: weight for name, weight in found.items() if not weight.isnan().any()}
    assert 4 * len(loaded) > 3 * len(found), "vLLM does not load the source"
    return {
        name: weight for name, weight in loaded.items() if not name.endswith("bias") or f"{name[:-4]}weight" in loaded
    }


def answer(source, output, bits, has_mtp):
    try:
        for is_mtp in (False, True)[: 1 + has_mtp]:
            check_weights(weights(output, is_mtp), weights_of_source(source, is_mtp), bits)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{os.path.basename(place.filename)}:{place.lineno} {type(error).__name__} {error}"


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)
