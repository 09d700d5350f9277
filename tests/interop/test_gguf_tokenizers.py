"""Tokenizers and `general.` keys in a GGUF: against llama.cpp's converter, llama-tokenize and transformers."""

import json
import os
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tiny_tokenizers as tiny
from huggingface_hub import hf_hub_download
from support import GRANITE, SMOLLM, forge, in_writers, read_json, write_json
from tiny import randomised
from tiny_tokenizers import BYTE_LEVEL_TEXT, TABLE, hard_text
from tokenizers import Tokenizer, normalizers, processors
from transformers import AutoConfig, AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

PRE = "tokenizer.ggml.pre"
DEFINITIONS = {(row.get("ignoring_merges") or row["names"])[0]: row for row in TABLE["definitions"]}
SPECIAL = {"llama": ["<s>", "<|im_end|>", "<table>"], "gemma": ["<bos>", "<start_of_turn>", "<table>"]}
# The folder whose tokenizer each family gets.
FAMILIES = {"gemma3_text": "gemma-listed", "mistral": "llama-listed", "qwen3": "qwen2", "granitemoe": "qwen2"}
CARD = """---
license: [other, mit]
license_name: tiny
license_link: LICENSE
model_creator: Someone
language:
- en
- no
tags: chat
pipeline_tag: text-generation
base_model:
- meta-llama/llama-3.2-1b-instruct-v0.2
- https://huggingface.co/some-org/base_model-7b
- gpt2
datasets:
- name: Own text
  url: https://example.org/text
- https://example.org/more
---
# A model
"""
NAMES = [
    "Llama-3.2-1B-Instruct", "mixtral-8x7b-v0.1", "phi-3-mini-128k-chat", "tiny-4k5-bf16", "Qwen3-45K-A3B-2507",
    "my model", "plain", "7b-model-2", "some-large-iter3-q4_k", "name-2-other-3",
]  # fmt: skip


def export(folder, *options):
    """Returns the file and the warnings."""
    file = folder.with_name(f"{folder.name}.gguf")
    return file, forge("cast", folder, file, "--dtype", "f16", "--force", *options)["warnings"]


def read_back(file):
    folder = file.with_name(f"{file.stem}-back")
    assert forge("dequantize", file, folder, "--force")["warnings"] == []
    return folder


def llama_ids(file, text):
    prompt = file.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(llama_cpp.run("llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"))


def transformers_ids(folder, text):
    return AutoTokenizer.from_pretrained(folder).encode(text)


def keys(file, prefixes="tokenizer."):
    found = {name: value for name, value in llama_cpp.keys(file).items() if name.startswith(prefixes)}
    # The converter lists these in the order of a set.
    found.get("tokenizer.chat_templates", ([], []))[1].sort()
    return found


def differences(ours, theirs):
    """Our value and theirs, for each key where they or their types differ."""
    missing = (None, None)
    names = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return {name: (ours.get(name, missing)[1], theirs.get(name, missing)[1]) for name in names}


def convert(*folders):
    in_writers("-m", "writers.vocabularies_by_llama_cpp", llama_cpp.source(), *folders)


def against_converter(folder):
    prefixes = ("tokenizer.", "general.")
    return differences(keys(export(folder)[0], prefixes), keys(f"{folder}.theirs.gguf", prefixes))


def assert_same_ids_there_and_back(folder, text, expected=None):
    """Returns the file, and the folder that it comes back as."""
    expected = expected or transformers_ids(folder, text)
    file, warnings = export(folder)
    assert warnings == []
    assert llama_ids(file, text) == expected
    back = read_back(file)
    assert transformers_ids(back, text) == expected
    return file, back


def text_for(name):
    """Under two names, this build of llama.cpp parts a combining mark from its letter. Its later source does not."""
    if name not in ("tekken", "gpt-4o"):
        return BYTE_LEVEL_TEXT
    return "".join(character for character in BYTE_LEVEL_TEXT if unicodedata.category(character)[0] != "M")


def assert_same_keys_again(file, back):
    assert differences(keys(export(back)[0]), keys(file)) == {}


