"""Every mix against llama-quantize: each tensor's type and bytes, and the keys."""

import platform
import struct
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny_gguf
import tomllib
from ckptforge.calibrate.run import collect, load_model, write
from support import GRANITE, SMOLLM, TOKENS, download, forge

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, llama.cpp rounds in other ways")

TABLE = tomllib.loads((Path(__file__).parents[2] / "mappings/gguf/mixes.toml").read_text())["mix"]
WITHOUT_IMATRIX = [name for name, mix in TABLE.items() if not mix.get("needs_importance")]
WITH_IMATRIX = [name for name in TABLE if name not in ("Q8_0", "MXFP4_MOE")]
EVERY_CASE = [(mix, False) for mix in WITHOUT_IMATRIX] + [(mix, True) for mix in WITH_IMATRIX]
KEYS_OF_A_MIX = ("general.file_type", "general.quantization_version", "quantize.")
DENSE = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
ATTENTION = DENSE[:4]
EXPERTS = ["ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"]


@dataclass
class Skeleton:
    """A GGUF with a model's names and keys, and only three rows in a matrix. llama-quantize asks for no more."""

    architecture: str
    layers: list[list[str]]
    key_heads: int = 8
    experts: int = 0
    tied: bool = False
    widths: dict[str, int] = field(default_factory=dict)
    others: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def shapes(self):
        shapes = {"output_norm.weight": (256,)} | self.others
        modules = ["token_embd"] if self.tied else ["token_embd", "output"]
        modules += [f"blk.{number}.{module}" for number, layer in enumerate(self.layers) for module in layer]
        for module in modules:
            stack = (self.experts,) if module.endswith("_exps") else ()
            shapes[f"{module}.weight"] = (*stack, 3, self.widths.get(module.split(".")[-1], 256))
        return shapes

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
        writer.add_block_count(len(self.layers))
        writer.add_context_length(64)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(8)
        writer.add_head_count_kv(self.key_heads)
        writer.add_layer_norm_eps(1e-5)
        writer.add_layer_norm_rms_eps(1e-5)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(2)
        random = np.random.default_rng(0)
        for name, shape in self.shapes().items():
            kind = gguf.GGMLQuantizationType.BF16 if len(shape) > 1 else gguf.GGMLQuantizationType.F32
            values = 0.02 * random.standard_t(5, shape).astype(np.float32)
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


KEPT = ["attn_q_norm", "altup_proj", "laurel_l", "ssm_conv1d", "time_mix_w1", "attn_rel_b", "shortconv.conv"]
SKELETONS = {
    "dense": Skeleton("llama", [DENSE] * 19, widths={"ffn_down": 512}),
    "grouped and tied": Skeleton("qwen3", [DENSE] * 9, key_heads=2, tied=True),
    "llama 70B": Skeleton("llama", [["attn_v", "ffn_down"]] * 80, key_heads=4),
    "llama 65B": Skeleton("llama", [["attn_v"]] * 80),
    "qwen2 72B": Skeleton("qwen2", [["attn_v"]] * 80, key_heads=1),
    "eight experts": Skeleton("llama", [ATTENTION + EXPERTS] * 8, key_heads=2, experts=8),
    "shared experts": Skeleton(
        "qwen2moe", [DENSE] + [["attn_kv_b", "attn_v_b", *EXPERTS, "ffn_down_shexp"]] * 15, experts=3
    ),
    "falcon": Skeleton("falcon", [["attn_qkv", "attn_output", "ffn_up", "ffn_down"]] * 17, key_heads=1),
    # Where some layers lack a tensor, llama-quantize counts the tensors and not the layers.
    "uneven layers": Skeleton("llama", [["ffn_down"], ["attn_qkv"], ["attn_v", "ffn_down"]] * 6),
    "rows that do not fit": Skeleton(
        "llama", [DENSE] * 8, key_heads=2, tied=True, widths=dict.fromkeys(["token_embd", *DENSE[1:]], 96)
    ),
    "never quantised": Skeleton(
        "llama",
        [["attn_q", *KEPT]],
        others={"blk.0.attn_k.weight": (1, 256), "blk.0.table": (3, 256), "v.patch_embd.weight": (3, 256)},
    ),
}


