"""The inputs of each model, the same in every loader, and the calls of diffusers' and transformers' classes."""

import torch

TOKENS = torch.arange(1, 8)[None]
CLIP_TOKENS = torch.arange(1, 78)[None]


def noise(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(dtype)


def flux_inputs(dtype):
    """A latent of 8 by 8, the text, and the pooled text."""
    return noise(1, 16, 8, 8, dtype=dtype), noise(1, 7, 256, dtype=dtype), noise(1, 64, dtype=dtype)


def wan_inputs(dtype):
    return noise(1, 16, 2, 8, 8, dtype=dtype), noise(1, 7, 4096, dtype=dtype)


def call_flux(model, dtype):
    """diffusers takes patches of 2 by 2, which ComfyUI cuts by itself. BF16 holds 1000 times each time exactly."""
    latent, text, pooled = flux_inputs(dtype)
    patches = torch.nn.functional.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    found = model(patches, text, pooled, torch.tensor([0.5]), places, torch.zeros(7, 3), torch.tensor([2.0]))[0]
    return torch.nn.functional.pixel_shuffle(found.transpose(1, 2).unflatten(2, (4, 4)), 2)


def call(model):
    """The output of a class of diffusers or transformers, in F32."""
    name = type(model).__name__
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    dtype = min((parameter.dtype for parameter in matrices), key=lambda dtype: dtype.itemsize)
    time, half = torch.tensor([500.0]), torch.tensor([0.5])
    text, pooled, mask = noise(1, 7, 256, dtype=dtype), noise(1, 64, dtype=dtype), torch.ones(1, 7)

    def latent(*shape):
        return noise(*shape, dtype=dtype)

    def wan():
        video, long_text = wan_inputs(dtype)
        return model(video, time, long_text)[0]

    def flux2():
        zero, side = torch.zeros(1), torch.arange(4.0)
        places = torch.cartesian_prod(zero, side, side, zero), torch.cartesian_prod(zero, zero, zero, torch.arange(7.0))
        found = model(latent(1, 128, 4, 4).flatten(2).transpose(1, 2), text, half, *places, torch.tensor([2.0]))[0]
        return found.transpose(1, 2).unflatten(2, (4, 4))

    calls = {
        "T5EncoderModel": lambda: model(TOKENS)[0],
        "LlamaForCausalLM": lambda: model(TOKENS)[0],
        "CLIPTextModel": lambda: model(CLIP_TOKENS)[0],
        "FluxTransformer2DModel": lambda: call_flux(model, dtype),
        "WanTransformer3DModel": wan,
        "Flux2Transformer2DModel": flux2,
        "QwenImageTransformer2DModel": lambda: model(latent(1, 16, 64), text, mask, half, [(1, 4, 4)])[0],
        "SD3Transformer2DModel": lambda: model(latent(1, 16, 8, 8), text, pooled, time)[0],
        "HunyuanVideoTransformer3DModel": lambda: model(latent(1, 16, 2, 8, 8), time, text, mask, latent(1, 768), time)[
            0
        ],
        "LTXVideoTransformer3DModel": lambda: model(latent(1, 16, 128), text, time, mask, 1, 4, 4)[0],
        "ZImageTransformer2DModel": lambda: model([latent(16, 1, 8, 8)], half, [text[0]])[0][0],
        "UNet2DConditionModel": lambda: model(latent(1, 4, 8, 8), time, text)[0],
    }
    return calls[name]().float()