def with_real_tokenizer(name, folder, files):
    """A tiny Llama with the tokenizer, card and special ids of a model on the Hub."""
    try:
        config = read_json(Path(hf_hub_download(name, "config.json")))
        tiny.llama(folder, config["vocab_size"], **{key: config[key] for key in config if key.endswith("_token_id")})
        for file in files:
            shutil.copy(hf_hub_download(name, file), folder)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded here: {error}")
    return folder


def like_llama_3(folder):
    tokenizer = tiny.byte_level(DEFINITIONS["llama-bpe"]["steps"], ignore_merges=True)
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    template = processors.TemplateProcessing(single="<s> $A", pair="<s> $A <s> $B", special_tokens=bos)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    templates = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool use", "template": "{{ 2 }}"}]
    tiny.save(tokenizer, folder, chat_template=templates, clean_up_tokenization_spaces=True, pad_token="[sep]")
    (folder / "README.md").write_text(CARD)
    write_json(folder / "generation_config.json", dict(top_k=20, top_p=0.9, temperature=0.6, repetition_penalty=1.05))


def like_qwen(folder):
    tokenizer = tiny.byte_level([{"regex": PRETOKENIZE_REGEX}])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel()
    extra = {tokenizer.get_vocab_size(): {"content": "<only_here>", "special": False, "normalized": False}}
    tiny.save(
        tokenizer, folder, bos_token=None, add_prefix_space=False, chat_template="old", added_tokens_decoder=extra
    )
    description = read_json(folder / "tokenizer.json")
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    write_json(folder / "tokenizer.json", description)
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template", "additional_chat_templates/rag", "additional_chat_templates/tools"):
        (folder / f"{name}.jinja").write_bytes(f"{name}\r\n".encode())


def like_an_embedder(folder):
    tokenizer = tiny.byte_level(["byte-level"])
    last = [("[sep]", tokenizer.token_to_id("[sep]"))]
    tokenizer.post_processor = processors.TemplateProcessing("$A [sep]", "$A [sep] $B [sep]", last)
    tiny.save(tokenizer, folder, unk_token="<s>", mask_token="<|tool|>")
    write_json(folder / "chat_template.json", {"chat_template": "{{ 3 }}"})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder of models, of which llama.cpp's converter has converted those that it can."""
    root = tmp_path_factory.mktemp("tokenizers")
    in_writers("-m", "writers.by_sentencepiece", root)
    like_llama_3(root / "llama-bpe")
    like_qwen(root / "qwen2")
    like_an_embedder(root / "gpt-2")
    for name in NAMES:
        shutil.copytree(root / "llama", root / name)
    config = root / "plain/config.json"
    write_json(config, read_json(config) | {"_name_or_path": "some-org/other-name-v2"})
    for family, name in FAMILIES.items():
        folder = shutil.copytree(root / name, root / f"as-{family}")
        sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8, head_dim=4)
        sizes |= dict(num_key_value_heads=8, vocab_size=read_json(folder / "config.json")["vocab_size"])
        if family == "gemma3_text":
            sizes["query_pre_attn_scalar"] = sizes["head_dim"]
        randomised(AutoConfig.for_model(family, **sizes)).save_pretrained(folder)
    names = ["llama-bpe", "qwen2", "gpt-2", "llama", "llama-listed", *NAMES]
    convert(*(root / name for name in names), *root.glob("as-*"))
    return root


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "gpt-2"])
def test_byte_level_keys_equal_the_converters(folders, name):
    assert against_converter(folders / name) == {PRE: (name, "unknown")}


@pytest.mark.parametrize("name", ["llama", "llama-listed", *NAMES])
def test_sentencepiece_and_general_keys_equal_the_converters(folders, name):
    assert against_converter(folders / name) == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_keys_equal_the_converters(folders, family):
    folder = folders / f"as-{family}"
    ours, theirs = keys(export(folder)[0]), keys(f"{folder}.theirs.gguf")
    assert differences(ours, theirs) == ({PRE: ("qwen2", "unknown")} if FAMILIES[family] == "qwen2" else {})


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_added_tokens_and_templates_go_there_and_back(folders, name):
    file, back = assert_same_ids_there_and_back(folders / name, BYTE_LEVEL_TEXT + "<only_here>")
    assert_same_keys_again(file, back)
    original, rebuilt = (AutoTokenizer.from_pretrained(folder) for folder in (folders / name, back))
    assert list(original.chat_template.values()) and rebuilt.special_tokens_map == original.special_tokens_map
    assert sorted(rebuilt.chat_template.values()) == sorted(original.chat_template.values())
    ids = original.encode(BYTE_LEVEL_TEXT)
    assert rebuilt.decode(ids) == original.decode(ids)


