"""The process that judges outputs in vLLM. It starts once, since importing vLLM takes half a minute."""

import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTHON = Path(__file__).parents[3] / "tools/vllm/python"


def obstacle():
    """Why vLLM cannot run here, if it cannot. It runs only in a network namespace of its own."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "it needs `unshare` and `ip`"
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    if subprocess.run(["unshare", "--net", *as_root, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        return "no network namespace can be made"
    return None


class Vllm:
    def __enter__(self):
        reading, writing = os.pipe()
        self.log = tempfile.TemporaryFile("w+")
        self.process = subprocess.Popen(
            [PYTHON, Path(__file__).with_name("in_vllm.py"), str(writing)],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)
        self.answers = open(reading)
        self.queue = ThreadPoolExecutor(1)
        return self

    def __exit__(self, *_):
        self.queue.shutdown(cancel_futures=True)
        self.process.stdin.close()
        self.process.wait()

    def judge(self, source, output, bits, has_mtp=False):
        """A future for what is wrong with `output`, which is None if it is right."""
        return self.queue.submit(self._ask, dict(source=str(source), output=str(output), bits=bits, has_mtp=has_mtp))

    def _ask(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if answer := self.answers.readline():
            return json.loads(answer)
        self.log.seek(0)
        raise RuntimeError(f"vLLM has stopped:\n{self.log.read()[-3000:]}")
