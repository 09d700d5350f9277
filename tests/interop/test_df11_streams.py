"""Single groups: seeded odd inputs against dfloat11's encoder and loader, and a slice of a published release."""

import importlib.metadata
import itertools

import dfloat11_on_cpu
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same_bits, forge, load, raw, write_json

dfloat11 = dfloat11_on_cpu.install()
reference = dfloat11.dfloat11_utils

PARTS = ["encoded_exponent", "sign_mantissa", "output_positions", "gaps", "split_positions", "luts"]
BLOCK_BITS = 32768
MAX_BLOCK_VALUES = 23550


def weight_of(exponents):
    rest = np.random.default_rng(len(exponents)).integers(0, 1 << 16, len(exponents)) & 0x807F
    bits = (rest | np.asarray(exponents, np.int64) << 7).astype(np.uint16)
    return torch.from_numpy(bits).view(torch.bfloat16)[None]


def codec_of(weight):
    return reference.get_32bit_codec(reference.get_codec(weight[0])[1])[0]


def encoded_by_reference(weight):
    """The six tensors, or None where dfloat11 crashes."""
    codec = codec_of(weight)
    try:
        luts = reference.get_luts(codec.get_code_table())
    except UnboundLocalError:
        return None
    tensors = dict(zip(PARTS, [*reference.encode_weights([weight[0]], codec, 8, 512), luts], strict=True))
    return tensors | {"output_positions": tensors["output_positions"].view(torch.uint8)}


def fault_of(group):
    """Why the kernel could not be trusted with it, if so."""
    if group is None:
        return "crash"
    if len(group["luts"]) > 18:
        return "rows"
    if np.diff(group["output_positions"].numpy().view(np.uint32)).max() > MAX_BLOCK_VALUES:
        return "shared memory"
    rows = {0}
    for _ in range(4):
        rows = {256 - cell for row in rows for cell in group["luts"][row].tolist() if cell >= 240}
    return "endless loop" if rows else None


def compress_and_check(weights, folder):
    """Makes each weight a group, and checks both ways back: the official loader's, and ours. Returns the groups."""
    source = {f"{index}.weight": weight for index, weight in enumerate(weights)}
    save_file(source, folder / "source.safetensors")
    patterns = write_json(folder / "patterns.json", {r"\d+": []})
    forge("compress", folder / "source.safetensors", folder / "ours.safetensors", "--patterns", patterns)
    forge("decompress", folder / "ours.safetensors", folder / "back.safetensors")
    assert_same_bits(load(folder / "back.safetensors"), source)

    model = torch.nn.ModuleList(torch.nn.Linear(w.numel(), 1, bias=False, dtype=torch.bfloat16) for w in weights)
    dfloat11.DFloat11Model.from_single_file(str(folder / "ours.safetensors"), {r"\d+": []}, model, device="cpu")
    for linear, weight in zip(model, weights, strict=True):
        linear(torch.zeros_like(weight))
        assert torch.equal(raw(linear.weight), raw(weight))
    stored = load(folder / "ours.safetensors")
    return [{part: stored[f"{index}.{part}"] for part in PARTS} for index in range(len(weights))]


def odd_exponents(random):
    kinds = random.permutation(240)[: random.integers(1, 1 << random.integers(1, 9), endpoint=True)]
    match random.integers(4):
        case 0:  # flat
            counts = random.integers(1, 40, len(kinds))
        case 1:  # one value above all
            counts = [random.integers(1, 60_000), *random.integers(1, 30, len(kinds) - 1)]
        case 2:  # a ladder, for long codes
            counts = [max(1, int(20_000 * 0.5**step * random.uniform(0.8, 1.2))) for step in range(len(kinds))]
        case _:  # a few common values and a wide, thin tail
            counts = [random.integers(4000, 9000) if at < 5 else random.integers(5, 30) for at in range(len(kinds))]
    exponents = np.repeat(kinds, counts)
    return random.permutation(exponents) if random.integers(4) else exponents


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_odd_histograms_equal_the_reference_wherever_it_is_right(seed, tmp_path):
    random = np.random.default_rng(seed)
    weights = [weight_of(odd_exponents(random)) for _ in range(150)] + [weight_of([0] * 50_000), weight_of([239])]
    faults = []
    for weight, ours in zip(weights, compress_and_check(weights, tmp_path), strict=True):
        theirs = encoded_by_reference(weight)
        faults.append(fault_of(theirs))
        assert fault_of(ours) is None
        if faults[-1] is None:
            assert_same_bits(ours, theirs)
    assert {"crash", "rows", "shared memory"} <= set(faults) and faults.count(None) > 50


