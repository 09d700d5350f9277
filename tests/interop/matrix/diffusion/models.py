"""Tiny random denoisers and text encoders, and how each is called."""

import diffusers
import torch
import transformers

# ComfyUI fixes the size of a head at 128, Wan's text at 4096, and CLIP's vocabulary.
HEADS = dict(num_attention_heads=2, attention_head_dim=128)
SMALL_HEADS = dict(num_attention_heads=4, attention_head_dim=32)
DENOISERS = {
    "FluxTransformer2DModel": dict(
        **HEADS,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=256,
        pooled_projection_dim=64,
        guidance_embeds=True,
    ),
    "WanTransformer3DModel": dict(**HEADS, ffn_dim=512, num_layers=2),
    "Flux2Transformer2DModel": dict(**HEADS, num_layers=1, num_single_layers=1, joint_attention_dim=256),
    "QwenImageTransformer2DModel": dict(**HEADS, num_layers=1, joint_attention_dim=256),
    "SD3Transformer2DModel": dict(
        num_attention_heads=2,
        attention_head_dim=64,
        sample_size=8,
        num_layers=2,
        joint_attention_dim=256,
        caption_projection_dim=128,
        pooled_projection_dim=64,
        pos_embed_max_size=8,
    ),
    "HunyuanVideoTransformer3DModel": dict(
        **HEADS,
        num_layers=1,
        num_single_layers=1,
        text_embed_dim=256,
    ),
    "LTXVideoTransformer3DModel": dict(**SMALL_HEADS, num_layers=1, cross_attention_dim=128, caption_channels=256),
    "ZImageTransformer2DModel": dict(
        dim=256, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=256
    ),
    "UNet2DConditionModel": dict(
        block_out_channels=(32, 128),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=256,
        use_linear_projection=True,
    ),
}
T5 = dict(d_model=256, d_kv=64, num_heads=4, d_ff=512, num_layers=2, vocab_size=64, feed_forward_proj="gated-gelu")
CLIP = dict(hidden_size=64, intermediate_size=256, num_attention_heads=2, num_hidden_layers=2, eos_token_id=7)


def randomised(model):
    """Every layer keeps the size of its input, so that each shows in the output. All values fit BF16."""
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape)
        if parameter.dim() > 1:
            # T5 does not scale its attention, so its queries must be small.
            values *= (0.1 if name.endswith("SelfAttention.q.weight") else 1) / parameter[0].numel() ** 0.5
        else:
            values = 1 + 0.1 * values if "norm" in name and "bias" not in name else 0.02 * values
        parameter.data = values.bfloat16().float()
    return model.eval()


def denoiser(name):
    return randomised(getattr(diffusers, name)(**DENOISERS[name]))


def t5():
    return randomised(transformers.T5EncoderModel(transformers.T5Config(**T5, dropout_rate=0.0)))


def clip():
    return randomised(transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP)))


def tied_llama():
    """Recent text encoders are language models, whose head a file may not hold."""
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2, vocab_size=64)
    return randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)))
