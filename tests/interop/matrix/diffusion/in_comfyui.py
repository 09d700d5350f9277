"""Loads a denoiser or an all-in-one file with ComfyUI's own loaders."""

import logging
import re
from logging.handlers import BufferingHandler

import torch
from safetensors import safe_open
from writers.in_comfyui import sd

from .calls import CLIP_TOKENS, TOKENS, flux_inputs, noise, wan_inputs
from .models import CLIP, T5

WARNINGS = BufferingHandler(capacity=1000)
logging.getLogger().handlers[:] = [WARNINGS]
# ComfyUI takes the sizes of its text encoders from its own configs, unless it is given others.
SIZES = {"clip_l_model_config": CLIP, "t5xxl_model_config": T5}


def call_denoiser(model, family):
    """Returns the name of diffusers' class, and the output for the inputs that it was given."""
    dtype = model.manual_cast_dtype or model.get_dtype()
    denoiser = model.diffusion_model
    time, half, guidance = torch.tensor([500.0]), torch.tensor([0.5]), torch.tensor([2.0])
    latent, text, pooled = flux_inputs(dtype)
    if hasattr(denoiser, "motion_encoder"):
        return "motion_encoder", denoiser.motion_encoder.enc.fc[0](noise(4, 512, dtype=dtype))
    match family:
        case "FLUX.1":
            return "FluxTransformer2DModel", denoiser(latent, half, text, y=pooled, guidance=guidance)
        case "FLUX.2":
            return "Flux2Transformer2DModel", denoiser(noise(1, 128, 4, 4, dtype=dtype), half, text, guidance=guidance)
        case "SD3":
            return "SD3Transformer2DModel", denoiser(latent, time, text, y=pooled)
        case "HunyuanVideo":
            video, long_pooled = wan_inputs(dtype)[0], noise(1, 768, dtype=dtype)
            # ComfyUI multiplies the guidance by 1000, which in diffusers the caller does.
            return "HunyuanVideoTransformer3DModel", denoiser(video, time, text, y=long_pooled, guidance=half)
    video, long_text = wan_inputs(dtype)
    return "WanTransformer3DModel", denoiser(video, time, long_text)


def outputs(path, family):
    WARNINGS.flush()
    with safe_open(path, "pt") as file:
        is_all_in_one = any(name.startswith("text_encoders.") for name in file.keys())
    if is_all_in_one:
        patcher, clip, *_ = sd.load_checkpoint_guess_config(str(path), output_vae=False, te_model_options=dict(SIZES))
        encoders = clip.cond_stage_model
        found = [
            ("T5EncoderModel", encoders.t5xxl.transformer(TOKENS, None, dtype=torch.float32)[0]),
            ("CLIPTextModel", encoders.clip_l.transformer(CLIP_TOKENS, dtype=torch.float32)[0]),
        ]
    else:
        patcher, found = sd.load_diffusion_model(str(path)), []
    unused = [text for record in WARNINGS.buffer if re.search("unexpected.*scale", text := record.getMessage())]
    assert not unused, unused[0]
    return [*found, call_denoiser(patcher.model, family)]
