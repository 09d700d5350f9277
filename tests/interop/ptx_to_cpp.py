"""Translates dfloat11's PTX to C++, so that the stand-in driver runs the official kernel itself.

It knows only the integer instructions which that kernel uses, and fails on any other.
"""

import re

OPERATORS = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^", "mul": "*"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SPECIAL = {"%tid.x": "threadIdx.x", "%ntid.x": "blockDim.x", "%ctaid.x": "blockIdx.x", "shared_mem": "0"}


def c_type(name: str) -> str:
    return "bool" if name == "pred" else f"{'int' if name[0] == 's' else 'uint'}{name[1:]}_t"


def operand(text: str) -> str:
    for special, meaning in SPECIAL.items():
        text = text.replace(special, meaning)
    return text.replace("%", "").replace("$", "").strip("[] ")


def memory(parts: list[str], address: str) -> str:
    place = f"dynamic_shared + (uint32_t)({address})" if "shared" in parts else address
    return f"*({c_type(parts[-1])}*)({place})"


def value(parts: list[str], sources: list[str]) -> str:
    name, kind = parts[0], c_type(parts[-1])
    a, b, c, d = [f"({kind})({source})" for source in [*sources, "", "", ""][:4]]
    if name == "ld":
        return f"({kind}){sources[0]}" if "param" in parts else memory(parts, sources[0])
    if name in OPERATORS:
        return f"(uint64_t){a} {OPERATORS[name]} (uint64_t){b}"
    if name == "setp":
        return f"{a} {COMPARISONS[parts[1]]} {b}"
    if name in ("shl", "shr"):
        # PTX clamps a shift to the width, where C++ leaves it undefined.
        amount = f"lesser<uint32_t>({sources[1]}, 64)"
        return f"(unsigned __int128){a} << {amount}" if name == "shl" else f"(__int128){a} >> {amount}"
    field = f"((1ull << {d if name == 'bfi' else c}) - 1)"
    return {
        "mov": a,
        "cvt": a,
        "cvta": a,
        "not": f"!{a}" if kind == "bool" else f"~{a}",
        "min": f"lesser({a}, {b})",
        "mad": f"(uint64_t){a} * {b} + {c}",
        "prmt": f"__byte_perm({a}, {b}, {c})",
        "bfe": f"{a} >> {b} & {field}",
        "bfi": f"({b} & ~({field} << {c})) | ({a} & {field}) << {c}",
    }[name]


def statement(line: str) -> str:
    if declared := re.fullmatch(r"\.reg \.(\w+)\s+%(\w+)<(\d+)>;", line):
        return f"{c_type(declared[1])} {', '.join(f'{declared[2]}{n} = 0' for n in range(int(declared[3])))};"
    if line.endswith(":"):
        return f"{operand(line)};"
    if guarded := re.fullmatch(r"@(\S+)\s+(.*)", line):
        return f"if ({operand(guarded[1])}) {statement(guarded[2])}"
    opcode, *rest = line.rstrip(";").split(None, 1)
    parts, operands = opcode.split("."), [operand(text) for text in "".join(rest).split(",")]
    if parts[0] == "st":
        return f"{memory(parts, operands[0])} = {operands[1]};"
    control = {"bra": f"goto {operands[0]};", "bar": "__syncthreads();", "ret": "return;", "": ""}
    return control[parts[0]] if parts[0] in control else f"{operands[0]} = {value(parts, operands[1:])};"


def translate(ptx: str) -> str:
    entry = re.search(r"\.entry decode\((.*?)\)\s*\{(.*)\}", re.sub(r"//.*|\.pragma.*", "", ptx), re.DOTALL)
    assert entry, "there is no entry called decode"
    declared = re.findall(r"\.param \.(\w+) (\w+)", entry[1])
    parameters = ", ".join(f"{'void*' if kind == 'u64' else c_type(kind)} {name}" for kind, name in declared)
    body = "\n".join(statement(line.strip()) for line in entry[2].splitlines() if line.strip())
    return f"static void decode({parameters}) {{\n{body}\n}}\n"
