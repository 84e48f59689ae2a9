"""Takes the flags of transformers' run_clm.py as well, by rewriting them as ours."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ds_finetune.config import RunConfig, flag
from ds_finetune.errors import Faults
from ds_finetune.models.known import canonical_name
from ds_finetune.planning.hardware import count_ranks

TRAINERS_MICRO_BATCH_SIZE = 8
RENAMED = {
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "dataset_config_name": "dataset_config",
    "num_train_epochs": "epochs",
    "warmup_ratio": "warmup_fraction",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "save_total_limit": "keep_checkpoints",
    "deepspeed": "ds",
}
CONVERTED: dict[str, Callable[[str], list[str]]] = {
    "lr_scheduler_type": lambda value: ["--lr-schedule", value.removesuffix("_with_warmup")],
    "validation_split_percentage": lambda value: ["--validation-fraction", f"{value}e-2"],
    "report_to": lambda value: [] if value == "none" else ["--track", value],
    "max_steps": lambda value: [] if value == "-1" else ["--max-steps", value],
}
# What each does when it is true. We always train, and evaluate if there is held-out data.
SWITCHES = {
    "do_train": [],
    "do_eval": [],
    "fp16": ["--precision", "fp16"],
    "bf16": ["--precision", "bf16"],
    "gradient_checkpointing": ["--activation-checkpointing", "all"],
    "overwrite_output_dir": ["--overwrite-output-dir"],
}
HELD_BACK = ("tokenizer_name", "config_name", "per_device_train_batch_size", "gradient_accumulation_steps")
_REASONS = {
    "logging_steps logging_strategy logging_dir run_name": "every update goes to metrics.jsonl",
    "eval_strategy evaluation_strategy": "--eval-every sets the interval",
    "save_strategy load_best_model_at_end": "the last checkpoints and the best are kept",
    "overwrite_cache preprocessing_num_workers dataloader_num_workers": "changed data is tokenised again, on all cores",
    "low_cpu_mem_usage torch_dtype dtype": "weights are streamed in, in --precision",
    "per_device_eval_batch_size": "evaluation takes the training micro-batch",
    "keep_linebreaks": "line breaks are always kept",
    "resume_from_checkpoint": "the run in --output-dir resumes by itself",
}
WITHOUT_EFFECT = {name: reason for names, reason in _REASONS.items() for name in names.split()}
_FLAG = re.compile(r"--([a-z][\w-]*)(=.*)?", re.DOTALL)
_FALSE = ("false", "no", "0")


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _held_back: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, arguments: Sequence[str]) -> Self:
        translation, rest = cls(), list(arguments)
        while rest:
            word = rest.pop(0)
            match = _FLAG.fullmatch(word)
            name = match[1].replace("-", "_") if match else ""
            joined = (match[2] or "") if match else ""
            if name in (*CONVERTED, *SWITCHES, *HELD_BACK, *WITHOUT_EFFECT) and word != "--overwrite-output-dir":
                has_value = bool(rest) and not rest[0].startswith("--")
                translation._take(name, joined[1:] if joined else rest.pop(0) if has_value else None)
            elif name in RENAMED or name in RunConfig.model_fields:
                translation.arguments.append(flag(RENAMED.get(name, name)) + joined)
            else:
                translation.arguments.append(word)
        return translation

    def applied_to(self, config: RunConfig, faults: Faults) -> RunConfig:
        """What can be judged only beside the other settings."""
        for name in ("tokenizer_name", "config_name"):
            if (value := self._held_back.get(name)) and canonical_name(value) != canonical_name(config.model or ""):
                faults.add(
                    f"--{name} {value} is not the model's own.\n"
                    "Copy its files into the model's folder, and leave the flag out."
                )
        texts = {name: value for name, value in self._held_back.items() if name in HELD_BACK[2:]}
        if bad := [name for name, text in texts.items() if not text.isdecimal() or not int(text)]:
            faults.add(f"--{bad[0]} is {texts[bad[0]]!r}, but should be a whole number above 0.\nCorrect it.")
        elif texts:
            return self._with_batch(config, {name: int(text) for name, text in texts.items()}, faults)
        return config

    def _take(self, name: str, value: str | None) -> None:
        if name in WITHOUT_EFFECT:
            self.warnings.append(f"--{name} has no effect here: {WITHOUT_EFFECT[name]}.")
        elif name in SWITCHES:
            self.arguments += [] if value and value.lower() in _FALSE else SWITCHES[name]
        elif name in CONVERTED:
            self.arguments += [flag(name)] if value is None else CONVERTED[name](value)
        else:
            self._held_back[name] = value or ""

    def _with_batch(self, config: RunConfig, numbers: dict[str, int], faults: Faults) -> RunConfig:
        """As in Trainer, an update takes micro-batch x accumulation x ranks rows."""
        pinned = numbers.get("per_device_train_batch_size") or config.micro_batch_size
        num_ranks = int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else count_ranks(config, None)
        num_rows = (pinned or TRAINERS_MICRO_BATCH_SIZE) * numbers.get("gradient_accumulation_steps", 1) * num_ranks
        changes: dict[str, Any] = {"micro_batch_size": pinned}
        if "gradient_accumulation_steps" in numbers or not config.is_given("global_batch_size"):
            changes["global_batch_size"] = num_rows
        for name, value in changes.items():
            if config.is_given(name) and getattr(config, name) != value:
                faults.add(
                    f"{flag(name)} is {getattr(config, name)}, but --{' and --'.join(numbers)} make it {value}.\n"
                    "Keep one kind."
                )
        return config.model_copy(update=changes)
