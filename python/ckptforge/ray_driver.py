"""Runs one conversion on a Ray cluster: each part as a task, with retries, and then `finish`."""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckptforge.process import CheckFailed, Error, InputError, Interrupted, IoError, Report, run

EXAMPLE = """example:
  python -m ckptforge.ray_driver --address head:6379 --parts 32 -- compress /shared/model /shared/df11

Every node needs ckptforge, and must see SRC and DST: in an object store, or at the same paths."""

DONE, BAD_INPUT, IO_FAILED, INTERRUPTED = 0, InputError.status, IoError.status, Interrupted.status
# The pause before a retry, in short sleeps, between which `ray.cancel` can end it.
PAUSE_TENTHS = (20, 60)


class Failure(Exception):
    """A conversion that cannot succeed, with the exit status to end on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Cluster:
    """How ckptforge is run on the nodes."""

    cpus_per_part: int = 4
    retries: int = 5
    binary: str | None = None


def has_remote_ends(arguments: list[str]) -> bool:
    """Whether SRC and DST are both addresses, so that a node can do without the driver's folder."""
    return sum(argument.startswith(("hf://", "s3://", "gs://")) for argument in arguments) >= (
        1 if arguments[0] == "finish" else 2
    )


def run_on_node(binary: str | None, folder: str, arguments: list[str]) -> tuple[int, Report]:
    """The Ray task. It raises, and so is retried, only where another try could help."""
    try:
        return DONE, run(
            arguments, binary=binary, cwd=folder if os.path.isdir(folder) or not has_remote_ends(arguments) else None
        )
    except (CheckFailed, InputError) as error:
        return error.status, {"errors": error.messages}
    except Error as error:
        # Ray retries at once, so an outage of a few seconds would use up every try.
        for _ in range(random.randint(*PAUSE_TENTHS)):
            time.sleep(0.1)
        raise OSError(str(error)) from error


def convert(arguments: Sequence[str], parts: int, cluster: Cluster) -> Report:
    """Runs `ckptforge ARGUMENTS` in parts on the cluster that Ray is connected to. Returns the report of `finish`."""
    import ray

    largest = max((node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]), default=0)
    if largest < cluster.cpus_per_part:
        say(f"warning: no node has {cluster.cpus_per_part} CPUs; waiting for one, or lower --cpus-per-part")
    task = ray.remote(run_on_node).options(
        num_cpus=cluster.cpus_per_part, max_retries=cluster.retries, retry_exceptions=True, scheduling_strategy="SPREAD"
    )

    def start(*arguments: str) -> Any:
        return task.remote(cluster.binary, os.getcwd(), [*arguments, f"--threads={cluster.cpus_per_part}"])

    def result(name: str, reference: Any) -> Report:
        try:
            status, report = ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            raise Failure(f"{name} failed at every try: {cause}; the same command goes on", IO_FAILED) from error
        if status != DONE:
            raise Failure("\n".join(f"{name}: {message}" for message in report["errors"]), status)
        return dict(report)

    running = {start(*arguments, f"--part={index}/{parts}"): index for index in range(parts)}
    warnings: list[str] = []
    try:
        while running:
            [ended], _ = ray.wait(list(running))
            name = f"part {running.pop(ended)}"
            report = result(name, ended)
            warnings += [warning for warning in report["warnings"] if warning not in warnings]
            say(f"{name} done ({parts - len(running)} of {parts})")
    finally:
        for reference in running:
            ray.cancel(reference)
    return result("finish", start("finish", report["part"]["destination"])) | {"warnings": warnings}


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m ckptforge.ray_driver",
        description=__doc__,
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--address", required=True, help="a running cluster: HOST:PORT, ray://HOST:PORT, or auto")
    parser.add_argument("--parts", required=True, type=int, help="how many tasks share the output's files")
    parser.add_argument("--cpus-per-part", type=int, default=Cluster.cpus_per_part, help="default: %(default)s")
    parser.add_argument("--retries", type=int, default=Cluster.retries, help="for each task; default: %(default)s")
    parser.add_argument("--binary", help="the path of ckptforge on the nodes; default: the one that pip installed")
    parser.add_argument("command", nargs="+", help="after --, a converting command without the word ckptforge")
    options = parser.parse_args(argv)
    if min(options.parts, options.cpus_per_part, options.retries + 1) < 1:
        parser.error("--parts and --cpus-per-part must be at least 1, and --retries at least 0")
    # Given either of these, Ray would start a cluster of its own.
    if options.address in ("", "local"):
        parser.error("--address must name a running cluster; on one machine, run ckptforge without Ray")
    for flag in ("--part", "--threads", "--json", "--dry-run"):
        if any(argument.split("=")[0] == flag for argument in options.command):
            parser.error(f"{flag} cannot be in the command, which the driver runs with flags of its own")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        import ray
    except ImportError:
        say("error: Ray is not installed; install ckptforge with its extra, ckptforge[ray]")
        return BAD_INPUT
    try:
        ray.init(address=options.address, log_to_driver=False, logging_level="warning")
        report = convert(
            options.command, options.parts, Cluster(options.cpus_per_part, options.retries, options.binary)
        )
    except (ConnectionError, ValueError) as error:
        say(f"error: cannot use the Ray cluster at {options.address}: {error}")
        return IO_FAILED
    except Failure as failure:
        say(f"error: {failure}")
        return failure.status
    except KeyboardInterrupt:
        return INTERRUPTED
    for warning in report["warnings"]:
        say(f"warning: {warning}")
    print(json.dumps(report))
    return DONE


if __name__ == "__main__":
    sys.exit(main())
