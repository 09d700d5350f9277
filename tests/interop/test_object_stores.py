"""`s3://` against SeaweedFS, and `gs://` against the same through a proxy that translates."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from object_store import KEY, SECRET, seaweedfs
from support import GRANITE, download, forge, write_json
from tiny import save

MXFP8 = ["--format=mxfp8", "--max-shard-size=10MB"]
SHARD_BYTES = 10_000_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as store:
        yield store


@pytest.fixture
def store(server, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "scratch").mkdir()
    for name, value in (server.variables() | {"TMPDIR": str(tmp_path / "scratch"), "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    server.requests.clear()
    server.fault = lambda method, path: None
    return server


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Four shards of output, each large enough to be uploaded in parts."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("source")
    tensors = {f"layers.{at}.up_proj.weight": torch.randn(4400, 2048).bfloat16() for at in range(4)}
    save(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", {"model_type": "llama"})
    (folder / "tokenizer.json").write_text("tokens")
    (folder / "empty.txt").touch()
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    forge("quantize", source, out := tmp_path_factory.mktemp("local") / "out", *MXFP8)
    return files(out)


def start(*arguments):
    command = [os.environ["CKPTFORGE"], *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def fails(status, *arguments):
    run = start(*arguments)
    said = "".join(run.communicate())
    assert run.returncode == status and KEY not in said and SECRET not in said, said
    return said


def killed_at(store, is_last, *arguments):
    """Kills a run as it makes the first request that `is_last`."""
    started = threading.Event()

    def fault(method, path):
        if is_last(method, path):
            started.wait()
            run.kill()
            return 500, "Killed"

    store.fault = fault
    run = start(*arguments)
    started.set()
    peak = peak_disk(run)
    store.fault = lambda method, path: None
    assert run.returncode == -signal.SIGKILL, run.communicate()
    return peak


def peak_disk(run):
    """The most bytes that the run's open files in TMPDIR have at one time."""
    peak = 0
    while run.poll() is None:
        with suppress(OSError):
            links = Path(f"/proc/{run.pid}/fd").iterdir()
            own = [link.stat() for link in links if os.readlink(link).startswith(os.environ["TMPDIR"])]
            peak = max(peak, sum({file.st_ino: file.st_size for file in own}.values()))
        time.sleep(0.002)
    return peak


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_store_serves_as_destination_source_and_against(store, source, expected, scheme):
    there = f"{scheme}://models/{scheme}"
    run = start("quantize", source, f"{there}/out/", *MXFP8, "--verify")
    assert SHARD_BYTES / 2 < peak_disk(run) <= 2 * SHARD_BYTES and run.returncode == 0, run.communicate()
    assert store.files(f"{scheme}/out") == expected
    assert store.names(f"{scheme}/out.") == [] == os.listdir("scratch")
    copied = [path.rsplit("/", 1)[1] for method, path in store.requests if method == "COPY"]
    assert copied[-3:] == ["model.safetensors.index.json", "config.json", "ckptforge.json"]

    forge("rename", source, f"{there}/source")
    forge("verify", f"{there}/out", "--against", f"{there}/source")
    forge("quantize", f"{there}/source", "back", *MXFP8)
    assert files("back") == expected
    forge("quantize", f"{there}/source", f"{there}/one.safetensors", "--verify")
    assert store.names(f"{scheme}/one") == [f"{scheme}/one.safetensors", f"{scheme}/one_map.json"]
    assert forge("inspect", f"{there}/one.safetensors")["layouts"] == {"quanto": 4}
    forge("quantize", source, f"{there}/overlay", *MXFP8, "--overlay", "--verify")
    forge("apply", source, f"{there}/overlay", "applied")
    assert files("applied") == expected
    assert "no such file" in fails(2, "inspect", f"{there}/absent")
    assert "whole bucket" in fails(2, "rename", source, f"{scheme}://models")


def test_force_replaces_only_what_ckptforge_wrote(store, source, expected):
    forge("rename", source, "s3://models/forced")
    assert "--force" in fails(2, "quantize", source, "s3://models/forced", *MXFP8)
    assert "input" in fails(2, "rename", "s3://models/forced", "s3://models/forced", "--force")
    store.put("forced/README.md", b"mine")
    forge("quantize", source, "s3://models/forced", *MXFP8, "--force")
    assert store.files("forced") == expected | {"README.md": b"mine"}
    store.put("forced/other.bin", b"mine")
    assert "other.bin" in fails(2, "rename", source, "s3://models/forced", "--force")


def test_a_gate_that_is_missed_leaves_nothing(store, source):
    assert "up_proj" in fails(1, "quantize", source, "s3://models/gated", *MXFP8, "--max-error=0.001")
    assert store.names("gated") == []


def test_an_object_too_large_to_copy_is_uploaded_again(store, source, expected, monkeypatch):
    monkeypatch.setenv("CKPTFORGE_COPY_BYTES", "1000000")
    store.fault = lambda method, path: method == "COPY" and path.endswith("safetensors") and (400, "EntityTooLarge")
    forge("quantize", source, "s3://models/large", *MXFP8)
    assert store.files("large") == expected


@pytest.mark.parametrize(
    ("name", "method", "path", "resumed"),
    [
        ("uploading", "PUT", "00003-of-00004", 2),
        ("concluding", "PUT", "new/ckptforge.json", 4),
        ("copying", "COPY", "00002-of-00004", 4),
        ("publishing", "COPY", "config.json", 4),
        ("tidying", "POST", "?delete", 4),
    ],
)
def test_a_killed_run_goes_on(store, source, expected, name, method, path, resumed):
    command = ["quantize", source, f"s3://models/{name}", *MXFP8]
    killed_at(store, lambda *request: request[0] == method and path in request[1], *command)
    assert (f"{name}/ckptforge.json" in store.names(name)) == (name == "tidying")
    assert os.listdir("scratch") == []
    assert forge(*command)["resumed"] == resumed
    assert store.files(name) == expected and store.names(f"{name}.") == []


