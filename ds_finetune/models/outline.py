"""As much of a model as planning needs, which is its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from ds_finetune.errors import InputError
from ds_finetune.models.files import ModelFiles
from ds_finetune.models.known import known_model
from ds_finetune.models.shape import ModelShape

SUPPORTED = "Use distilgpt2, gpt2, gpt2-medium, gpt2-large, gpt2-xl, nferruz/ProtGPT2, or a fine-tune of one."
DROPOUT_KEYS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")


@dataclass(frozen=True)
class Outline:
    name: str
    config: dict[str, Any]
    is_for_proteins: bool = False

    def __post_init__(self) -> None:
        if self.config.get("model_type") != "gpt2":
            raise InputError(
                f"--model {self.name} has the architecture {self.config.get('model_type', 'unknown')!r}, "
                f"and only GPT-2's is supported.\n{SUPPORTED}"
            )
        if self.config.get("add_cross_attention") or self.config.get("quantization_config"):
            raise InputError(f"--model {self.name} is quantised or has cross-attention.\n{SUPPORTED}")
        try:
            ModelShape.from_config(self.config)
        except (ValidationError, TypeError):
            raise InputError(
                f"--model {self.name}: a dimension in config.json is not a positive whole number.\n"
                "Copy or download the model again."
            ) from None

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        config = files.read_json("config.json")
        if config is None:
            raise InputError(f"--model {files.name} has no config.json.\n{SUPPORTED}")
        return cls(files.name, config)

    @classmethod
    def find(cls, name: str) -> Self:
        """From a usual name without any download, from a config.json, or from a folder or the hub."""
        path = Path(name).expanduser()
        if path.is_file():
            return cls(name, ModelFiles(str(path.absolute().parent)).read_json(path.name) or {})
        if not path.is_dir() and (known := known_model(name)):
            return cls(
                known.hub_name if known.is_for_proteins else known.short_name, known.config, known.is_for_proteins
            )
        from ds_finetune.models.vocabulary import Vocabulary  # late, because the usual names need no tokenizer

        files = ModelFiles(name)
        config = cls.read(files).config
        has_tokenizer = files.find("tokenizer.json") or files.find("merges.txt")
        return cls(name, config, bool(has_tokenizer) and Vocabulary.open(files, config).is_for_proteins)

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.config)

    def has_dropout(self, given: float | None) -> bool:
        return any(self.config.get(key, 0.1) for key in DROPOUT_KEYS) if given is None else given > 0

    def block_size(self, given: int | None) -> int:
        num_positions = self.shape.num_positions
        if given and given > num_positions:
            raise InputError(
                f"--block-size {given} is more than the model's {num_positions} positions.\n"
                f"Use {num_positions} or less."
            )
        return given or min(512 if self.is_for_proteins else 1024, num_positions)  # ProtGPT2 was pretrained on 512
