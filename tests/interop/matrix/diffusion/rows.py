"""Converts each source for each loader, and has that loader run whatever ckptforge claims for it."""

import re

import torch
from support import in_writers, read_json, write_json

from ..cells import Cell, forge
from . import judge, models, sources
from .sources import FLUX, WAN

LOADERS = ("diffusers", "comfyui", "mmgp")
# The most relative error of an output, by the bits of the codes. BF16 alone gives about 0.01.
BUDGETS = {16: 0.025, 8: 0.1, 4: 0.3}
# A random text encoder's output is not its input plus a little, as a denoiser's is, so it has more error.
TEXT_BUDGETS = {16: 0.025, 8: 0.14, 4: 0.36}
TEXT_ENCODERS = ("T5EncoderModel", "LlamaForCausalLM")

PLAIN = [("rename", 16)]
QUANTO = [("quantize", 8), ("quantize --qtype qint8", 8), ("quantize --qtype qint4", 4)]
COMFY = [
    ("quantize", 8),
    ("quantize --format fp8-comfy --layout legacy", 8),
    ("quantize --format int8-convrot --group-size 64", 8),
    ("quantize --format mxfp8", 8),
    ("quantize --format nvfp4", 4),
]
# The other classes that ComfyUI builds at a tiny size, and their families.
IN_COMFYUI = {
    "Flux2Transformer2DModel": "FLUX.2",
    "SD3Transformer2DModel": "SD3",
    "HunyuanVideoTransformer3DModel": "HunyuanVideo",
}
EVERY_COMPONENT = "--component denoiser --component t5xxl --component clip_l"


def with_options(commands, options):
    return [(f"{command} {options}", bits) for command, bits in commands]


def rows(work):
    """Each row is a loader, a source, the names under which the table has its models, and the commands."""
    flux_config, wan_config = (f"--config {work / name / 'transformer/config.json'}" for name in ("flux", "wan"))
    first = PLAIN + QUANTO[:1]
    yield "diffusers", "flux", [FLUX], [*QUANTO, ("cast --dtype f32", 16)]
    yield "diffusers", "flux", [FLUX], with_options(QUANTO[:1], "--exclude to_q --max-shard-size 2MB")
    yield "diffusers", "flux", [FLUX], with_options(QUANTO[:1], "--component denoiser --component text_encoder_2")
    yield "diffusers", "wan", [WAN], PLAIN + QUANTO
    yield "diffusers", "wan.safetensors", [WAN], first
    yield "diffusers", "all-in-one.safetensors", [FLUX], first

    yield "comfyui", "flux", ["FLUX.1"], PLAIN + COMFY
    yield "comfyui", "wan", ["Wan"], with_options(PLAIN + COMFY, "--component transformer_2")
    yield "comfyui", "flux-table.safetensors", ["FLUX.1"], COMFY[:2]
    yield "comfyui", "wan-animate.safetensors", ["Wan"], COMFY[:1]
    yield "comfyui", "all-in-one.safetensors", ["FLUX.1"], [*COMFY[:2], ("cast --dtype f16", 16)]
    yield "comfyui", "all-in-one.safetensors", ["FLUX.1", "T5"], with_options(COMFY, EVERY_COMPONENT)
    for name, family in IN_COMFYUI.items():
        yield "comfyui", name, [family], PLAIN + COMFY

    yield "mmgp", "flux", [FLUX], PLAIN + QUANTO
    yield "mmgp", "flux", ["T5EncoderModel"], with_options(PLAIN + QUANTO, "--component text_encoder_2")
    yield "mmgp", "LlamaForCausalLM", ["LlamaForCausalLM"], first
    yield "mmgp", "wan.safetensors", [WAN], with_options(PLAIN + QUANTO, wan_config)
    yield "mmgp", "all-in-one.safetensors", [FLUX], with_options(QUANTO[:1], flux_config)

    for name in models.DENOISERS:
        for loader in ("diffusers", "mmgp") if name not in (FLUX, WAN) else ():
            yield loader, name, [name], [*first, QUANTO[2]]


def layout_of(output):
    """The denoiser's, as mappings/loaders names it."""
    is_pipeline = (output / "model_index.json").exists()
    layouts = forge("inspect", output / "transformer" if is_pipeline else output)["layouts"] or ["plain"]
    # By its tensors alone, FP8 that only the header marks is another layout.
    (layout,) = {"fp8-comfy" if layout == "fp8-tensor" else layout for layout in layouts}
    return layout


def fault_of(job, bits):
    if "raised" in job:
        return job["raised"]
    # CLIP is never quantised.
    budgets = dict.fromkeys(TEXT_ENCODERS, TEXT_BUDGETS[bits]) | {"CLIPTextModel": BUDGETS[16]}
    wrong = [
        f"{name} is {error:.3g} off" for name, error in job["errors"] if not error < budgets.get(name, BUDGETS[bits])
    ]
    return ", ".join(wrong) or None


def convert(work, only):
    """Returns the cells, and for each loader the jobs of those that are claimed."""
    cells, jobs = [], {loader: [] for loader in LOADERS}
    for loader, source, names, commands in rows(work):
        for command, bits in commands:
            if not re.search(only, f"{loader} {source} {command}"):
                continue
            output = work / f"output-{len(cells)}{'' if loader == 'diffusers' else '.safetensors'}"
            verb, *options = command.split()
            report = forge(verb, work / source, output, *options, "--loader", loader, "--verify")
            own = [Cell(source, loader, command, name == names[0], model_class=name) for name in names]
            cells += own
            if "refusal" in report:
                own[0].reason = report["refusal"]
                continue
            claim = report["compatibility"][loader]
            assert forge("inspect", output)["compatibility"][loader] == claim, f"inspect disagrees with `{command}`"
            layout = layout_of(output)
            for cell in own:
                cell.status, cell.reason, cell.layout = claim["status"], claim["reason"], layout
            jobs[loader].append((own, bits, {"output": str(output), "class": names[0]}))
    return cells, jobs


def run(work, only=""):
    """`only` is a regex for the loaders, sources and commands to run."""
    with torch.no_grad():
        sources.build(work)
    cells, jobs = convert(work, only)
    for loader in (loader for loader in LOADERS if jobs[loader]):
        file = write_json(work / f"{loader}.json", [job for _, _, job in jobs[loader]])
        if loader == "diffusers":
            with torch.no_grad():
                judge.judge(loader, work)
        else:
            in_writers("-m", "matrix.diffusion.judge", loader, work)
        for (own, bits, _), job in zip(jobs[loader], read_json(file), strict=True):
            for cell in own:
                cell.fault = fault_of(job, bits)
    return cells