def test_a_token_that_ends_each_text_comes_back(folders):
    # llama-tokenize adds no EOS unless it adds a BOS too, so only the way back is run.
    back = read_back(export(folders / "gpt-2")[0])
    assert transformers_ids(back, BYTE_LEVEL_TEXT) == transformers_ids(folders / "gpt-2", BYTE_LEVEL_TEXT)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_each_definition_splits_as_llama_cpp_does_under_its_name(tmp_path, name):
    row = DEFINITIONS[name]
    folder = tiny.save(tiny.byte_level(row["steps"], "ignoring_merges" in row), tmp_path / "model")
    text = text_for(name)
    file, back = assert_same_ids_there_and_back(folder, text)
    assert_same_keys_again(file, back)
    # The text and the vocabulary must be able to show a wrong name.
    file, warnings = export(folder, "--pre-tokenizer", "smollm" if name == "gpt-2" else "gpt-2")
    assert "may give other token ids" in warnings[0]
    assert llama_ids(file, text) != transformers_ids(folder, text)


def test_a_split_that_keeps_its_matches_is_recognised(tmp_path):
    tokenizer = tiny.byte_level(DEFINITIONS["llama-bpe"]["steps"], behavior="removed", invert=True)
    assert_same_ids_there_and_back(tiny.save(tokenizer, tmp_path / "model"), BYTE_LEVEL_TEXT)


def test_the_table_has_every_name_that_the_converter_writes():
    written = re.findall(r'res = "([^"]+)"', (llama_cpp.source() / "conversion/base.py").read_text())
    defined = [name for row in TABLE["definitions"] for name in row.get("names", []) + row.get("ignoring_merges", [])]
    # These three are WordPiece.
    assert set(written) - set(defined + TABLE["other_names"]) == {"bert-bge", "bert-bge-large", "jina-v2-en"}


@pytest.mark.parametrize("form", ["json", "both", "listed"])
@pytest.mark.parametrize("manner", SPECIAL)
def test_sentencepiece_gives_transformers_ids(folders, manner, form):
    file, back = assert_same_ids_there_and_back(folders / f"{manner}-{form}", hard_text(*SPECIAL[manner]))
    assert_same_keys_again(file, back)
    # llama.cpp prints nothing for a control token, so spaces must be none.
    _, texts = keys(file)["tokenizer.ggml.tokens"]
    _, kinds = keys(file)["tokenizer.ggml.token_type"]
    spaces = {kind for text, kind in zip(texts, kinds, strict=True) if not text.strip(" \u2581")}
    assert spaces and gguf.TokenType.CONTROL not in spaces


@pytest.mark.parametrize("manner", SPECIAL)
def test_a_lone_tokenizer_model_gives_sentencepieces_ids(folders, manner):
    expected = read_json(folders / manner / "ids.json")
    assert_same_ids_there_and_back(folders / manner, hard_text("<table>"), expected)


def test_a_space_only_before_the_first_word_is_warned_of(folders):
    folder = folders / "metaspace"
    file, warnings = export(folder)
    assert len(warnings) == 1 and "prepend_scheme" in warnings[0]
    assert llama_ids(file, hard_text()) == transformers_ids(folder, hard_text())
    assert llama_ids(file, "<s>a") != transformers_ids(folder, "<s>a")
    text = hard_text(*SPECIAL["llama"])
    assert transformers_ids(read_back(file), text) == transformers_ids(folder, text)


