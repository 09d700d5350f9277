"""The README's real model: its command and its Python run as typed, and print what the README shows."""

import os
import re
import shlex
import subprocess
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"


def as_pattern(shown):
    """A regex for output that has the lines of `shown`, and others only where that has `...`."""
    return "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + r"\n" for line in shown.splitlines())


# The fixture skips the test where the Hub cannot be reached.
def test_the_real_model_goes_from_the_hub_to_transformers(smollm, tmp_path, monkeypatch, capsys):
    section = README.read_text().split("## From the Hub to a loader")[1].split("\n## ")[0]
    command, summary, script, answer = re.findall(r"^```.+?\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)

    program, *arguments = shlex.split(command)
    assert program == "ckptforge"
    done = subprocess.run([os.environ["CKPTFORGE"], *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(as_pattern(summary), done.stdout), done.stdout

    exec(script, {})
    assert capsys.readouterr().out == answer
