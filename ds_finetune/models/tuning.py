"""Which parameters are trained, and what a trained model expects to be given."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from ds_finetune.config import RunConfig
from ds_finetune.errors import InputError
from ds_finetune.models.shape import ModelShape

LORA_SCALE = 2  # alpha over the rank
LORA_TARGETS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
# With frozen embeddings, an added token's row is learned as a change to its first value.
NEW_TOKEN_CHANGE = "new_token_change"
FORMAT_FILE = "ds_finetune.json"
KNOWN_SEQUENCES_FILE = "training_sequences.bin"


class Tuning(BaseModel):
    model_config = ConfigDict(frozen=True)

    frozen_layers: int = 0  # the first ones
    frozen_embeddings: bool = False
    lora_rank: int = 0
    new_token_id: int | None = None  # only where the embeddings are frozen

    @classmethod
    def of(cls, config: RunConfig, shape: ModelShape, new_token_id: int | None = None) -> Self:
        most_layers = shape.num_layers - bool(config.lora_rank)
        if config.freeze_layers > most_layers:
            raise InputError(
                f"--freeze-layers is {config.freeze_layers}, and the model has {shape.num_layers} layers.\n"
                f"Use {most_layers} or less."
            )
        frozen_embeddings = config.freeze_embeddings or bool(config.lora_rank)
        return cls(
            frozen_layers=config.freeze_layers,
            frozen_embeddings=frozen_embeddings,
            lora_rank=config.lora_rank or 0,
            new_token_id=new_token_id if frozen_embeddings else None,
        )

    @property
    def num_forward_only_layers(self) -> int:
        """The backward pass stops above the frozen layers, unless something below them is trained."""
        return self.frozen_layers if self.frozen_embeddings and self.new_token_id is None else 0

    @property
    def is_partial(self) -> bool:
        """Whether the pretrained weights are needed beside a checkpoint."""
        return bool(self.frozen_layers or self.frozen_embeddings)

    def trains(self, name: str) -> bool:
        """Of the pretrained model's own parameters."""
        if self.lora_rank:
            return False
        if name.startswith("transformer.h."):
            return int(name.split(".")[2]) >= self.frozen_layers
        return name.startswith("transformer.ln_f.") or not self.frozen_embeddings

    def trained_shapes(self, shape: ModelShape) -> dict[str, tuple[int, ...]]:
        """By name, in the model's order."""
        pretrained = shape.parameter_shapes()
        shapes = {NEW_TOKEN_CHANGE: (shape.width,)} if self.new_token_id is not None else {}
        trained: dict[str, tuple[int, ...]] = shapes | {
            name: size for name, size in pretrained.items() if self.trains(name)
        }
        for layer in range(self.frozen_layers, shape.num_layers) if self.lora_rank else ():
            for target in (f"transformer.h.{layer}.{name}" for name in LORA_TARGETS):
                num_inputs, num_outputs = pretrained[f"{target}.weight"]
                trained[f"{target}.lora_A.weight"] = (self.lora_rank, num_inputs)
                trained[f"{target}.lora_B.weight"] = (num_outputs, self.lora_rank)
        return trained


class DataFormat(BaseModel):
    """`ds_finetune.json`, beside a model."""

    format_version: int = 1
    kind: Literal["text", "pairs", "proteins"] = "text"
    separator: str = "<sep>"
    block_size: int | None = None
    fields: dict[str, str] = {}  # the settings that named them, where they were named

    def save(self, folder: Path) -> None:
        (folder / FORMAT_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
