"""What the user asks for. Each field is a flag, a key of `--config` and an argument of the Python API."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
)

from ds_finetune.units import MIB

DEFAULT_RUNS_FOLDER = Path("runs")
LORA_LEARNING_RATE = 2e-4

Precision = Literal["fp32", "fp16", "bf16"]
Offload = Literal["none", "optimizer", "all"]
ScheduleName = Literal["constant", "linear", "cosine"]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def _size_bytes(value: object) -> int:
    text = re.sub(r"(?i)(?<=[\d ][KMGT])$", "iB", str(value))  # as in Slurm's 64G
    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        size_bytes = 0
    if size_bytes < MIB:
        raise ValueError("should be a size with its unit, such as 11GiB")
    return size_bytes


SizeBytes = Annotated[int, BeforeValidator(_size_bytes)]


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelSettings(_Settings):
    """Model"""

    model: str | None = _setting(None, "a GPT-2-architecture model: hub name or folder", min_length=1)
    dropout: float | None = _setting(None, "dropout rate (default: the model's own)", ge=0, lt=1)
    freeze_layers: int = _setting(0, "how many of the first layers to leave as they are", ge=0)
    freeze_embeddings: bool = _setting(False, "leave the token and position embeddings as they are")
    lora_rank: int | None = _setting(None, "train LoRA adapters of this rank instead of the weights", ge=1)

    @field_validator("model", mode="before")
    @classmethod
    def _accept_path(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value


class DataSettings(_Settings):
    """Data"""

    train_file: tuple[UserPath, ...] = _setting((), "text, JSON(L), CSV, Parquet or FASTA files, or folders of them")
    dataset: str | None = _setting(None, "a `datasets` set instead of files: hub name or saved folder")
    dataset_config: str | None = _setting(None, "which part of a hub set that has several")
    validation_file: UserPath | None = _setting(None, "held-out data (default: a split of the training data)")
    validation_fraction: float | None = _setting(
        None, "share of the data to hold out, 0 for none (default: 0.05, at most 500,000 tokens)", ge=0, lt=1
    )
    block_size: int | None = _setting(None, "tokens in a row (default: 1024, or 512 for ProtGPT2)", ge=2)
    text_field: str | None = _setting(None, "the field that holds a record's text")
    prompt_field: str | None = _setting(None, "the field that holds a record's prompt")
    response_field: str | None = _setting(None, "the field that holds a record's response")
    separator: str = _setting("<sep>", "what stands between a prompt and its response")
    too_long: Literal["error", "drop", "truncate"] = _setting(
        "error", "what to do with a prompt and response that do not fit a row"
    )
    encoding: str | None = _setting(None, "the files' encoding (default: detected)")
    skip_bad_rows: bool = _setting(False, "leave out records that cannot be read, and count them")
    cache_dir: UserPath | None = _setting(None, "where tokens are cached (default: ~/.cache/ds-finetune)")
    seed: int = _setting(42, "decides the held-out split, the data order and dropout", ge=0)

    @field_validator("train_file", mode="before")
    @classmethod
    def _accept_one_file(cls, value: object) -> object:
        return (value,) if isinstance(value, str | Path) else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("should be a known encoding, such as utf-8, utf-16 or cp1252") from None
        return name


class LearningSettings(_Settings):
    """Learning"""

    global_batch_size: int = _setting(8, "rows in an update, over all GPUs", ge=1)
    epochs: float = _setting(3, "passes over the data", gt=0)
    max_steps: int | None = _setting(None, "number of updates; wins over --epochs", ge=1)
    learning_rate: float = _setting(5e-5, "the peak learning rate, 2e-4 with LoRA", gt=0)
    lr_schedule: ScheduleName = _setting("linear", "how the rate falls after the warm-up")
    warmup_steps: int | None = _setting(
        None, "updates of linear warm-up (default: 3% of the updates, or none at a constant rate)", ge=0
    )
    warmup_fraction: float | None = _setting(None, "the warm-up as a share of the updates", ge=0, le=1)
    weight_decay: float = _setting(0.0, "AdamW's decay; never applied to biases and norms", ge=0)
    max_grad_norm: float = _setting(1.0, "clip the gradient to this norm; 0 turns clipping off", ge=0)
    adam_beta1: float = _setting(0.9, "AdamW's first beta", ge=0, lt=1)
    adam_beta2: float = _setting(0.999, "AdamW's second beta", ge=0, lt=1)
    adam_epsilon: float = _setting(1e-8, "AdamW's epsilon", gt=0)


class PlanSettings(_Settings):
    """Plan (each is chosen for you unless given)"""

    ds: UserPath | None = _setting(None, "a DeepSpeed JSON file; its concrete values are kept")
    zero_stage: int | None = _setting(None, "the ZeRO stage, 0 to 3", ge=0, le=3)
    offload: Offload | None = _setting(None, "what lives in host memory; `all` adds the weights (stage 3)")
    precision: Precision | None = _setting(None, "the number format of weights and activations")
    micro_batch_size: int | None = _setting(None, "rows that one GPU takes at a time", ge=1)
    activation_checkpointing: Literal["none", "all"] | int | None = _setting(
        None, "layers to recompute instead of keeping in memory: none, all or a number"
    )

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _check_layers(cls, value: object) -> object:
        if value is None or re.fullmatch(r"none|all|\d+", str(value)):
            return value
        raise ValueError("should be none, all or a number of layers")


class HardwareSettings(_Settings):
    """Hardware (detected unless given)"""

    gpus: int | None = _setting(None, "GPUs on a node, or processes where there is none (default: all)", ge=1)
    nodes: int | None = _setting(None, "machines (default: 1)", ge=1)
    gpu: str | None = _setting(None, "the card to plan for, such as v100-16gb, t4 or 2080ti")
    gpu_memory: SizeBytes | None = _setting(None, "memory of each GPU, such as 11GiB; in training, a hard cap")
    host_memory: SizeBytes | None = _setting(None, "RAM of a node, such as 64GiB")


class OutputSettings(_Settings):
    """Run"""

    output_dir: UserPath | None = _setting(None, "the run folder (default: a new one under runs/)")
    overwrite_output_dir: bool = _setting(False, "start afresh, replacing any run or model in the folder")
    eval_every: int | None = _setting(None, "updates between evaluations (default: about ten a run)", ge=1)
    sample_prompt: tuple[str, ...] = _setting((), "show what the model makes of this as it learns; repeatable")
    sample_every: int | None = _setting(None, "updates between samples (default: as --eval-every)", ge=1)
    track: tuple[Literal["tensorboard", "wandb"], ...] = _setting((), "also send the metrics there; repeatable")
    save_every: int | None = _setting(None, "also save a checkpoint after this many updates", ge=1)
    save_minutes: float = _setting(15.0, "minutes between checkpoints; 0 turns the clock off", ge=0)
    keep_checkpoints: int = _setting(2, "how many of the last checkpoints to keep, beside the best", ge=1)
    remote: str | None = _setting(None, "mirror the run to s3://..., gs://... or a mounted folder")
    max_minutes: float | None = _setting(None, "save and stop after this long", gt=0)
    stall_minutes: float = _setting(30.0, "how long the ranks, or the final mirror, may make no progress", gt=0)
    max_restarts: int = _setting(5, "how often to restart after a crash, a stall or a lack of memory", ge=0)
    compile: bool = _setting(False, "fuse each layer's kernels with torch.compile; needs a compiler and stage 0 to 2")
    ignore_estimate: bool = _setting(False, "train even if the estimate says that it does not fit")

    @field_validator("sample_prompt", "track", mode="before")
    @classmethod
    def _accept_one(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value


class SamplingSettings(_Settings):
    """Sampling (the defaults suit the kind of model)"""

    num_samples: int | None = _setting(None, "samples for each prompt (default: 1, or 10 proteins)", ge=1)
    max_new_tokens: int | None = _setting(None, "the most tokens in a sample", ge=1)
    top_k: int | None = _setting(None, "choose among this many likeliest tokens; 0 for all", ge=0)
    top_p: float | None = _setting(None, "choose among the likeliest tokens that make up this share", gt=0, le=1)
    temperature: float | None = _setting(None, "lower is safer; 0 always takes the likeliest token", ge=0)
    final_temperature: float | None = _setting(None, "move the temperature to this by the token limit", ge=0)
    repetition_penalty: float | None = _setting(None, "above 1, tokens that have come up are less likely", gt=0)


class DesignSettings(_Settings):
    """Proteins"""

    candidates: int | None = _setting(None, "how many to sample and rank (default: 3 to 30 for each, as needed)", ge=1)
    min_residues: int = _setting(30, "the shortest sequence to keep", ge=1)
    max_residues: int = _setting(600, "the longest sequence to keep", ge=1)


class RunConfig(OutputSettings, HardwareSettings, PlanSettings, LearningSettings, DataSettings, ModelSettings):
    """The settings of one run. With neither a model nor data, the run is the demonstration."""

    def is_given(self, field_name: str) -> bool:
        """Whether the user chose this setting, even if they chose its default."""
        return field_name in self.model_fields_set and getattr(self, field_name) is not None

    def with_defaults(self, values: dict[str, Any]) -> Self:
        """Other defaults. They still do not count as given."""
        changes = {name: value for name, value in values.items() if not self.is_given(name)}
        changed = self.model_copy(update=changes)
        changed.model_fields_set.difference_update(changes)
        return changed

    def with_absolute_paths(self) -> Self:
        """So that a resume finds the files from any folder. The run folder is wherever it is found."""

        def absolute(value: Any) -> Any:
            return value and Path(os.path.abspath(value))  # noqa: PTH100 (it also removes "..")

        changes: dict[str, Any] = {
            name: absolute(getattr(self, name)) for name in ("validation_file", "cache_dir", "ds")
        }
        changes["train_file"] = tuple(map(absolute, self.train_file))
        for name in ("model", "dataset", "remote"):
            value = getattr(self, name)
            if value and "://" not in value and (name == "remote" or Path(value).expanduser().is_dir()):
                changes[name] = str(absolute(Path(value).expanduser()))
        return self.model_copy(update={name: value for name, value in changes.items() if self.is_given(name)})
