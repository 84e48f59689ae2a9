"""A user's DeepSpeed file, read as constraints: concrete values are kept, and the rest is planned."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import TypeAdapter, ValidationError

from ds_finetune.config import Offload, Precision, RunConfig, flag
from ds_finetune.errors import Faults, did_you_mean
from ds_finetune.planning.ds_schema import INTERPRETED, PASSED_ON, REFUSED, SCHEDULES, SETTINGS


@dataclass(frozen=True)
class DeepSpeedFile:
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key, without those that are "auto"
    auto_keys: frozenset[str] = frozenset()

    @classmethod
    def read(cls, path: Path | None, faults: Faults) -> Self:
        """Keys with a fault are left out, so that the other checks can go on."""
        values = {}
        content = dict(_flatten(_load(path, faults) if path else {}))
        for key, value in content.items():
            if problem := _unknown_key_problem(key, value):
                faults.add(f"{path}: {problem}")
            elif value != "auto" and value is not None:
                try:
                    values[key] = _checked(key, value)
                except ValidationError as error:
                    expected = error.errors()[0]["msg"].removeprefix("Input ")
                    faults.add(f"{path}: {key} is {json.dumps(value)}, but {expected}.\nCorrect it, or leave it out.")
        file = cls(values, frozenset(key for key, value in content.items() if value == "auto"))
        if not file.precisions:
            faults.add(f'{path} enables both fp16 and bf16.\nEnable one, or set both to "auto".')
        if not file.offloads:
            faults.add(f"{path} offloads the weights but not the optimizer.\nOffload the optimizer as well.")
        return file if file.precisions and file.offloads else cls()

    @property
    def precisions(self) -> set[Precision]:
        allowed: set[Precision] = set(get_args(Precision))
        for name in ("fp16", "bf16"):
            if (enabled := self.values.get(f"{name}.enabled")) is not None:
                allowed = {precision for precision in allowed if (precision == name) == enabled}
        return allowed

    @property
    def offloads(self) -> set[Offload]:
        allowed: set[Offload] = set(get_args(Offload))
        for part, offloaded_by in (("optimizer", {"optimizer", "all"}), ("param", {"all"})):
            if device := self.values.get(f"zero_optimization.offload_{part}.device"):
                allowed = {offload for offload in allowed if (offload in offloaded_by) == (device == "cpu")}
        return allowed

    @property
    def accumulation_steps(self) -> int | None:
        return self.values.get("gradient_accumulation_steps")

    @property
    def passed_on(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in PASSED_ON}

    def applied_to(self, config: RunConfig, num_ranks: int, faults: Faults) -> RunConfig:
        """The settings with the file's values filled in. Where both give a value, they must agree."""
        for key, name, value in self._settings():
            try:
                value = getattr(RunConfig.model_validate({name: value}), name)
            except ValidationError as error:
                expected = error.errors()[0]["msg"].removeprefix("Input ")
                faults.add(f"{config.ds}: {key} is {value!r}, but {expected}.\nCorrect it, or leave it out.")
                continue
            if config.is_given(name) and getattr(config, name) != value:
                faults.add(_conflict(config, name, f"{key} makes it {value}"))
            config = config.model_copy(update={name: value})
        for name, allowed in (("precision", self.precisions), ("offload", self.offloads)):
            if config.is_given(name) and getattr(config, name) not in allowed:
                faults.add(_conflict(config, name, f"the file allows only {' or '.join(sorted(allowed))}"))
                config = config.model_copy(update={name: None})
        if self.accumulation_steps and config.micro_batch_size and not config.is_given("global_batch_size"):
            num_rows = self.accumulation_steps * config.micro_batch_size * num_ranks
            config = config.model_copy(update={"global_batch_size": num_rows})
        return config

    def _settings(self) -> Iterator[tuple[str, str, Any]]:
        for key, value in self.values.items():
            if key in SETTINGS:
                yield key, SETTINGS[key], value
            elif key == "scheduler.type":
                yield key, "lr_schedule", SCHEDULES[value]
            elif key == "optimizer.params.betas":
                yield from ((key, "adam_beta1", value[0]), (key, "adam_beta2", value[1]))


def _conflict(config: RunConfig, name: str, in_file: str) -> str:
    return (
        f"{flag(name)} {getattr(config, name)} conflicts with {config.ds}: {in_file}.\n"
        'Leave the flag out, or write "auto" in the file.'
    )


def _load(path: Path, faults: Faults) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        faults.add(f"--ds {path}: {error.strerror}.\nGive a DeepSpeed JSON file, or leave --ds out.")
    except ValueError as error:
        faults.add(f"--ds {path} is not valid JSON: {error}.\nLook for a comment or a trailing comma there.")
    else:
        if isinstance(content, dict):
            return content
        faults.add(f"--ds {path} is not a JSON object.\nGive a DeepSpeed JSON file, or leave --ds out.")
    return {}


_KNOWN_KEYS = [*SETTINGS, *INTERPRETED, *PASSED_ON]


def _is_section(key: str) -> bool:
    return any(known.startswith(key + ".") for known in _KNOWN_KEYS)


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and _is_section(prefix + name):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _unknown_key_problem(key: str, value: object) -> str | None:
    if key in _KNOWN_KEYS:
        return None
    if _is_section(key):
        return None if value in ("auto", None) else f"{key} should be an object.\nSee docs/plans.md."
    if key in REFUSED:
        return f"{key} is not supported.\n{REFUSED[key]}"
    section, dot, name = key.rpartition(".")
    prefix = section + dot
    siblings = {known.removeprefix(prefix).split(".")[0] for known in _KNOWN_KEYS if known.startswith(prefix)}
    advice = did_you_mean(name, siblings, otherwise="Remove it. docs/plans.md lists the keys that are read.")
    return f"{key} is misspelt or not supported.\n{advice}"


def _checked(key: str, value: object) -> Any:
    kind = (INTERPRETED | PASSED_ON).get(key)
    return value if kind is None else TypeAdapter(kind).validate_python(value)
