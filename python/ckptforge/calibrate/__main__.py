"""The command line of `python -m ckptforge.calibrate`."""

import argparse
import os
import sys
from pathlib import Path

BAD_INPUT, INTERRUPTED = 2, 130


def at_least_two(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("it must be 2 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m ckptforge.calibrate",
        description="Runs a language model on a text, and writes the imatrix that `ckptforge --importance` reads.",
    )
    parser.add_argument("model", metavar="MODEL", help="a folder or a name on the Hub, not quantised")
    parser.add_argument("text", metavar="TEXT", type=Path, help="a UTF-8 file, like what the model will be used on")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True, help="the GGUF file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    parser.add_argument("--chunk-size", metavar="N", type=at_least_two, default=512, help="tokens a run [default: 512]")
    parser.add_argument("--chunks", metavar="N", type=int, help="stop after so many chunks [default: the whole text]")
    parser.add_argument("--device-map", default="auto", help="as in transformers: auto, cpu, cuda:0 [default: auto]")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    arguments = parser.parse_args()

    # A run can take hours, so what would stop the write is found first.
    output = arguments.output
    if arguments.chunks is not None and arguments.chunks < 1:
        parser.error("--chunks must be 1 or more")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is no file")
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        parser.error(f"{output} must be a file in a folder that can be written")
    if output.exists():
        if not arguments.force:
            parser.error(f"{output} exists; pass --force to replace it")
        with output.open("rb") as file:
            if file.read(4) != b"GGUF":
                parser.error(f"{output} is no GGUF file, so even --force does not replace it")
    return arguments


def main() -> int:
    arguments = parse()
    try:
        from .run import CalibrationError, calibrate
    except ModuleNotFoundError as error:
        print(f"error: {error}; install the extra: pip install 'ckptforge[calibrate]'", file=sys.stderr)
        return BAD_INPUT
    try:
        summary = calibrate(
            arguments.model.removeprefix("hf://"),
            arguments.text,
            arguments.output,
            chunk_size=arguments.chunk_size,
            chunks=arguments.chunks,
            device_map=arguments.device_map,
            dtype=arguments.dtype,
            trust_remote_code=arguments.trust_remote_code,
        )
    except (CalibrationError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    if summary.unreached:
        print(f"warning: no token reached {summary.unreached} matrices of experts; use more text", file=sys.stderr)
    print(f"wrote {arguments.output}: {summary.entries} entries from {summary.tokens} tokens")
    return 0


if __name__ == "__main__":
    sys.exit(main())
