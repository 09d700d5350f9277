"""Trains SentencePiece models, and saves each in the forms that the Hub has, in folders beneath the argument."""

import shutil
import sys
from pathlib import Path

import sentencepiece
import transformers
from support import read_json, write_json
from tiny_tokenizers import CORPUS, hard_text, llama

SIZE = 900
MARK = "\u2581"
LLAMA = dict(
    model_type="bpe", vocab_size=SIZE, byte_fallback=True, normalization_rule_name="identity", split_digits=True,
    remove_extra_whitespaces=False, allow_whitespace_only_pieces=True, minloglevel=2,
)  # fmt: skip
GEMMA_SYMBOLS = ["<mask>", "<start_of_turn>", "<table>", "\n", "\n\n", *(MARK * count for count in range(2, 32))]
GEMMA = LLAMA | dict(
    add_dummy_prefix=False, user_defined_symbols=GEMMA_SYMBOLS, pad_id=0, eos_id=1, bos_id=2, unk_id=3,
    bos_piece="<bos>", eos_piece="<eos>",
)  # fmt: skip


def train(folder, options, **settings):
    """A folder with only tokenizer.model, and the ids that SentencePiece itself gives."""
    llama(folder, SIZE + 8)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=file, **options)
    processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    write_json(folder / "ids.json", processor.encode(hard_text("<table>"), add_bos=True))
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def save_forms(source, tokenizer, edit=lambda description: None, **settings):
    """Saves `tokenizer` as transformers 5 does, alone and beside the tokenizer.model, and as transformers 4 did."""
    only_json, both, listed = (source.with_name(f"{source.name}-{form}") for form in ("json", "both", "listed"))
    tokenizer.save_pretrained(llama(only_json, SIZE + 8))
    (only_json / "tokenizer.model").unlink(missing_ok=True)
    description = read_json(only_json / "tokenizer.json")
    edit(description)
    write_json(only_json / "tokenizer.json", description)
    settings = read_json(only_json / "tokenizer_config.json") | settings
    write_json(only_json / "tokenizer_config.json", settings)

    shutil.copytree(only_json, both)
    shutil.copy(source / "tokenizer.model", both)
    shutil.copytree(both, listed)
    added = {token.pop("id"): token for token in description["added_tokens"]}
    write_json(listed / "tokenizer_config.json", settings | {"added_tokens_decoder": added})


def as_llama_2(description):
    """Llama 2's file marks spaces in its normalizer, and so puts one after each special token, as llama.cpp does."""
    steps = [{"type": "Prepend", "prepend": MARK}, {"type": "Replace", "pattern": {"String": " "}, "content": MARK}]
    description.update(normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None)


def main(root):
    source = train(root / "llama", LLAMA, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens(transformers.AddedToken("<table>", normalized=False))
    tokenizer.save_pretrained(llama(root / "metaspace", SIZE + 8))
    save_forms(source, tokenizer, as_llama_2, tokenizer_class="PreTrainedTokenizerFast")

    source = train(root / "gemma", GEMMA, tokenizer_class="GemmaTokenizer", add_bos_token=True)
    save_forms(source, transformers.AutoTokenizer.from_pretrained(source))

    train(root / "unigram", LLAMA | dict(model_type="unigram", hard_vocab_limit=False))
    train(root / "nfkc", LLAMA | dict(normalization_rule_name="nmt_nfkc"))


main(Path(sys.argv[1]))
