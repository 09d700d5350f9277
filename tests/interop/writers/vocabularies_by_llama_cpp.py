"""Runs llama.cpp's converter, which is the first argument, on each other. It writes FOLDER.theirs.gguf."""

import importlib
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
converter = importlib.import_module("convert_hf_to_gguf")
text_model = importlib.import_module("conversion.base").TextModel
name_by_hash = text_model.get_vocab_base_pre


def name_or_unknown(model, tokenizer):
    """The converter knows a pre-tokenizer by a hash of ids, so it cannot name that of a vocabulary trained here."""
    try:
        return name_by_hash(model, tokenizer)
    except NotImplementedError:
        return "unknown"


text_model.get_vocab_base_pre = name_or_unknown
for folder in folders:
    sys.argv[1:] = [str(folder), "--outfile", f"{folder}.theirs.gguf", "--outtype", "f16"]
    converter.main()