def random_statistics(source):
    """Random sums and counts for the layers' matrices of a GGUF. No token has reached the second expert."""
    random = np.random.default_rng(1)
    found = {}
    for tensor in gguf.GGUFReader(source).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            matrices = int(np.prod(tensor.shape[2:]))
            counts = random.integers(1, 999, matrices if "_exps" in tensor.name else 1).astype(np.float32)
            sums = random.lognormal(3, 2, (matrices, int(tensor.shape[0]))).astype(np.float32)
            if len(counts) > 1:
                counts[1] = sums[1] = 0
            found[tensor.name] = sums.reshape(len(counts), -1), counts[:, None]
    return found


def write_imatrix(source, path):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["wiki.txt", "code.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, (sums, counts) in random_statistics(source).items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    return finish(writer, path)


def write_older_imatrix(source, path, trailer):
    entries = random_statistics(source)
    parts = [struct.pack("<i", len(entries))]
    for name, (sums, _) in entries.items():
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", 7, sums.size), (sums + 1).tobytes()]
    path.write_bytes(b"".join(parts) + trailer)
    return path


def compare(work, plain, mix, imatrix=None, sources=None):
    """Quantises the GGUF `plain` with llama-quantize, and each of `sources` with ckptforge."""
    theirs, ours = work / "theirs.gguf", work / "ours.gguf"
    llama_cpp.run("llama-quantize", *(["--imatrix", imatrix] if imatrix else []), plain, theirs, mix, 2)
    wanted, wanted_keys = read(theirs)
    # This release of llama-quantize records whole paths, and later ones only the names.
    for key in {"quantize.imatrix.file", "quantize.imatrix.dataset"} & wanted_keys.keys():
        wanted_keys[key] = wanted_keys[key][0], Path(wanted_keys[key][1]).name
    for source in sources or [plain]:
        forge("quantize", source, ours, "--format", mix, *(["--importance", imatrix] if imatrix else []))
        found, keys = read(ours)
        assert {name: found[name][0] for name in found} == {name: wanted[name][0] for name in wanted}, mix
        assert [name for name in found if not is_same(found[name], wanted[name])] == [], mix
        # The other keys of a folder's GGUF are not the mix's work.
        compared = [key for key in keys | wanted_keys if source == plain or key.startswith(KEYS_OF_A_MIX)]
        assert {key: keys.get(key) for key in compared} == {key: wanted_keys.get(key) for key in compared}, mix
        ours.unlink()
    theirs.unlink()


def read(path):
    """A file's tensors and its keys. Parsing a vocabulary takes seconds, so one reader serves both."""
    reader = gguf.GGUFReader(path)
    tensors = {own.name: (own.tensor_type.name, own.shape.tolist(), own.data.tobytes()) for own in reader.tensors}
    fields = [own for own in reader.fields.values() if not own.name.startswith(("GGUF.", "ckptforge."))]
    return tensors, {own.name: (own.types, own.contents()) for own in fields}


def is_same(ours, theirs):
    """llama-quantize leaves out a shape's outer sides of 1."""
    return ours[2] == theirs[2] and ours[1] == theirs[1] + [1] * (len(ours[1]) - len(theirs[1]))


@pytest.mark.parametrize("name", SKELETONS)
def test_every_mix_gives_llama_quantizes_file(name, tmp_path):
    plain = SKELETONS[name].write(tmp_path / "plain.gguf")
    for mix in WITHOUT_IMATRIX:
        compare(tmp_path, plain, mix)


@pytest.mark.parametrize("name", SKELETONS)
def test_every_mix_gives_llama_quantizes_file_with_an_imatrix(name, tmp_path):
    plain = SKELETONS[name].write(tmp_path / "plain.gguf")
    imatrix = write_imatrix(plain, tmp_path / "imatrix.gguf")
    for mix in WITH_IMATRIX:
        compare(tmp_path, plain, mix, imatrix)


@pytest.mark.parametrize("trailer", [b"", struct.pack("<ii", 9, 13) + b"text/wiki.txt"], ids=["bare", "named"])
def test_an_imatrix_in_the_older_format(trailer, tmp_path):
    plain = SKELETONS["shared experts"].write(tmp_path / "plain.gguf")
    imatrix = write_older_imatrix(plain, tmp_path / "imatrix.dat", trailer)
    for mix in ("Q4_0", "Q4_K_M"):
        compare(tmp_path, plain, mix, imatrix)


def test_matrices_of_attention_heads_that_share_one_count(tmp_path):
    plain = Skeleton("llama", [["attn_q"]], others={"blk.0.attn_v_b.weight": (4, 3, 256)}).write(
        tmp_path / "plain.gguf"
    )
    compare(tmp_path, plain, "Q4_K_M", write_imatrix(plain, tmp_path / "imatrix.gguf"))


def test_aliases_in_any_letter_case(tmp_path):
    plain = SKELETONS["grouped and tied"].write(tmp_path / "plain.gguf")
    for alias in ("q3_k", "Q4_K", "q5_K"):
        compare(tmp_path, plain, alias)


def test_rows_that_fit_no_block_are_f16(tmp_path):
    """This release of llama-quantize gives up on such rows where a mix starts from blocks of 32."""
    plain = Skeleton("llama", [DENSE], widths=dict.fromkeys(["attn_q", "ffn_down"], 40)).write(tmp_path / "plain.gguf")
    for mix in ("Q2_K", "Q4_K_M", "Q6_K", "IQ4_XS"):
        compare(tmp_path, plain, mix)


def test_rows_that_are_encoded_in_pieces(tmp_path):
    plain = Skeleton("llama", [["attn_q"]], widths={"attn_q": 300 * 256}).write(tmp_path / "plain.gguf")
    imatrix = write_imatrix(plain, tmp_path / "imatrix.gguf")
    for mix in ("Q4_0", "Q4_K_M"):
        compare(tmp_path, plain, mix)
        compare(tmp_path, plain, mix, imatrix)


def test_a_folder_with_the_imatrix_that_calibrate_writes(tmp_path):
    folder = tiny_gguf.save("granitemoe", tmp_path / "tiny")
    plain, imatrix = tmp_path / "plain.gguf", tmp_path / "imatrix.gguf"
    forge("cast", folder, plain, "--dtype", "bf16")
    write(collect(load_model(str(folder), "cpu", "float32", False), TOKENS), TOKENS, "tokens", imatrix)
    compare(tmp_path, plain, "Q4_K_M", imatrix, [folder])
    compare(tmp_path, plain, "MXFP4_MOE", None, [folder])


# The packaged llama-quantize does not know DeepSeek-V4.
FAMILIES = [family for family in tiny_gguf.FAMILIES if family != "deepseek_v4"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder that has each family's tiny model, and beside it what llama.cpp's converter makes of that."""
    work = tmp_path_factory.mktemp("families")
    tiny_gguf.convert_all([(tiny_gguf.save(name, work / name), work / f"{name}.gguf", "bf16") for name in FAMILIES])
    return work


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_mix_of_each_family(family, converted, tmp_path):
    plain = converted / f"{family}.gguf"
    imatrix = write_imatrix(plain, tmp_path / "imatrix.gguf")
    for mix, has_imatrix in EVERY_CASE:
        # This release takes attn_k_b and attn_v_b for experts, by their rank. Later ones and ckptforge go by names.
        if mix == "MXFP4_MOE" and family.startswith("deepseek"):
            continue
        compare(tmp_path, plain, mix, imatrix if has_imatrix else None, [plain, converted / family])


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE], ids=["smollm", "granite"])
def release(request, tmp_path_factory):
    """A real model's folder, the converter's BF16 file of it, and an imatrix that llama.cpp makes with that."""
    work = tmp_path_factory.mktemp("release")
    folder = download(request.param)
    plain = llama_cpp.convert(folder, work / "plain.gguf", "bf16")
    imatrix = work / "imatrix.gguf"
    text = Path(__file__).parents[2] / "LICENSE-APACHE"
    llama_cpp.run(
        "llama-imatrix", "-m", plain, "-f", text, "-c", 64, "-b", 64, "--chunks", 2, "--no-ppl", "-o", imatrix
    )
    yield folder, plain, imatrix
    plain.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("mix, has_imatrix", EVERY_CASE, ids=lambda value: {True: "imatrix", False: "plain"}.get(value))
def test_every_mix_of_a_release(release, mix, has_imatrix, tmp_path):
    folder, plain, imatrix = release
    compare(tmp_path, plain, mix, imatrix if has_imatrix else None, [folder])
