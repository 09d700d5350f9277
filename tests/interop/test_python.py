"""`import ckptforge`."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import ckptforge
import pytest
import torch
from support import load, write_json
from tiny import save

FP8 = {"kind": "quantize", "format": "fp8-channel"}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {f"layers.{at}.up_proj.weight": torch.randn(64, 64).bfloat16() for at in range(3)}
    save(tensors, tmp_path / "-source/model.safetensors")


def test_the_four_commands_give_typed_results():
    write_json(Path("my map.json"), {"layers.0.up_proj.weight": "first.up_proj.weight"})
    rename = {"kind": "rename", "map": Path("my map.json"), "unmapped": "keep", "drop": ["layers.2"]}
    seen = []
    done = ckptforge.convert(
        "-source", Path("out"), [rename, FP8], max_error=0.05, progress=lambda *figures: seen.append(figures)
    )
    assert (done.input, done.output) == (ckptforge.Totals(3, 24576), ckptforge.Totals(4, 2 * (4096 + 128)))
    assert load(Path("out"))["first.up_proj.weight"].dtype == torch.float8_e4m3fn and done.checks
    assert seen[-1][0] == seen[-1][1] > 0

    found = ckptforge.inspect("out")
    assert found.layouts == {"fp8-channel": 2}
    assert ckptforge.Tensor("first.up_proj.weight", "F8_E4M3", (64, 64)) in found.tensors
    assert 0.01 < ckptforge.verify("out", against="-source").lossy[0].relative_rms < 0.05
    assert ckptforge.diff("out", "out").same
    differing = ckptforge.diff("-source", "out")
    assert not differing.same and differing.differences


def test_each_exit_status_has_its_exception():
    with pytest.raises(ckptforge.CheckFailed, match="layers.0.up_proj") as failed:
        ckptforge.convert("-source", "out", FP8, max_error=0.001)
    assert pickle.loads(pickle.dumps(failed.value)).messages == failed.value.messages
    with pytest.raises(ckptforge.InputError, match="no such file"):
        ckptforge.inspect("absent")
    with pytest.raises(ckptforge.InputError, match="--loader"):
        ckptforge.convert("-source", "out", FP8, loader="unheard-of")
    Path("file").touch()
    with pytest.raises(ckptforge.IoError):
        ckptforge.convert("-source", "file/out", FP8)
    assert sorted(os.listdir()) == ["-source", "file"]


def test_the_example_of_the_guide_runs(capsys):
    guide = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    ckptforge.run(["demo", "try"])
    os.chdir("try")
    exec(guide.split("```python\n")[1].split("```")[0])
    assert "fp8-channel" in capsys.readouterr().out


def test_ctrl_c_stops_the_binary_and_the_same_call_goes_on(smollm):
    # Small blocks on one thread make the run last.
    script = f"""
import ckptforge
try:
    ckptforge.convert({str(smollm)!r}, "out", {{"kind": "quantize", "format": "nf3"}}, threads=1, max_shard_size="10MB",
                      progress=lambda done, total: done and print(flush=True))
except KeyboardInterrupt:
    raise SystemExit(7)
"""
    slow = {"CKPTFORGE_SIMD": "baseline", "CKPTFORGE_BLOCK_BYTES": "256"}
    slow["PYTHONPATH"] = str(Path(ckptforge.__file__).parents[1])
    caller = subprocess.Popen([sys.executable, "-c", script], env=os.environ | slow, stdout=subprocess.PIPE)
    caller.stdout.readline()
    caller.send_signal(signal.SIGINT)
    assert caller.wait() == 7 and not Path("out").exists() and Path("out.partial").exists()
    # A binary that was still running would hold the lock.
    ckptforge.convert(smollm, "out", {"kind": "quantize", "format": "nf3"}, max_shard_size="10MB", verify=True)
