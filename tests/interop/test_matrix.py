"""Each claim about a loader against that loader, and the committed table against the run."""

import pytest
import torch
import transformers
from matrix import run, table, tiny, vllm_process
from matrix.compare import check_weights
from matrix.in_transformers import weights
from support import SMOLLM, download, forge

SLICE = [name for name, spec in run.ARCHITECTURES.items() if spec.get("slice")]


@pytest.fixture(scope="module")
def vllm():
    """None where it cannot run. The tests of the other loaders then go on."""
    if vllm_process.obstacle():
        yield None
        return
    with vllm_process.Vllm() as process:
        yield process


def skip_without(vllm):
    if vllm is None:
        pytest.skip(f"vLLM was left out: {vllm_process.obstacle()}")


def assert_claims_are_true(cells):
    assert run.false_claims(cells) == []
    committed = table.committed()
    for cell in cells:
        if cell.status == "tested":
            assert cell.layout in committed[cell.loader][cell.model_class]


@pytest.mark.parametrize("name", SLICE)
def test_a_row_is_right_and_as_the_table_says(name, vllm, tmp_path):
    cells = run.run({name: run.ARCHITECTURES[name]}, tmp_path, vllm)
    assert_claims_are_true(cells)
    committed, found = table.committed(), table.of_run(cells)
    for loader in {cell.loader for cell in cells}:
        assert found[loader][name] == committed[loader].get(name, []), loader
    if run.ARCHITECTURES[name].get("vllm"):
        skip_without(vllm)


def test_the_loaders_page_has_the_tables_summary():
    assert table.page_with(table.committed()) == table.PAGE.read_text()


@pytest.mark.slow
def test_the_whole_matrix(vllm, tmp_path):
    skip_without(vllm)
    cells = run.run(run.ARCHITECTURES, tmp_path, vllm)
    assert_claims_are_true(cells)
    found = table.of_run(cells)
    assert found == {loader: table.committed()[loader] for loader in ("transformers", "vllm", "quanto", "dfloat11")}
    for group, (right, count) in run.shares(cells).items():
        assert 5 * right >= 4 * count > 0, group


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai/whisper-tiny", "google-bert/bert-base-uncased", "google/vit-base-patch16-224", SMOLLM]
)
def test_a_real_model_is_right_wherever_it_is_claimed(name, vllm, tmp_path):
    spec = {"source": download(name), "vllm": True}
    cells = run.run({"real": spec}, tmp_path, vllm, only="^(?!.*--exclude)")
    assert_claims_are_true(cells)
    assert {"transformers", "quanto", "dfloat11"} <= {cell.loader for cell in cells if cell.is_right}
    skip_without(vllm)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ViTForImageClassification"])
def test_the_ignore_list_holds_in_the_base_class_too(name, tmp_path):
    tiny.build(name, {}, tmp_path / "source")
    forge("quantize", tmp_path / "source", tmp_path / "ours", "--format", "fp8-channel", "--exclude", "re:.*\\.0\\..*")
    models = [transformers.AutoModel.from_pretrained(tmp_path / folder) for folder in ("ours", "source")]
    given = {
        key: value.bfloat16() if value.is_floating_point() else value for key, value in tiny.inputs(models[0]).items()
    }
    with torch.no_grad():
        assert all(output.isfinite().all() for output in models[0](**given, use_cache=False).to_tuple())
    # The file has no pooler, so each load makes another.
    found, wanted = ({key: value for key, value in weights(model).items() if "pooler" not in key} for model in models)
    check_weights(found, wanted, 8)


@pytest.mark.parametrize(
    "name", ["Qwen3MoeForCausalLM", "MixtralForCausalLM", "GraniteMoeForCausalLM", "DeepseekV3ForCausalLM"]
)
def test_a_hybrid_has_the_names_that_vllms_class_reads(name, vllm, tmp_path):
    """Stock vLLM reads neither NF3 nor the tier, but a hybrid that has neither has the same names and lists."""
    skip_without(vllm)
    spec = run.ARCHITECTURES[name]
    tiny.build(name, spec, tmp_path / "source")
    forge("hybrid", tmp_path / "source", tmp_path / "hybrid", "--keep-experts", 4, "--dense", "bf16")
    assert vllm.judge(tmp_path / "source", tmp_path / "hybrid", 4, spec.get("mtp", False)).result() is None
