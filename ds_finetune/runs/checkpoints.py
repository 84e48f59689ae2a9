"""A run's checkpoints: which to go on from, and which to keep."""

import itertools
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ds_finetune.errors import InputError
from ds_finetune.runs.checkpoint import Checkpoint, Damaged
from ds_finetune.runs.files import PARTIAL_SUFFIX, sync

FOLDER_NAME = re.compile(r"step-\d+")


def folder_name(step: int) -> str:
    return f"step-{step:06}"


def best_step(eval_losses: Mapping[int, float | None]) -> int | None:
    measured = [(loss, step) for step, loss in eval_losses.items() if loss is not None]
    return min(measured)[1] if measured else None


def steps_to_drop(eval_losses: Mapping[int, float | None], num_kept: int) -> set[int]:
    """All but the last few and the best."""
    return set(sorted(eval_losses)[:-num_kept]) - {best_step(eval_losses)}


@dataclass
class Survey:
    step: int = 0  # of the newest sound checkpoint; 0 if there is none
    damaged: dict[Checkpoint, str] = field(default_factory=dict)  # those newer than it, and how

    def raise_if_all_damaged(self) -> None:
        if self.damaged and not self.step:
            raise InputError(
                "Every checkpoint is damaged:"
                + "".join(f"\n{checkpoint.path}: {how}." for checkpoint, how in self.damaged.items())
                + "\nRestore one from a copy, or pass --overwrite-output-dir to `train` to start again."
            )


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / folder_name(step))

    def all(self) -> list[Checkpoint]:
        """The newest first."""
        found = [Checkpoint(path) for path in self.path.glob("step-*") if FOLDER_NAME.fullmatch(path.name)]
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    def newest_step(self) -> int:
        return max((checkpoint.step for checkpoint in self.all()), default=0)

    def eval_losses(self) -> dict[int, float | None]:
        """By step, for those whose manifest is sound."""
        losses = {}
        for checkpoint in self.all():
            with suppress(Damaged, InputError):
                losses[checkpoint.step] = checkpoint.manifest().eval_loss
        return losses

    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.path.glob("step-*/*"))

    def survey(self) -> Survey:
        """Verifies from the newest back, until one is sound. It changes nothing."""
        survey = Survey()
        for checkpoint in self.all():
            try:
                if (saved_step := checkpoint.verified().step) != checkpoint.step:
                    raise Damaged(f"it was saved at step {saved_step}")
            except Damaged as how:
                survey.damaged[checkpoint] = str(how)
            else:
                survey.step = checkpoint.step
                break
        return survey

    def staging_folder(self, token: str) -> Path:
        return self.path / f".{token}{PARTIAL_SUFFIX}"

    def publish(self, staged: Path, step: int) -> None:
        sync(staged)
        staged.rename(self.at(step).path)
        sync(self.path)

    def set_aside(self, checkpoint: Checkpoint, label: str) -> Path:
        names = (f"{label}-{checkpoint.path.name}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        return checkpoint.path.rename(next(path for name in names if not (path := self.path / name).exists()))

    def has_set_aside(self, step: int) -> bool:
        return any(self.path.glob(f"*-{folder_name(step)}*"))

    def prune(self, num_kept: int) -> None:
        for step in steps_to_drop(self.eval_losses(), num_kept):
            # Renamed first, so that a kill cannot leave half of it looking like a checkpoint.
            doomed = self.at(step).path.rename(self.staging_folder(f"old-{step}"))
            shutil.rmtree(doomed, ignore_errors=True)
