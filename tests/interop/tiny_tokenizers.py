"""Small tokenizers of each kind, each in a folder with a tiny Llama, and text that is hard for them."""

from pathlib import Path

import tomllib
import torch
from safetensors.torch import save_file
from support import write_json
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).parents[2]
TABLE = tomllib.loads((ROOT / "mappings/gguf/pre_tokenizers.toml").read_text())

PLAIN_TEXT = (
    "Hello, world!  Two spaces,   three,    four\tand a tab\t\t.\n\nNew lines\n \n  \r\n\r\n    indented = f(x)[0];\n"
    f"a{' ' * 7}b{' ' * 12}c{' ' * 30}d\n\n\n\n\n"
    "I'm sure they've said it's DON'T, WE'LL, y'all'd 'quoted' CamelCaseWords snake_case a/b/\n/c ...!?\n\n"
    "1 12 123 1234 12345678 3.14159 1,000,000 a1b22c333  7   42 \u0663\u0664\u0665 \u00bd x\u00b2 "
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u3053\u3093\u306b\u3061\u306f \u30ab\u30bf\u30ab\u30ca \ud55c\uad6d\uc5b4 "
    "\u043f\u0440\u0438\u0432\u0435\u0442 caf\u00e9 na\u00efve q\u0323\u0307x \u0928\u092e\u0938\u094d\u0924\u0947 "
    "\u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \U0001f999\U0001f680 \U0001f636\u200d\U0001f32b\ufe0f \u2705\u00a0end  "
)
# No tokenizer is trained on these characters, so they fall back to bytes.
RARE_TEXT = "\U00013000\u16a0 z\u2603"
CORPUS = [PLAIN_TEXT] * 3 + (ROOT / "LICENSE-APACHE").read_text().split("\n\n")


def hard_text(*tokens):
    """The text, with each of `tokens` between words, between spaces and twice in a row."""
    return PLAIN_TEXT + RARE_TEXT + "".join(f"a{token}b {token} c\n{token}{token}\n" for token in tokens) + " "


def llama(folder, vocab_size, **config):
    """A one-layer Llama. Its weights are zeros, since only its tokenizer is run."""
    folder.mkdir(exist_ok=True)
    width = 32
    layer = "model.layers.0."
    shapes = {"model.embed_tokens": [vocab_size, width], "model.norm": [width]}
    shapes |= {f"{layer}{name}_layernorm": [width] for name in ("input", "post_attention")}
    shapes |= {f"{layer}self_attn.{name}_proj": [width, width] for name in "qkvo"}
    shapes |= {f"{layer}mlp.{name}_proj": [width, width] for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    sizes = dict(
        model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=vocab_size, hidden_size=width,
        intermediate_size=width, num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=64,
        tie_word_embeddings=True,
    )  # fmt: skip
    write_json(folder / "config.json", sizes | config)
    return folder


def pre_tokenizer(steps, **split):
    """The pre-tokenizer for the `steps` of a definition in the table."""
    split = dict(behavior="isolated") | split
    digits = pre_tokenizers.Digits(individual_digits=True)
    splits = [
        digits if step == "digits" else pre_tokenizers.Split(Regex(step["regex"]), **split)
        for step in steps
        if step != "byte-level"
    ]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="byte-level" in steps)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def byte_level(steps, ignore_merges=False, **split):
    """It is trained on text that is not split, so its merges cross any boundary that a wrong split would miss."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizer([])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer(steps, **split)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "[sep]"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "<|tool|>", "two words")])
    return tokenizer


BYTE_LEVEL_TEXT = hard_text("<s>", "</s>", "<think>", "<|tool|>", "two words")


def save(tokenizer, folder, **settings):
    """Saves `tokenizer` with a Llama that has five spare rows."""
    llama(folder, tokenizer.get_vocab_size() + 5)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    write_json(folder / "tokenizer_config.json", defaults | settings)
    return folder
