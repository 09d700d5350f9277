"""`merge` against PEFT, ComfyUI and diffusers, and from the Python package."""

from pathlib import Path

import ckptforge
import pytest
from support import in_writers, read_json


@pytest.mark.parametrize(("library", "count"), [("peft", 48), ("comfyui", 15)])
def test_the_weights_are_those_of_the_librarys_own_merge(library, count, tmp_path):
    in_writers("-m", f"adapters.with_{library}", tmp_path)
    results = read_json(tmp_path / "results.json")
    failures = [f"{case}: {failure}" for case, failure in results.items() if failure]
    assert not failures, "\n".join(failures)
    assert len(results) == count


def test_adapters_count_from_the_current_folder_in_python(tmp_path, monkeypatch):
    ckptforge.run(["demo", str(tmp_path / "try")])
    monkeypatch.chdir(tmp_path / "try")
    ckptforge.convert("llama", "merged", {"kind": "merge", "lora": [Path("adapter"), "adapter:-0.5"]})
    assert ckptforge.verify("merged", against="llama", lora=["adapter"]).checks
    with pytest.raises(ckptforge.CheckFailed, match="strength"):
        ckptforge.verify("merged", against="llama", lora="adapter:2")
