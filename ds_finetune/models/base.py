"""The pretrained model that a run starts from, known without loading its weights."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from ds_finetune.errors import InputError
from ds_finetune.models.files import ModelFiles
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.vocabulary import Vocabulary

SUPPORTED = "Use distilgpt2, gpt2, gpt2-medium, gpt2-large, gpt2-xl, nferruz/ProtGPT2, or a fine-tune of one."


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    config: dict[str, Any]
    shape: ModelShape
    vocabulary: Vocabulary

    @classmethod
    def open(cls, name: str) -> Self:
        files = ModelFiles(name)
        config = files.read_json("config.json")
        if config is None:
            raise InputError(f"--model {name} has no config.json.\n{SUPPORTED}")
        if config.get("model_type") != "gpt2":
            raise InputError(
                f"--model {name} has the architecture {config.get('model_type', 'unknown')!r}, "
                f"and only GPT-2's is supported.\n{SUPPORTED}"
            )
        if config.get("add_cross_attention") or config.get("quantization_config"):
            raise InputError(f"--model {name} is quantised or has cross-attention.\n{SUPPORTED}")
        try:
            shape = ModelShape.from_config(config)
        except (ValidationError, TypeError):
            raise InputError(
                f"--model {name}: a dimension in config.json is not a positive whole number.\n"
                "Copy or download the model again."
            ) from None
        return cls(files, config, shape, Vocabulary.open(files, config))

    @property
    def default_block_size(self) -> int:
        # ProtGPT2 was pretrained on blocks of 512.
        return min(512 if self.vocabulary.is_for_proteins else 1024, self.shape.num_positions)
