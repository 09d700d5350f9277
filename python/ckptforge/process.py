"""Runs the binary: its JSON, its progress, and an exception for each exit status."""

import json
import os
import queue
import shutil
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

Report = dict[str, Any]
Progress = Callable[[int, int], object]
"""Is called with the bytes done and the bytes in all, about ten times a second, on the caller's thread."""

# Python can deliver an exception, such as that of `ray.cancel`, only between two waits.
POLL_SECONDS = 0.1
# Ctrl-C at a terminal has reached the binary too, and a second signal would end it at once.
GRACE_SECONDS = 1.0


class Error(Exception):
    """A command has failed. `report` is its JSON."""

    status: int

    def __init__(self, messages: Sequence[str], report: Report | None = None) -> None:
        super().__init__(messages, report)
        self.messages = list(messages)
        self.report = report or {}

    def __str__(self) -> str:
        return "\n".join(self.messages)


class CheckFailed(Error):
    """A verification or a gate has failed."""

    status = 1


class InputError(Error):
    """The input or the options are wrong, so another try would fail too."""

    status = 2


class IoError(Error):
    """A disk, the network or the process has failed. The same call goes on where this one stopped."""

    status = 3


class Interrupted(Error):
    """Somebody else has stopped the binary. The same call goes on where this one stopped."""

    status = 130


BY_STATUS = {error.status: error for error in (CheckFailed, InputError, IoError, Interrupted)}


def find_binary() -> str:
    """The one that `CKPTFORGE` names, or that pip installed beside this Python, or the one on the path."""
    beside_python = shutil.which("ckptforge", path=sysconfig.get_path("scripts"))
    return os.environ.get("CKPTFORGE") or beside_python or "ckptforge"


def run(
    arguments: Sequence[str], *, progress: Progress | None = None, binary: str | None = None, cwd: str | None = None
) -> Report:
    """Runs `ckptforge ARGUMENTS`, and returns its JSON. If the caller is interrupted, the binary is stopped first."""
    command = [binary or find_binary(), "--json", *(["--progress-json"] if progress else []), *arguments]
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                command, cwd=cwd, stdout=output, stderr=subprocess.PIPE, encoding="utf-8", errors="replace"
            )
        except (FileNotFoundError, PermissionError) as error:
            raise InputError([f"cannot run ckptforge: {error}"]) from error
        with child:
            try:
                said = follow(child.stderr or [], progress)
            except BaseException:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(GRACE_SECONDS)
                child.terminate()
                child.wait()
                raise
        output.seek(0)
        text = output.read()
    if child.returncode not in (0, *BY_STATUS) or not text:
        error_type = BY_STATUS.get(child.returncode, IoError)
        raise error_type([*said, f"ckptforge ended with status {child.returncode}"])
    report: Report = json.loads(text)
    if child.returncode != 0:
        raise BY_STATUS[child.returncode](report["errors"], report)
    return report


def follow(stderr: Iterable[str], progress: Progress | None) -> list[str]:
    """Reads `stderr` to its end. Returns the lines that are not progress."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(ValueError):  # The pipe was closed, after an interruption.
            for line in stderr:
                lines.put(line)
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    said: list[str] = []
    while True:
        try:
            line = lines.get(timeout=POLL_SECONDS)
        except queue.Empty:
            continue
        if line is None:
            return said
        if progress and line.startswith("{"):
            figures = json.loads(line)
            progress(figures["done"], figures["total"])
        else:
            said.append(line.rstrip())
