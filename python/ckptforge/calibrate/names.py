"""The names of an imatrix's entries, by the table that ckptforge reads them with."""

import re
import zlib
from importlib.resources import files

import tomli

TABLE = tomli.loads((files(__package__) / "imatrix.toml").read_text(encoding="utf-8"))
IN_LAYER = re.compile(rf"(?:{TABLE['stack']})\.(\d+)\.(.+)")
EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
# llama.cpp refuses a file in which a name has more than 63 bytes, and `.in_sum2` takes eight.
LONGEST_NAME = 55


def split_expert(module: str) -> tuple[str, int | None]:
    """The name of `module` without its expert's number, and that number."""
    found = EXPERT_NUMBER.search(module)
    if found is None:
        return module, None
    return module[: found.start()] + module[found.end() :], int(found[1])


def entries_of(module: str) -> list[str]:
    """The entries that hold the statistics of `module`, whose name has no expert's number."""
    found = IN_LAYER.fullmatch(module)
    if found:
        prefix, rest, table = f"blk.{found[1]}.", found[2], TABLE["layer"]
    else:
        prefix, rest, table = "", module, TABLE["outside"]
    keys = [key for key, regex in table.items() if re.fullmatch(regex, rest)]
    return [shortened(f"{prefix}{key}.weight") for key in keys or [rest]]


def shortened(name: str) -> str:
    """A long name becomes its start and the CRC-32 of the whole."""
    whole = name.encode()
    if len(whole) <= LONGEST_NAME:
        return name
    return f"{whole[: LONGEST_NAME - 9].decode(errors='ignore')}~{zlib.crc32(whole):08x}"