def test_every_stream_ending_equals_the_reference(tmp_path):
    # The last code is long, so that it can spill by a whole byte.
    ladder = np.repeat(np.arange(101, 110), 2 ** np.arange(1, 10))

    def weight_with(filler, odd):
        body = np.concatenate([120 + np.arange(filler) % 3, ladder, np.full(odd, 109)])
        return weight_of([*np.random.default_rng(filler).permutation(body), 100])

    def bits_of(weight):
        table = codec_of(weight).get_code_table()
        counts = reference.get_codec(weight[0])[1]
        return sum(table[exponent][0] * count for exponent, count in counts.items()), table[100][0]

    weights, endings = [], set()
    for edge, odd in itertools.product([BLOCK_BITS - 640, BLOCK_BITS, 2 * BLOCK_BITS], [0, 1]):
        filler = 12_000 + (edge - bits_of(weight_with(12_000, odd))[0]) // 2
        for weight in (weight_with(filler + more, odd) for more in range(-4, 8)):
            total, last = bits_of(weight)
            place = "on" if total == edge else "across" if total - last < edge < total else "near"
            endings.add((place, "chunk" if edge % BLOCK_BITS else "block", total % 8 == 0))
            weights.append(weight)
    places = [("on", True), ("across", True), ("across", False), ("near", True), ("near", False)]
    assert endings == {(place, edge, whole_byte) for place, whole_byte in places for edge in ("chunk", "block")}

    for weight, ours in zip(weights, compress_and_check(weights, tmp_path), strict=True):
        assert_same_bits(ours, encoded_by_reference(weight))


@pytest.mark.slow
def test_the_32_bit_limiter_equals_the_reference(tmp_path):
    # Each count exceeds the sum of those two or more before it, so the tree is one long branch.
    counts = [2, 3]
    while len(counts) < 34:
        counts.append(counts[-1] + counts[-2] + 1)
    weight = weight_of(np.random.default_rng(0).permutation(np.repeat(np.arange(100, 134), counts)))
    assert max(length for length, _ in reference.get_codec(weight[0])[0].get_code_table().values()) > 32
    assert_same_bits(compress_and_check([weight], tmp_path)[0], encoded_by_reference(weight))


@pytest.mark.parametrize("name", ["qwen3_4b_layer0_4blocks", "long_codes"])
def test_the_groups_in_mlx_dfloat_decode_to_their_expected_bits(name, tmp_path):
    """The first is a slice of the published Qwen3-4B release, made by version 0.2.0."""
    arrays = np.load(importlib.metadata.distribution("mlx-dfloat").locate_file(f"mlx_dfloat/_canary_data/{name}.npz"))
    group = {f"g.{part}": torch.from_numpy(arrays[part]) for part in PARTS}
    save_file(group | {"g.output_positions": group["g.output_positions"].view(torch.uint8)}, tmp_path / "g.safetensors")
    expected = torch.from_numpy(arrays["expected_bf16"]).view(torch.bfloat16)
    patterns = write_json(tmp_path / "patterns.json", {"g": []})
    shapes = write_json(tmp_path / "shapes.json", {"g.weight": list(expected.shape)})
    forge("decompress", tmp_path / "g.safetensors", tmp_path / "back", "--patterns", patterns, "--shapes", shapes)
    assert_same_bits(load(tmp_path / "back"), {"g.weight": expected})