def test_a_store_that_fills_fails_or_throttles_gives_exit_3_and_loses_nothing(store, source, expected):
    faults = {"full": (403, "QuotaExceeded"), "failing": (500, "InternalError"), "throttled": (503, "SlowDown")}
    for name in faults:
        forge("rename", source, f"s3://models/{name}")
    before = store.files("full")
    store.fault = lambda method, path: method == "PUT" and "00003-of" in path and faults[re.split(r"[/.]", path)[2]]
    # Side by side, since each retries for a while.
    runs = {name: start("quantize", source, f"s3://models/{name}", *MXFP8, "--force") for name in faults}
    for name, run in runs.items():
        said = "".join(run.communicate())
        assert run.returncode == 3 and faults[name][1] in said and KEY not in said, said
    store.fault = lambda method, path: None
    for name in faults:
        assert store.files(name) == before
        assert forge("quantize", source, f"s3://models/{name}", *MXFP8, "--force")["resumed"] == 2
        assert store.files(name) == expected


def test_a_passing_throttle_is_waited_out(store, source, expected):
    store.fault = lambda method, path: len(store.requests) % 9 == 0 and (503, "SlowDown")
    forge("quantize", source, "s3://models/patient", *MXFP8)
    assert store.files("patient") == expected


def test_parts_need_no_shared_folder(store, source, expected, monkeypatch):
    forge("rename", source, "s3://models/shared-source")
    command = ["quantize", "s3://models/shared-source", "s3://models/parts", *MXFP8]
    runs = []
    for index in range(2):
        os.mkdir(home := os.path.abspath(f"node{index}"))
        with monkeypatch.context() as node:
            node.chdir(home)
            node.setenv("TMPDIR", home)
            runs.append(start(*command, f"--part={index}/3"))
    assert [run.wait() for run in runs] == [0, 0]
    assert "these are missing: 2" in fails(2, "finish", "s3://models/parts")
    forge("finish", forge(*command, "--part=2/3")["part"]["destination"])
    assert store.files("parts") == expected and store.names("parts.") == []


def test_a_source_that_is_replaced_is_noticed(store, source):
    forge("rename", source, "s3://models/moving")
    job = {"src": "s3://models/moving", "dst": "s3://models/batch/{name}", "recipe": {"stage": [{"kind": "quantize"}]}}
    jobs = write_json(Path("jobs.json"), {"job": [job]})
    statuses = [forge("batch", jobs, "--verify")["jobs"][0]["status"] for _ in range(2)]
    data = (source / "model.safetensors").read_bytes()
    store.put("moving/model.safetensors", data[:-2] + b"\0\0")
    store.put("moving/ckptforge.json", json.dumps(json.loads(store.files("moving")["ckptforge.json"]) | {"crc32": {}}))
    assert [*statuses, forge("batch", jobs)["jobs"][0]["status"]] == ["done", "skipped", "done"]

    store.requests.clear()
    reads = lambda: sum(method == "GET" and "model.safetensors" in path for method, path in store.requests)  # noqa: E731
    store.fault = lambda method, path: (
        method == "GET" and reads() == 5 and store.put("moving/model.safetensors", data) < 0
    )
    assert "changed during the conversion" in fails(3, "rename", "s3://models/moving", "out")


def test_a_split_gguf_is_written_replaced_and_read_in_a_store(store):
    forge("demo", "try")
    for size, format in [("300kB", "q4_0"), ("1GB", "q5_k_m"), ("900kB", "q8_0")]:
        options = [f"--format={format}", f"--max-shard-size={size}", "--force", "--verify"]
        forge("quantize", "try/llama", "local/m.gguf", *options)
        forge("quantize", "try/llama", "s3://models/gguf/m.gguf", *options)
        assert set(store.names("gguf")) == {f"gguf/{name}" for name in files("local")}
        assert forge("diff", "s3://models/gguf/m.gguf", "local/m.gguf")["equal"]
    assert len(files("local")) > 1
    assert "--force" in fails(2, "quantize", "try/llama", "s3://models/gguf/m.gguf")


def test_the_commands_of_the_ci_guide_run_on_a_store(store):
    guide = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", guide, re.DOTALL | re.MULTILINE))
    path = f"{Path(os.environ['CKPTFORGE']).parent}:{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "STORE": "s3://models/guide"}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=variables, check=True)
    assert "guide/df11/ckptforge.json" in store.names("guide")


@pytest.mark.slow
def test_granite_goes_from_the_hub_to_a_store_with_1_gb_of_disk(store, tmp_path, monkeypatch):
    options = ["--format=mxfp8", "--max-shard-size=400MB"]
    download(GRANITE)
    forge("quantize", f"hf://{GRANITE}", "local", *options)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-cache"))
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1000000000", "tmpfs", "scratch"]).returncode != 0:
        pytest.skip("a disk of 1 GB needs the right to mount a tmpfs")
    try:
        command = ["quantize", f"hf://{GRANITE}", "s3://models/granite", *options]
        assert killed_at(store, lambda method, path: method == "PUT" and "00003-of" in path, *command) < 800_500_000
        assert forge(*command)["resumed"] == 2
        command[2] = "s3://models/granite-parts"
        for index in range(2):
            forge(*command, f"--part={index}/2")
        forge("finish", command[2])
    finally:
        subprocess.run(["umount", "scratch"], check=True)
    assert store.files("granite") == files("local")
    assert store.files("granite-parts") == files("local")
