"""The installed Ray driver on a real cluster of two nodes. `run`, beside this file, starts it."""

import contextlib
import filecmp
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BINARY = Path(sys.executable).with_name("ckptforge")


@pytest.fixture
def cluster(monkeypatch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray is started only in a network namespace that has nothing but loopback")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for name in ("head", "worker"):
            monkeypatch.setenv("NODE", name)
            cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
        yield cluster
    finally:
        cluster.shutdown()


def start_driver(cluster, folder, *arguments):
    driver = [sys.executable, "-m", "ckptforge.ray_driver", "--address", cluster.address, "--cpus-per-part=1"]
    return subprocess.Popen([*driver, *map(str, arguments)], cwd=folder, stderr=subprocess.PIPE, text=True)


def pause_a_writer_on_the_worker(log, driver):
    """Returns the process's id and its arguments."""
    while driver.poll() is None:
        for node, pid, arguments in (line.split(" ", 2) for line in log.read_text().splitlines()):
            with contextlib.suppress(OSError):
                files = [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
                if node == "worker" and any("out.partial/new/model-" in file for file in files):
                    os.kill(int(pid), signal.SIGSTOP)
                    return int(pid), arguments
        time.sleep(0.001)
    pytest.fail(f"no part was caught writing on the worker: {driver.stderr.read()}")


def test_a_run_that_loses_a_node_equals_a_single_run(cluster, tmp_path):
    command = ["compress", os.environ["MODEL"], "--max-shard-size=20MB"]
    subprocess.run([BINARY, *command, tmp_path / "single", "--quiet"], check=True)
    log, logged = tmp_path / "log", tmp_path / "logged"
    log.touch()
    # A part takes milliseconds. So the head waits until the worker has one, and the worker's writes are slowed.
    logged.write_text(f"""#!/bin/sh
echo "$NODE $$ $*" >> "{log}"
[ "$NODE" = worker ] && exec strace -D -f -o /dev/null -e inject=pwrite64:delay_enter=50000 "{BINARY}" "$@"
for _ in $(seq 600); do grep -q ^worker "{log}" && break; sleep 0.1; done
exec "{BINARY}" "$@"
""")
    logged.chmod(0o755)

    driver = start_driver(cluster, tmp_path, "--parts=6", "--binary", logged, "--", *command, "out")
    pid, arguments = pause_a_writer_on_the_worker(log, driver)
    [worker] = cluster.worker_nodes
    cluster.remove_node(worker, allow_graceful=False)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    errors = driver.communicate()[1]
    assert driver.returncode == 0, errors

    assert [line.split()[0] for line in log.read_text().splitlines() if line.endswith(arguments)] == ["worker", "head"]
    names = sorted(os.listdir(tmp_path / "single"))
    assert sorted(os.listdir(tmp_path / "out")) == names and not (tmp_path / "out.partial").exists()
    assert filecmp.cmpfiles(tmp_path / "single", tmp_path / "out", names, shallow=False)[0] == names


def test_failures_end_the_driver_with_ckptforges_message_and_status(cluster, tmp_path):
    driver = start_driver(cluster, tmp_path, "--parts=2", "--", "compress", "absent", "out")
    assert "absent: no such file or folder" in driver.communicate()[1] and driver.returncode == 2

    failing = tmp_path / "failing"
    failing.write_text("#!/bin/sh\necho try >> tries\necho the disk is full >&2\nexit 3\n")
    failing.chmod(0o755)
    driver = start_driver(cluster, tmp_path, "--parts=1", "--retries=2", "--binary", failing, "--", "compress")
    assert "part 0 failed at every try: the disk is full" in driver.communicate()[1] and driver.returncode == 3
    assert (tmp_path / "tries").read_text() == "try\n" * 3