@pytest.mark.parametrize("name, cause", [("unigram", "Unigram"), ("nfkc", "nmt_nfkc")])
def test_sentencepiece_that_llama_cpp_would_not_reproduce_is_refused(folders, name, cause):
    command = [os.environ["CKPTFORGE"], "cast", folders / name, folders / "refused.gguf", "--dtype", "f16"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr
    file, warnings = export(folders / name, "--pre-tokenizer", "default")
    assert cause in warnings[0]
    assert llama_ids(file, hard_text("<table>")) != read_json(folders / name / "ids.json")


REAL_FILES = {
    SMOLLM: ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "README.md"],
    GRANITE: ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "added_tokens.json", "README.md"],
    "openai-community/gpt2": ["tokenizer.json", "tokenizer_config.json", "README.md"],
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_tokenizers_give_the_ids_of_their_files(tmp_path, name):
    folder = with_real_tokenizer(name, tmp_path / "model", REAL_FILES[name])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = hard_text(*(token.content for token in tokenizer.get_added_tokens_decoder().values()))
    assert_same_ids_there_and_back(folder, text, tokenizer.encode(text).ids)
    # transformers 5 loads SmolLM2's as GPT-2's, without the step that splits digits.
    if name == SMOLLM:
        text = "".join(character for character in text if not character.isnumeric())
    assert transformers_ids(folder, text) == tokenizer.encode(text).ids


@pytest.mark.slow
def test_real_keys_equal_the_converters(tmp_path):
    smollm = with_real_tokenizer(SMOLLM, tmp_path / Path(SMOLLM).name, REAL_FILES[SMOLLM])
    granite = with_real_tokenizer(GRANITE, tmp_path / Path(GRANITE).name, REAL_FILES[GRANITE])
    convert(smollm, granite)
    assert against_converter(smollm) == {}
    # Granite does not split digits, but the converter's probe text cannot show that.
    assert against_converter(granite) == {PRE: ("gpt-2", "refact")}
    assert llama_ids(tmp_path / f"{granite.name}.theirs.gguf", "a  1") != transformers_ids(granite, "a  1")


@pytest.mark.slow
@pytest.mark.parametrize("first_name", DEFINITIONS)
def test_every_name_of_a_definition_splits_alike(tmp_path, first_name):
    row = DEFINITIONS[first_name]
    library = (llama_cpp.programs().parent / "lib/libllama.so").read_bytes()
    for field, ignore_merges in [("names", False), ("ignoring_merges", True)]:
        folder = tiny.save(tiny.byte_level(row["steps"], ignore_merges), tmp_path / field)
        expected = transformers_ids(folder, text_for(first_name))
        # The programs are older than the source. They lack some of its names, and split `pixtral` as Llama 3.
        for name in (name for name in row.get(field, []) if name.encode() + b"\0" in library and name != "pixtral"):
            file, warnings = export(folder, "--pre-tokenizer", name)
            assert (name, warnings, llama_ids(file, text_for(first_name))) == (name, [], expected)


def with_vocabulary(vocabulary, tmp_path):
    """A tiny Llama's GGUF with the tokenizer of one of llama.cpp's files that hold nothing else."""
    theirs = keys(vocabulary)
    bare, _ = export(tiny.llama(tmp_path / "bare", len(theirs["tokenizer.ggml.tokens"][1])), "--pre-tokenizer", "none")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for name, (types, value) in (keys(bare, "llama.") | theirs).items():
        writer.add_key_value(name, value, *types)
    for tensor in gguf.GGUFReader(bare).tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf", theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "deepseek-coder", "starcoder", "mpt", "llama-spm"])
def test_llama_cpps_vocabularies_come_back_and_give_its_test_vectors(tmp_path, name):
    vocabulary = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    file, theirs = with_vocabulary(vocabulary, tmp_path)
    back = read_back(file)
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    vectors = [list(map(int, line.split())) for line in vocabulary.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(back)
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False) for text in texts] == vectors

    again, _ = export(back)
    assert llama_ids(again, hard_text()) == tokenizer.encode(hard_text())
    ours = keys(again)
    changed = differences({key: ours.get(key) for key in theirs}, theirs)
    # This file is older than the rule that a token shaped like `<|User|>` is a control token.
    assert list(changed) == (["tokenizer.ggml.token_type"] if name == "deepseek-coder" else [])
    # Without its tokenizer.model, the scores come from the merges.
    if name == "llama-spm":
        (back / "tokenizer.model").unlink()
        text = hard_text() + "".join(f"{' ' * count}x" for count in range(70))
        assert llama_ids(export(back)[0], text) == tokenizer.encode(text)
