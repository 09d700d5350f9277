"""Loads a pipeline or a model with diffusers' `from_pretrained`."""

import json

import diffusers
import torch

from .calls import call


def outputs(path, _):
    """Returns pairs of a class's name and its output."""
    if not (path / "model_index.json").exists():
        model_class = getattr(diffusers, json.loads((path / "config.json").read_text())["_class_name"])
        return [(model_class.__name__, call(model_class.from_pretrained(path, torch_dtype=torch.bfloat16)))]
    absent = {
        name: None for name, entry in json.loads((path / "model_index.json").read_text()).items() if entry == [None] * 2
    }
    pipeline = diffusers.DiffusionPipeline.from_pretrained(path, torch_dtype=torch.bfloat16, **absent)
    if pipeline.text_encoder:
        pipeline.set_progress_bar_config(disable=True)
        image = pipeline("a cat", height=8, width=8, num_inference_steps=1, max_sequence_length=8, output_type="pt")
        assert image.images.isfinite().all(), "the image is not finite"
    models = [model for name, model in pipeline.components.items() if name.startswith(("transformer", "text_encoder"))]
    return [(type(model).__name__, call(model)) for model in models if model is not None]
