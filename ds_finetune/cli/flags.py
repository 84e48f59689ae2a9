"""Flags made from the settings' fields. argparse only splits them; pydantic checks them, all at once."""

import argparse
import sys
import tomllib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ds_finetune import config
from ds_finetune.cli.run_clm import Translation
from ds_finetune.config import RunConfig, flag
from ds_finetune.errors import Faults, InputError, did_you_mean
from ds_finetune.runs.console import make_console, print_warnings
from ds_finetune.runs.verdict import quoted_flag

Settings = TypeVar("Settings", bound=BaseModel)

RUN_SECTIONS = (
    config.ModelSettings,
    config.DataSettings,
    config.LearningSettings,
    config.PlanSettings,
    config.HardwareSettings,
    config.OutputSettings,
)
_PLACEHOLDERS = {
    "FILE": ("train_file", "validation_file", "ds"),
    "DIR": ("output_dir", "cache_dir"),
    "NAME": ("model", "dataset", "dataset_config", "text_field", "prompt_field", "response_field", "encoding", "gpu"),
    "tensorboard|wandb": ("track",),
    "URL": ("remote",),
    "SIZE": ("gpu_memory", "host_memory"),
    "TEXT": ("separator", "sample_prompt"),
    "none|all|N": ("activation_checkpointing",),
}


class Parser(argparse.ArgumentParser):
    def __init__(
        self, prog: str, description: str | None, sections: Sequence[type[BaseModel]], usage: str = "[flags]"
    ) -> None:
        super().__init__(prog, usage=f"%(prog)s {usage}", description=description, allow_abbrev=False)
        self._field_names = [name for section in sections for name in section.model_fields]
        self._translation = Translation()
        self._takes_run_clm_flags = config.DataSettings in sections
        if self._takes_run_clm_flags:
            self.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings; flags win")
        self.add_argument("--json", action="store_true", help="print the result as one JSON object")
        for section in sections:
            group = self.add_argument_group(section.__doc__)
            for name, field in section.model_fields.items():
                group.add_argument(flag(name), default=argparse.SUPPRESS, **_options(name, field))

    def add_setting(self, name: str, **changes: Any) -> None:
        """One of the settings by itself, checked as it is in `train`."""
        self._field_names.append(name)
        options = _options(name, RunConfig.model_fields[name]) | changes
        self.add_argument(flag(name), default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.\nSee {self.prog} --help.")

    def read(self, arguments: Sequence[str], faults: Faults) -> tuple[RunConfig, argparse.Namespace]:
        parsed = self.parse(arguments, faults)
        return self.settings(parsed, faults), parsed

    def parse(self, arguments: Sequence[str], faults: Faults) -> argparse.Namespace:
        if self._takes_run_clm_flags:
            self._translation = Translation.of(arguments)
            arguments = self._translation.arguments
            print_warnings(make_console(sys.stderr), self._translation.warnings)
        parsed, unknown = self.parse_known_args(arguments)
        self._report_unknown(unknown, faults)
        return parsed

    def settings(self, parsed: argparse.Namespace, faults: Faults) -> RunConfig:
        return self._translation.applied_to(self.validated(RunConfig, parsed, faults), faults)

    def validated(self, kind: type[Settings], parsed: argparse.Namespace, faults: Faults) -> Settings:
        """Settings with a fault are left out, so that the other checks can go on."""
        names = kind.model_fields.keys() & self._field_names
        from_flags = {name: value for name, value in vars(parsed).items() if name in names}
        values = (_read_toml(parsed.config, faults) if getattr(parsed, "config", None) else {}) | from_flags
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for detail in error.errors():
                name = str(detail["loc"][0])
                if name in values:
                    place = flag(name) if name in from_flags else f"{parsed.config}: {name}"
                    expected = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
                    expected = expected.split(", unable to parse")[0].replace("String should", "should")
                    meaning = kind.model_fields[name].description
                    faults.add(f"{place} is {values.pop(name)!r}, but {expected}.\nIt takes: {meaning}.")
        return kind.model_validate(values)

    def _report_unknown(self, arguments: list[str], faults: Faults) -> None:
        known = [option for action in self._actions for option in action.option_strings]
        may_be_a_value = False
        for argument in arguments:
            name = argument.partition("=")[0]
            if argument.startswith("--"):
                advice = did_you_mean(name, known, otherwise=f"See {self.prog} --help.")
                faults.add(f"There is no flag {name}.\n{advice}")
            elif not may_be_a_value:
                faults.add(f"{argument!r} belongs to no flag.\nPut quotes around a value that holds spaces.")
            may_be_a_value = argument.startswith("--") and name == argument


def given_flags(settings: RunConfig, leave_out: Container[str] = ()) -> list[str]:
    """Shell words that give these settings again, one string for each flag."""
    flags = []
    for name in (name for section in RUN_SECTIONS for name in section.model_fields):
        if settings.is_given(name) and name not in leave_out:
            value = getattr(settings, name)
            if isinstance(value, bool):
                flags += [flag(name)] * value
            else:
                flags += [quoted_flag(flag(name), item) for item in (value if isinstance(value, tuple) else [value])]
    return flags


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    description = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": "store_true", "help": description}
    if field.default not in (None, ()):
        description += f" (default: {field.default})"
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    placeholder = next((text for text, names in _PLACEHOLDERS.items() if name in names), None)
    action = {"action": "append" if get_origin(field.annotation) is tuple else "store"}
    return {
        **({"action": "extend", "nargs": "+"} if name == "train_file" else action),  # as a shell's * gives them
        "metavar": placeholder or "|".join(choices) or ("X" if float in kinds else "N"),
        "help": description,
    }


def _read_toml(path: Path, faults: Faults) -> dict[str, Any]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            *faults.messages,
            f'--config {path}: {reason}.\nGive a TOML file with lines such as model = "gpt2".',
        ) from None
    values = {}
    for key, value in content.items():
        if (name := key.replace("-", "_")) in RunConfig.model_fields:
            values[name] = value
        else:
            advice = did_you_mean(name, RunConfig.model_fields, otherwise="Keys are flags' names, in no table.")
            faults.add(f"{path}: there is no setting {key}.\n{advice}")
    return values
