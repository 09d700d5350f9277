"""Tiny diffusion models of diffusers' real classes, with random values and inputs to run them on."""

from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch


@dataclass
class Tiny:
    """`given` lists the options that shapes do not settle at this size. An input is a value or a shape."""

    map: str
    model_class: str
    options: dict[str, Any]
    inputs: dict[str, Any] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)

    def build(self, **changes: Any) -> Any:
        torch.manual_seed(0)
        model = getattr(diffusers, self.model_class)(**self.options | changes).eval()
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.data.normal_(float(is_gain), spread)
        return model

    def make_inputs(self, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(1)

        def made(value: Any) -> Any:
            if isinstance(value, tuple):
                return torch.randn(value, generator=generator).to(dtype)
            if isinstance(value, list):
                return [made(each) for each in value]
            if isinstance(value, dict):
                return {key: made(each) for key, each in value.items()}
            return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

        return dict(made(self.inputs))

    def run(self, model: Any) -> torch.Tensor:
        with torch.no_grad():
            sample = model(**self.make_inputs(model.dtype)).sample
        result: torch.Tensor = sample[0] if isinstance(sample, list) else sample
        assert result.isfinite().all()
        return result


def grid(*sides: int) -> torch.Tensor:
    return torch.cartesian_prod(*(torch.arange(float(side)) for side in sides))


HALFWAY = torch.tensor([0.5])
STEP = torch.tensor([500.0])
HEADS = dict(num_attention_heads=2, attention_head_dim=128)
STREAMS = HEADS | dict(num_layers=2, num_single_layers=3, joint_attention_dim=24)

WAN = HEADS | dict(text_dim=24, freq_dim=32, ffn_dim=40, num_layers=2)
WAN_IMAGE = dict(in_channels=36, image_dim=1280, added_kv_proj_dim=256)

SD3 = dict(num_layers=3, joint_attention_dim=24, pooled_projection_dim=20, pos_embed_max_size=6)
SD3_INPUTS = dict(
    hidden_states=(1, 16, 4, 8), encoder_hidden_states=(1, 5, 24), pooled_projections=(1, 20), timestep=STEP
)

SDXL = dict(
    block_out_channels=[32, 64, 96],
    down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    transformer_layers_per_block=[1, 2, 3],
    attention_head_dim=[1, 2, 3],
    cross_attention_dim=24,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=6 * 256 + 20,
    sample_size=128,
)
SD1 = dict(
    block_out_channels=[32, 32, 64, 64],
    down_block_types=["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
    mid_block_type="UNetMidBlock2DCrossAttn",
    up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
    transformer_layers_per_block=1,
    attention_head_dim=8,
    cross_attention_dim=24,
    use_linear_projection=False,
    sample_size=64,
)
VAE = dict(
    block_out_channels=[32, 64, 96, 96],
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    layers_per_block=2,
    sample_size=1024,
)
NO_QUANT = dict(use_quant_conv=False, use_post_quant_conv=False)

MODELS = {
    "flux": Tiny(
        "flux",
        "FluxTransformer2DModel",
        STREAMS | dict(in_channels=96, out_channels=64, pooled_projection_dim=20, guidance_embeds=True),
    ),
    "flux2": Tiny(
        "flux2",
        "Flux2Transformer2DModel",
        STREAMS | dict(out_channels=128),
        dict(
            hidden_states=(1, 6, 128),
            encoder_hidden_states=(1, 5, 24),
            timestep=HALFWAY,
            guidance=torch.tensor([3.5]),
            img_ids=grid(1, 2, 3, 1),
            txt_ids=grid(1, 1, 1, 5),
        ),
    ),
    "wan-ti2v": Tiny("wan", "WanTransformer3DModel", WAN | dict(in_channels=48, out_channels=48)),
    "wan-flf2v": Tiny("wan", "WanTransformer3DModel", WAN | WAN_IMAGE | dict(pos_embed_seq_len=6)),
    "wan-vace": Tiny(
        "wan",
        "WanVACETransformer3DModel",
        WAN | dict(num_layers=3, vace_layers=[0, 2], vace_in_channels=12),
        given=["vace_layers"],
    ),
    "wan-animate": Tiny(
        "wan",
        "WanAnimateTransformer3DModel",
        WAN | WAN_IMAGE | dict(num_layers=5),
        dict(
            hidden_states=(1, 36, 2, 4, 6),
            timestep=STEP,
            encoder_hidden_states=(1, 512, 24),
            encoder_hidden_states_image=(1, 257, 1280),
            pose_hidden_states=(1, 16, 1, 4, 6),
            face_pixel_values=(1, 3, 1, 512, 512),
        ),
    ),
    "zimage": Tiny(
        "zimage",
        "ZImageTransformer2DModel",
        dict(
            dim=384,
            n_heads=3,
            n_kv_heads=3,
            n_layers=2,
            n_refiner_layers=1,
            cap_feat_dim=24,
            axes_lens=[1536, 512, 512],
        ),
        dict(x=[(16, 1, 4, 6)], t=HALFWAY, cap_feats=[(5, 24)]),
    ),
    "sd3": Tiny(
        "sd3", "SD3Transformer2DModel", SD3 | dict(num_attention_heads=3, caption_projection_dim=192), SD3_INPUTS
    ),
    "sd35": Tiny(
        "sd3",
        "SD3Transformer2DModel",
        SD3 | dict(num_attention_heads=3, caption_projection_dim=192, qk_norm="rms_norm", dual_attention_layers=[0, 1]),
        SD3_INPUTS,
    ),
    "hunyuan-video": Tiny(
        "hunyuan-video",
        "HunyuanVideoTransformer3DModel",
        HEADS | dict(num_layers=2, num_single_layers=3, text_embed_dim=24),
        dict(
            hidden_states=(1, 16, 2, 4, 6),
            timestep=STEP,
            encoder_hidden_states=(1, 5, 24),
            encoder_attention_mask=torch.ones(1, 5, dtype=torch.long),
            pooled_projections=(1, 768),
            guidance=torch.tensor([3500.0]),
        ),
    ),
    "ltx": Tiny(
        "ltx",
        "LTXVideoTransformer3DModel",
        dict(num_attention_heads=4, attention_head_dim=12, cross_attention_dim=48, num_layers=2, caption_channels=24),
        dict(
            hidden_states=(1, 12, 128),
            encoder_hidden_states=(1, 5, 24),
            timestep=STEP,
            encoder_attention_mask=torch.ones(1, 5),
            num_frames=2,
            height=2,
            width=3,
            rope_interpolation_scale=[8 / 25, 32, 32],
        ),
        given=["num_attention_heads"],
    ),
    "ltx2": Tiny(
        "ltx2",
        "LTX2VideoTransformer3DModel",
        dict(num_attention_heads=4, attention_head_dim=12, cross_attention_dim=48, num_layers=2, caption_channels=24)
        | dict(
            audio_num_attention_heads=2, audio_attention_head_dim=8, audio_cross_attention_dim=16, rope_type="split"
        ),
        given=["num_attention_heads", "audio_num_attention_heads"],
    ),
    "sdxl": Tiny(
        "sd-unet",
        "UNet2DConditionModel",
        SDXL,
        dict(
            sample=(1, 4, 8, 16),
            timestep=STEP,
            encoder_hidden_states=(1, 5, 24),
            added_cond_kwargs=dict(text_embeds=(1, 20), time_ids=(1, 6)),
        ),
        given=["attention_head_dim"],
    ),
    "sd1": Tiny("sd-unet", "UNet2DConditionModel", SD1, given=list(SD1)),
    "sdxl-vae": Tiny(
        "sd-vae",
        "AutoencoderKL",
        VAE | dict(scaling_factor=0.13025),
        dict(sample=(1, 3, 16, 32)),
        given=["scaling_factor", "sample_size"],
    ),
    "flux-vae": Tiny(
        "sd-vae",
        "AutoencoderKL",
        VAE | NO_QUANT | dict(latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159),
        given=["scaling_factor", "sample_size", "shift_factor"],
    ),
}
