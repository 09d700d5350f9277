"""Loads a denoiser or an all-in-one file with ComfyUI's own loaders."""

import logging
import re
from logging.handlers import BufferingHandler

import torch
from safetensors import safe_open
from writers.in_comfyui import sd

from .calls import TOKENS, flux_inputs, noise, wan_inputs
from .models import CLIP, T5

WARNINGS = BufferingHandler(capacity=1000)
logging.getLogger().handlers[:] = [WARNINGS]
# ComfyUI takes the sizes of its text encoders from its own configs, unless it is given others.
SIZES = {"clip_l_model_config": CLIP, "t5xxl_model_config": T5}


def call_denoiser(model):
    dtype = model.manual_cast_dtype or model.get_dtype()
    denoiser = model.diffusion_model
    if hasattr(denoiser, "motion_encoder"):
        return "motion_encoder", denoiser.motion_encoder.enc.fc[0](noise(4, 512, dtype=dtype))
    if hasattr(denoiser, "double_blocks"):
        latent, text, pooled = flux_inputs(dtype)
        found = denoiser(latent, torch.tensor([0.5]), text, y=pooled, guidance=torch.tensor([2.0]))
        return "FluxTransformer2DModel", found
    latent, text = wan_inputs(dtype)
    return "WanTransformer3DModel", denoiser(latent, torch.tensor([500.0]), text)


def outputs(path, _):
    WARNINGS.flush()
    with safe_open(path, "pt") as file:
        is_all_in_one = any(name.startswith("text_encoders.") for name in file.keys())
    if is_all_in_one:
        patcher, clip, *_ = sd.load_checkpoint_guess_config(str(path), output_vae=False, te_model_options=dict(SIZES))
        encoders = clip.cond_stage_model
        found = [
            ("T5EncoderModel", encoders.t5xxl.transformer(TOKENS, None, dtype=torch.float32)[0]),
            ("CLIPTextModel", encoders.clip_l.transformer(TOKENS, dtype=torch.float32)[0]),
        ]
    else:
        patcher, found = sd.load_diffusion_model(str(path)), []
    unused = [text for record in WARNINGS.buffer if re.search("unexpected.*scale", text := record.getMessage())]
    assert not unused, unused[0]
    return [*found, call_denoiser(patcher.model)]
