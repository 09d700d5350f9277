"""Translates PTX to C++, so that the stand-in driver runs the very instructions that a GPU is given.

It knows the instructions that our kernels and dfloat11's use, and fails on any other. A register holds bits,
and each instruction says as which type it reads them. tests/stand_in/instructions.h has the helpers.
"""

import re
from dataclasses import dataclass, field

KERNEL = re.compile(r"\.entry\s+(\w+)\((.*?)\)([^{;]*)\{(.*?)\n\n\}", re.DOTALL)
SPECIAL = {"%tid.x": "threadIdx.x", "%ntid.x": "blockDim.x", "%ctaid.x": "blockIdx.x", "%nctaid.x": "gridDim.x"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# These are true for NaN, so each is the negation of its opposite.
UNORDERED = {"ltu": ">=", "leu": ">", "gtu": "<=", "geu": "<"}
LANES = {"up": "lane() - {}", "down": "lane() + {}", "bfly": "lane() ^ {}", "idx": "{} % 32"}

# Instructions whose operands and result all have one type, by their opcode without that type.
ARITHMETIC = {
    "abs": "fabs({0})",
    "add": "(u64){0} + {1}",
    "add.rn": "{0} + {1}",
    "and": "{0} & {1}",
    "bfe": "{0} >> {1} & ((1ull << {2}) - 1)",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "bfind.shiftamt": "{0} ? __builtin_clz({0}) : ~0u",
    "brev": "reverse_bits({0})",
    "clz": "{0} ? __builtin_clzll({0}) - 64 + 8 * sizeof({0}) : 8 * sizeof({0})",
    "div": "{0} / {1}",
    "div.rn": "{0} / {1}",
    "fma.rn": "fma({0}, {1}, {2})",
    "mad.lo": "(u64){0} * {1} + {2}",
    "max": "greatest({0}, {1})",
    "min": "least({0}, {1})",
    "mul.lo": "(u64){0} * {1}",
    "mul.rn": "{0} * {1}",
    "neg": "-{0}",
    "or": "{0} | {1}",
    "popc": "__builtin_popcountll({0})",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "rcp.approx.ftz": "rough_reciprocal({0})",
    "rcp.rn": "1 / {0}",
    "shf.l.clamp": "((u64){1} << 32 | {0}) << least({2}, 32u) >> 32",
    "shf.l.wrap": "((u64){1} << 32 | {0}) << {2} % 32 >> 32",
    "shf.r.wrap": "((u64){1} << 32 | {0}) >> {2} % 32",
    "sub": "(u64){0} - {1}",
    "sub.rn": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
# What a conversion does before it changes the type, by its mode.
CONVERSIONS = {"": "{}", "rn": "{}", "rpi": "ceil({})", "rzi": "greatest({}, 0.0f)", "sat": "saturate({})"}
# Conversions of two values at once, which share a register.
PAIRS = {
    "cvt.rn.bf16x2.f32": "(u32)to_bf16({0}) << 16 | to_bf16({1})",
    "cvt.rn.satfinite.e4m3x2.f32": "to_e4m3({0}) << 8 | to_e4m3({1})",
    "cvt.rn.f16x2.e4m3x2": "(u32)e4m3_to_f16({0} >> 8) << 16 | e4m3_to_f16({0})",
}


def size_of(kind: str) -> int:
    return int(kind[1:]) // 8


def unsigned(kind: str) -> str:
    return "bool" if kind == "pred" else f"u{kind[1:]}"


def typed(kind: str, bits: str) -> str:
    """Reads a register or a constant as `kind`."""
    if kind[0] == "f":
        return f"AS({kind}, ({unsigned(kind)})({bits}))"
    return f"({kind if kind[0] == 's' else unsigned(kind)})({bits})"


def result(kind: str, value: str) -> str:
    """Turns a value into what a register of `kind` holds."""
    return f"bits_of(({kind})({value}))" if kind[0] == "f" else typed(kind, value)


@dataclass
class Body:
    """Translates the body of one kernel."""

    # The C++ for each name that is not a register.
    symbols: dict[str, str]
    declarations: dict[str, str] = field(default_factory=dict)
    shared_bytes: int = 0

    def operand(self, text: str) -> str:
        if text.startswith("["):
            base, _, offset = text[1:-1].partition("+")
            return f"{self.operand(base)} + (s64){offset or 0}"
        if re.fullmatch(r"0[fd][0-9A-F]+|-?\d+U?|0x\w+", text):
            return re.sub(r"^0[fd]", "0x", text).rstrip("U") + "ull"
        return self.symbols.get(text) or SPECIAL.get(text) or text.lstrip("$").replace("%", "_")

    def declare(self, line: str) -> None:
        if found := re.fullmatch(r"\.reg \.(\w+)\s+%?(\w+)(?:<(\d+)>)?", line):
            names = [f"_{found[2]}{n}" for n in range(int(found[3]))] if found[3] else [f"_{found[2]}"]
            self.declarations[found[2]] = f"{unsigned(found[1])} {', '.join(names)};"
        elif found := re.fullmatch(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\]", line):
            self.symbols[found[1]] = str(self.shared_bytes)
            self.shared_bytes += -(-int(found[2]) // 16) * 16
        else:
            assert line.startswith(".pragma"), f"unknown directive: {line}"

    def access(self, parts: list[str], address: str, count: int) -> str:
        kind = parts[-1] if parts[-1][0] == "s" else unsigned(parts[-1])
        size = size_of(kind) * count
        if "shared" in parts:
            how = {"ld": "READ", "st": "WRITE", "atom": "ATOMIC"}[parts[0]]
            return f"{kind}* at = ({kind}*)shared_at({address}, {size}, {how});"
        assert "global" in parts or "param" in parts, f"unknown space: {parts}"
        return f"{kind}* at = ({kind}*)aligned({address}, {size if 'global' in parts else 1});"

    def instruction(self, opcode: str, texts: list[str]) -> str:
        parts = opcode.split(".")
        name, kind = parts[0], parts[-1]
        vectors = [[self.operand(text) for text in re.split(r"[,|]", text.strip("{}"))] for text in texts]
        operands = [vector[0] for vector in vectors]
        match name:
            case "bra":
                return f"goto {operands[0]};"
            case "ret":
                return "return;"
            case "bar":
                return "wait_for_block();"
            case "prefetch":
                return ""
            case "ld":
                loads = (f"{register} = at[{index}];" for index, register in enumerate(vectors[0]))
                return self.access(parts, operands[1], len(vectors[0])) + "".join(loads)
            case "st":
                stores = (f"at[{index}] = {register};" for index, register in enumerate(vectors[1]))
                return self.access(parts, operands[0], len(vectors[1])) + "".join(stores)
            case "atom":
                new = ARITHMETIC[parts[2]].format("old", typed(kind, operands[2]))
                return f"{self.access(parts, operands[1], 1)} auto old = *at; *at = {new}; {operands[0]} = old;"
            case "mov" if len(vectors[0]) == 2:
                return f"{operands[0]} = {operands[1]}; {vectors[0][1]} = {operands[1]} >> {4 * size_of(kind)};"
            case "mov" if len(vectors[1]) == 2:
                return f"{operands[0]} = {operands[1]} | (u64){vectors[1][1]} << {4 * size_of(kind)};"
        return f"{operands[0]} = {value(parts, operands[1:])};"

    def statement(self, line: str) -> str:
        if label := re.match(r"\$(\w+):\s*", line):
            return f"{label[1]}:; {self.statement(line[label.end() :])}"
        if guard := re.match(r"@(!?)%(\w+)\s+", line):
            return f"if ({guard[1]}_{guard[2]}) {self.statement(line[guard.end() :])}"
        if line.startswith("."):
            self.declare(line)
        if line.startswith(".") or not line:
            return ""
        opcode, *rest = line.split()
        operands = re.findall(r"\{.*?\}|[^,]+", "".join(rest))
        return f"{{ {self.instruction(opcode, operands)} }}"


def value(parts: list[str], sources: list[str]) -> str:
    """The C++ for the result of an instruction that touches no memory."""
    name, kind = parts[0], parts[-1]
    if pair := PAIRS.get(".".join(parts)):
        return pair.format(*sources)
    given = [typed(kind, source) for source in sources]
    match name:
        case "mov" | "cvta":
            return typed(kind.replace("f", "u"), sources[0])
        case "selp":
            return typed(kind.replace("f", "u"), f"{sources[2]} ? {sources[0]} : {sources[1]}")
        case "not":
            return f"!{given[0]}" if kind == "pred" else f"~{given[0]}"
        case "setp" if parts[1] in UNORDERED:
            return f"!({given[0]} {UNORDERED[parts[1]]} {given[1]})"
        case "setp":
            return f"{given[0]} {COMPARISONS[parts[1]]} {given[1]}"
        case "shl" | "shr":
            # PTX clamps a shift to the width, where C++ leaves it undefined.
            wide = f"(unsigned __int128){given[0]} <<" if name == "shl" else f"(__int128){given[0]} >>"
            return result(kind, f"{wide} least((u32){sources[1]}, 64u)")
        case "shfl":
            return f"shuffle({given[0]}, {LANES[parts[2]].format(given[1])}, {given[3]})"
        case "cvt":
            return result(parts[-2], CONVERSIONS[".".join(parts[1:-2])].format(given[0]))
        case "mul" if parts[1] == "wide":
            return f"(s64){given[0]} * {given[1]}" if kind[0] == "s" else f"(u64){given[0]} * {given[1]}"
    return result(kind, ARITHMETIC[".".join(parts[:-1])].format(*given))


def translate(ptx: str) -> str:
    """Returns C++ that registers each kernel of `ptx` with the stand-in driver."""
    ptx = re.sub(r"[ \t]*//.*", "", ptx)
    dynamic = re.findall(r"\.extern \.shared .* (\w+)\[\]", ptx)
    pieces = ['#include "instructions.h"']
    for name, parameters, limits, text in KERNEL.findall(ptx):
        declared = re.findall(r"\.([a-z]\d+) (\w+)(?:\[(\d+)\])?", parameters)
        symbols = {symbol: f"(u64)arguments[{index}]" for index, (_, symbol, _) in enumerate(declared)}
        body = Body({**symbols, **dict.fromkeys(dynamic, "STATIC_SHARED")})
        # Braces that hold no vector only limit the scope of a name.
        lines = re.sub(r"\{(?!%)|(?<![\w%])\}", "", text).split(";")
        statements = [body.statement(line.strip()) for line in lines]
        sizes = ", ".join(length or str(size_of(kind)) for kind, _, length in declared)
        threads = re.search(r"\.maxntid (\d+)", limits)
        kernel = f"{{{name}, {{{sizes}}}, {threads[1] if threads else 1024}, {body.shared_bytes}}}"
        pieces += [f"static void {name}(void** arguments) {{", f"const u32 STATIC_SHARED = {body.shared_bytes};"]
        pieces += [*body.declarations.values(), *statements, "}"]
        pieces.append(f'static bool has_{name} = add_kernel("{name}", {kernel});')
    return "\n".join(pieces) + "\n"
