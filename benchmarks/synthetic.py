"""Models with random weights, for measurements and tests that need no download."""

import itertools
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

END_ID = 256
SHAPES = {
    # No size here divides by 2 and by 3, so that shards are uneven.
    "tiny": {"n_layer": 3, "n_embd": 28, "n_head": 2, "n_positions": 64, "vocab_size": END_ID + 1},
    "small": {"n_layer": 6, "n_embd": 256, "n_head": 4, "n_positions": 1024, "vocab_size": 16001},
    "82M": {"n_layer": 6, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257},
    "124M": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257},
    "355M": {"n_layer": 24, "n_embd": 1024, "n_head": 16, "n_positions": 1024, "vocab_size": 50257},
    "774M": {"n_layer": 36, "n_embd": 1280, "n_head": 20, "n_positions": 1024, "vocab_size": 50257},
    "1.5B": {"n_layer": 48, "n_embd": 1600, "n_head": 25, "n_positions": 1024, "vocab_size": 50257},
}


def gpt2_config(shape: str, **changes) -> GPT2Config:
    return GPT2Config(**SHAPES[shape] | changes, bos_token_id=END_ID, eos_token_id=END_ID)


def byte_tokenizer() -> Tokenizer:
    """GPT-2's scheme without its merges: one token a byte, and the end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def protein_tokenizer() -> Tokenizer:
    """As ProtGPT2's is, in small: the bytes, the end token, and every pair of residues."""
    pairs = list(itertools.product("ACDEFGHIKLMNPQRSTVWY", repeat=2))
    vocabulary = byte_tokenizer().get_vocab() | {a + b: END_ID + 1 + index for index, (a, b) in enumerate(pairs)}
    tokenizer = byte_tokenizer()
    tokenizer.model = models.BPE(vocabulary, pairs)
    return tokenizer


def write_random_model(folder: Path, shape: str, tokenizer: Tokenizer | None = None, **changes) -> Path:
    if tokenizer:
        changes["vocab_size"] = tokenizer.get_vocab_size()
    torch.manual_seed(0)
    model = GPT2LMHeadModel(gpt2_config(shape, **changes))
    with torch.no_grad():
        # Fresh biases and norms are all 0 or 1, which would hide a mix-up among them.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder
