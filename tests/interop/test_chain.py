import zlib

from support import assert_same_bits, forge, load, raw, read_json, write_json

RECIPE = r"""
[[stage]]
kind = "rename"
map = "key_map.json"

[[stage]]
kind = "quantize"
include = "attn.{q,k}_proj"

[[stage]]
kind = "quantize"
format = "mxfp8"
tier = "tier.json"

[[stage]]
kind = "compress"
patterns = "patterns.json"
"""


def test_one_recipe_chains_all_four_stages_on_smollm(smollm, tmp_path):
    source = load(smollm)
    key_map = {name: name.removeprefix("model.").replace("self_attn", "attn") for name in source}
    write_json(tmp_path / "key_map.json", key_map)
    write_json(tmp_path / "tier.json", {"module_prefixes": ["attn.v_proj", "attn.o_proj"]})
    write_json(tmp_path / "patterns.json", {r"layers\.\d+": ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]})
    (tmp_path / "recipe.toml").write_text(RECIPE)
    forge("run", smollm, tmp_path / "chain", "--recipe", tmp_path / "recipe.toml")

    forge("rename", smollm, tmp_path / "1", "--map", tmp_path / "key_map.json")
    assert_same_bits(load(tmp_path / "1"), {key_map[name]: tensor for name, tensor in source.items()})
    forge("quantize", tmp_path / "1", tmp_path / "2", "--include", "attn.{q,k}_proj")
    forge("quantize", tmp_path / "2", tmp_path / "3", "--format", "mxfp8", "--tier", tmp_path / "tier.json")
    forge("compress", tmp_path / "3", tmp_path / "4", "--patterns", tmp_path / "patterns.json")
    chain = load(tmp_path / "chain")
    assert_same_bits(chain, load(tmp_path / "4"))
    assert forge("inspect", tmp_path / "chain")["layouts"] == {"df11": 30, "mxfp8": 60, "quanto": 60}

    sums = {name: f"{zlib.crc32(raw(tensor).numpy()):08x}" for name, tensor in chain.items()}
    assert read_json(tmp_path / "chain/ckptforge.json")["crc32"] == sums
