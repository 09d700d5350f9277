"""Loads an output with transformers, optimum-quanto or dfloat11, as their own docs say, and judges the model."""

import copy
import json
import re
from types import SimpleNamespace
from unittest import mock

import dfloat11_on_cpu
import torch
import transformers
from optimum.quanto import QTensor, QuantizedTransformersModel
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from . import tiny
from .compare import check_weights

# Of logits, against a plain model with the same weights. quanto's kernels round in another order.
LOGITS_BUDGET = 0.1


def from_pretrained(model_class, folder):
    """Keys that are missing or unexpected do not raise, so they are returned."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    return model, {key for kind in ("missing_keys", "unexpected_keys") for key in report[kind]}


def layer_of(key):
    return re.match(r".*?\.\d+\.|.*\.|.*", key)[0]


def in_quanto(model_class, folder):
    class Quantized(QuantizedTransformersModel):
        auto_class = SimpleNamespace(from_config=model_class._from_config)

    return Quantized.from_pretrained(folder)._wrapped


def in_dfloat11(model_class, folder):
    config = model_class.config_class.from_pretrained(folder)
    is_causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is model_class
    empty = None if is_causal else model_class._from_config(config, dtype=torch.bfloat16).eval()
    return dfloat11_on_cpu.install().DFloat11Model.from_pretrained(str(folder), device="cpu", bfloat16_model=empty)


def weights(model):
    found = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        found[name] = weight.dequantize() if isinstance(weight, QTensor) else weight.data
    # Under compressed-tensors, Llama 4 has a list of experts in place of its stacks.
    for name, experts in model.named_modules():
        if type(experts).__name__ == "SequentialLlama4TextExperts":
            gate_up = [torch.cat([expert.gate_proj.weight, expert.up_proj.weight]).T for expert in experts]
            found[f"{name}.gate_up_proj"] = torch.stack(gate_up)
            found[f"{name}.down_proj"] = torch.stack([expert.down_proj.weight.T for expert in experts])
    return found


class Judge:
    """Judges the outputs of one source."""

    def __init__(self, source):
        name = json.loads((source / "config.json").read_text())["architectures"][0]
        self.model_class = getattr(transformers, name)
        self.source = source
        self.original, self.stray_keys = from_pretrained(self.model_class, source)
        self.inputs = tiny.inputs(self.original)
        self.logits(self.original)
        self.twins = {}

    def given(self, model):
        dtype = next(weight.dtype for weight in model.parameters() if weight.dtype.itemsize > 1)
        return {key: value.to(dtype) if value.is_floating_point() else value for key, value in self.inputs.items()}

    @torch.no_grad()
    def logits(self, model):
        output = model(**self.given(model))
        found = next(output[key] for key in ("logits", "last_hidden_state", "image_embeds") if key in output)
        assert found.isfinite().all(), "the logits are not finite"
        return found.float()

    def generate(self, model):
        """It must come first: a loader may put off work until the first `forward`, which `generate` can pass by."""
        if model.can_generate():
            prompt = {key: value for key, value in self.given(model).items() if key != "decoder_input_ids"}
            return model.generate(**prompt, max_new_tokens=2, do_sample=False)

    def twin(self, dtype):
        """A plain model to put weights in, and the source's weights in its dtype."""
        if dtype not in self.twins:
            model = self.model_class.from_pretrained(self.source, dtype=dtype)
            self.twins[dtype] = model, copy.deepcopy(weights(model))
        return self.twins[dtype]

    def judge(self, loader, folder, bits):
        """Raises unless the model is right."""
        if loader == "dfloat11":
            model = in_dfloat11(self.model_class, folder)
            self.generate(model)
            # As the loader builds it: wholly in BF16, though `from_pretrained` would keep some modules in F32.
            twin = self.model_class._from_config(copy.deepcopy(self.original.config), dtype=torch.bfloat16).eval()
            twin.load_state_dict(
                {
                    name: value.bfloat16() if value.is_floating_point() else value
                    for name, value in self.original.state_dict().items()
                }
            )
            assert torch.equal(self.logits(model), self.logits(twin)), "the logits differ"
            return
        model = in_quanto(self.model_class, folder) if loader == "quanto" else self.in_transformers(folder)
        self.generate(model)
        self.logits(model)
        # No checkpoint holds the activations that some schemes quantise, and a random model magnifies their error.
        for module in model.modules():
            module.quantization_enabled = False
        logits = self.logits(model)
        found = weights(model)
        twin, wanted = self.twin(model.config.dtype or torch.float32)
        check_weights(found, wanted, bits)
        self.put(found, twin)
        expected = self.logits(twin)
        error = (logits - expected).norm() / expected.norm()
        assert error < LOGITS_BUDGET, f"the logits are {error:.2g} off"

    @staticmethod
    @torch.no_grad()
    def put(values, model):
        for name, weight in model.named_parameters():
            weight.copy_(values[name])

    def from_pretrained(self, folder):
        """Also returns the stray keys, but for those of layers that are stray in the source too, such as MTP's."""
        model, stray_keys = from_pretrained(self.model_class, folder)
        known = {layer_of(key) for key in self.stray_keys}
        return model, sorted(key for key in stray_keys if layer_of(key) not in known)

    def in_transformers(self, folder):
        model, stray_keys = self.from_pretrained(folder)
        assert not stray_keys, f"stray keys: {stray_keys[:3]}"
        if getattr(model, "quantization_method", None) == "fp8":
            self.check_as_on_a_gpu(folder)
        return model

    def check_as_on_a_gpu(self, folder):
        """A CPU dequantises this method at load and ignores its list. A GPU swaps modules by that list."""
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            _, stray_keys = self.from_pretrained(folder)
        assert not stray_keys, f"on a GPU, stray keys: {stray_keys[:3]}"
