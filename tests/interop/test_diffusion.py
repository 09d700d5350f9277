"""Diffusion models in diffusers, ComfyUI and mmgp: the matrix's rows, and the facts in mappings/diffusion."""

import json
import re

import diffusers
import pytest
import torch
from matrix import run, table
from matrix.cells import forge as forge_or_refusal
from matrix.diffusion import models, rows
from matrix.diffusion.calls import call
from optimum.quanto import QuantizedDiffusersModel
from support import forge

# Each kind of source in each loader, in its usual format and in ComfyUI's legacy layout.
SLICE = r"^\w+ (flux|wan|all-in-one)\S* quantize(?!.* --(qtype|exclude|format (int8|mx|nv)))"
# Classes with facts, where the defaults of their configs do not build.
SIZES = {
    "HiDreamImageTransformer2DModel": dict(patch_size=2, caption_channels=[4096] * 2, llama_layers=[0] * 48),
    "PixArtTransformer2DModel": dict(caption_channels=4096),
}
WITH_FACTS = [
    *models.DENOISERS,
    *SIZES,
    *("ChromaTransformer2DModel", "AuraFlowTransformer2DModel"),
    *("WanAnimateTransformer3DModel", "WanVACETransformer3DModel"),
]


def assert_claims_are_true(cells):
    assert run.false_claims(cells) == []
    assert [run.describe(cell) for cell in cells if cell.status == "no"] == []
    committed = table.committed()
    for cell in cells:
        assert cell.layout in committed[cell.loader][cell.model_class], run.describe(cell)


def test_a_pipeline_an_all_in_one_file_and_wan_run_right_in_each_loader(tmp_path):
    cells = rows.run(tmp_path, SLICE)
    assert_claims_are_true(cells)
    assert {cell.loader for cell in cells} == set(rows.LOADERS)


@pytest.mark.slow
def test_every_row_is_right_and_as_the_table_says(tmp_path):
    cells = rows.run(tmp_path)
    assert_claims_are_true(cells)
    assert table.of_run(cells) == {loader: table.committed()[loader] for loader in rows.LOADERS}


def test_quantos_own_class_opens_a_folder_that_has_diffusers_block(tmp_path):
    class Quantized(QuantizedDiffusersModel):
        base_class = diffusers.FluxTransformer2DModel

    model = models.denoiser("FluxTransformer2DModel")
    model.save_pretrained(tmp_path / "source")
    report = forge("quantize", tmp_path / "source", tmp_path / "ours")
    assert "no" not in (report["compatibility"][loader]["status"] for loader in ("quanto", "diffusers"))
    with torch.no_grad():
        found, wanted = call(Quantized.from_pretrained(tmp_path / "ours")._wrapped), call(model)
    assert 0 < (found - wanted).norm() / wanted.norm() < rows.BUDGETS[8]


def save_without_values(model, folder):
    """A full-size model on the meta device, as a sparse file."""
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    model.save_config(folder)
    text = json.dumps(header).encode()
    with (folder / "diffusion_pytorch_model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def misread(model, report):
    """The modules that diffusers would build otherwise than the planned file has them."""
    quantized = {
        name for tensor in report["tensors"] if (name := tensor["name"].removesuffix(".weight._data")) != tensor["name"]
    }
    last_segments = {name.rpartition(".")[2] for name in quantized}
    in_f32 = set(model._keep_in_fp32_modules or ())
    wrong = []
    for name, module in model.named_modules():
        is_replaced = isinstance(module, torch.nn.Linear) and name.rpartition(".")[2] in last_segments
        if is_replaced != (name in quantized) or (is_replaced and in_f32 & set(name.split("."))):
            wrong.append(name)
    assert quantized
    return wrong


def planned_for_diffusers(name, folder):
    with torch.device("meta"):
        model = getattr(diffusers, name)(**SIZES.get(name, {}))
    save_without_values(model, folder / name)
    return model, forge_or_refusal(
        "quantize", folder / name, folder / "unwritten", "--loader", "diffusers", "--dry-run"
    )


@pytest.mark.parametrize("name", WITH_FACTS)
def test_a_family_is_known_at_full_size_and_only_its_linears_are_taken(name, tmp_path):
    model, report = planned_for_diffusers(name, tmp_path)
    assert report["warnings"] == [] and misread(model, report) == []


@pytest.mark.slow
def test_every_denoiser_of_diffusers_gets_the_layers_that_it_would_build(tmp_path):
    wrong, count = {}, 0
    for name in filter(re.compile(r".*(Transformer|UNet|DiT)\w*Model").fullmatch, dir(diffusers)):
        try:
            model, report = planned_for_diffusers(name, tmp_path)
        except (TypeError, ValueError):
            # The defaults of some configs do not build.
            continue
        count += 1
        wrong[name] = report.get("refusal") or misread(model, report)
    assert count >= 70 and {name: fault for name, fault in wrong.items() if fault} == {}
