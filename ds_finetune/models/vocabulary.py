"""A model's tokenizer, read with `tokenizers` alone because transformers takes seconds to import."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ds_finetune.errors import InputError
from ds_finetune.models.files import ModelFiles

END_OF_TEXT = "<|endoftext|>"
SEPARATOR_TOKEN = "<sep>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    start_id: int
    end_id: int

    def __post_init__(self) -> None:
        # Special tokens are placed by id. Typed inside the user's text, they stay text.
        self.tokenizer.encode_special_tokens = True
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    @classmethod
    def open(cls, files: ModelFiles, config: dict[str, Any]) -> Self:
        tokenizer = _load_tokenizer(files)
        named = (files.read_json("special_tokens_map.json") or {}) | (files.read_json("tokenizer_config.json") or {})

        def token_id(role: str) -> int | None:
            # Names come first, since many configs keep GPT-2's id 50256 beside a vocabulary of their own.
            token = named.get(f"{role}_token") or END_OF_TEXT
            found: int | None = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
            stated = config.get(f"{role}_token_id")
            if found is None and isinstance(stated, int) and 0 <= stated < tokenizer.get_vocab_size():
                return stated
            return found

        start_id, end_id = token_id("bos"), token_id("eos")
        if end_id is None:
            raise InputError(
                f"--model {files.name}: the tokenizer has no end token.\n"
                "Name it as eos_token in the model's tokenizer_config.json."
            )
        start_id = end_id if start_id is None else start_id
        tokenizer.add_special_tokens([_special(str(tokenizer.id_to_token(id_))) for id_ in (start_id, end_id)])
        return cls(tokenizer, start_id, end_id)

    def with_separator_token(self) -> Self:
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.add_special_tokens([_special(SEPARATOR_TOKEN)])
        return replace(self, tokenizer=tokenizer)

    def special_id(self, token: str) -> int | None:
        return self._special_ids.get(token)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def count_residues(self, ids: Iterable[int]) -> int:
        return len("".join(self.tokenizer.decode([int(id_) for id_ in ids], skip_special_tokens=True).split()))

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {entry.content: id_ for id_, entry in self.tokenizer.get_added_tokens_decoder().items() if entry.special}

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.start_id} {self.end_id} {self.tokenizer.to_str()}".encode()).hexdigest()

    @cached_property
    def is_for_proteins(self) -> bool:
        """Recognises ProtGPT2 under any name: its merged tokens are runs of capital residue letters."""
        merged = [token for token in self.tokenizer.get_vocab() if len(token) > 1]
        return len(merged) > 100 and sum(token.isupper() for token in merged) > 0.9 * len(merged)

    def save(self, folder: Path, *, num_positions: int) -> None:
        end_token = self.tokenizer.id_to_token(self.end_id)
        settings = {
            # This class takes tokenizer.json as it is, so the export tokenises as the training did.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.tokenizer.id_to_token(self.start_id),
            "eos_token": end_token,
            "pad_token": end_token,
            "model_max_length": num_positions,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        if self.special_id(SEPARATOR_TOKEN) is not None:
            settings["sep_token"] = SEPARATOR_TOKEN
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _special(token: str) -> AddedToken:
    return AddedToken(token, special=True, normalized=False)


def _load_tokenizer(files: ModelFiles) -> Tokenizer:
    whole = files.find("tokenizer.json")
    parts = [] if whole else [files.find("vocab.json"), files.find("merges.txt")]
    if not all(parts):
        raise InputError(
            f"--model {files.name} has no tokenizer.\n"
            "Copy tokenizer.json, or vocab.json and merges.txt, from the model that it was made from."
        )
    added = {} if whole else files.read_json("added_tokens.json") or {}
    try:
        if whole:
            return Tokenizer.from_file(str(whole))
        tokenizer = Tokenizer(models.BPE.from_file(*map(str, parts)))
    except Exception as error:  # the only class that `tokenizers` raises
        raise InputError(
            f"--model {files.name}: the tokenizer cannot be read: {error}.\nCopy or download the model again."
        ) from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_special(token) for token in sorted(added, key=added.__getitem__)])
    return tokenizer
