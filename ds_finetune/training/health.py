"""Stops a run that is no longer learning. All ranks see the same numbers, so they stop together."""

import math
from typing import NoReturn

from ds_finetune.config import Precision
from ds_finetune.errors import TrainingError
from ds_finetune.training.engine import Update
from ds_finetune.units import counted

MAX_SKIPS_IN_A_ROW = 5


class Diverged(TrainingError):
    """The update of `step` left weights that give no finite loss."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Health:
    def __init__(self, precision: Precision, num_steps: int, first_step: int) -> None:
        self._precision = precision
        self._num_steps = num_steps
        self._last_applied_step = first_step
        self.is_suspect = False  # whether the last loss was not finite

    def check_update(self, update: Update) -> None:
        self.is_suspect = not math.isfinite(update.loss)
        if not update.skipped:
            self._last_applied_step = update.step
        num_skips_in_a_row = update.step - self._last_applied_step
        # One bad batch at the very end is no reason to discard a run.
        allowed = MAX_SKIPS_IN_A_ROW - 1 if update.step < self._num_steps else min(1, self._last_applied_step)
        if num_skips_in_a_row > allowed:
            self._stop(
                f"The {'loss' if self.is_suspect else 'gradient'} is not finite, and by step {update.step} it had "
                f"cost {counted(num_skips_in_a_row, 'skipped update')} in a row."
            )

    def check_held_out_loss(self, step: int, loss: float) -> None:
        self.is_suspect = not math.isfinite(loss)
        if step == self._num_steps and self.is_suspect:
            self._stop("The held-out loss is not finite at the end of the run.")

    def _stop(self, what: str) -> NoReturn:
        wider = "use --precision bf16 (Ampere cards and later) or fp32"
        if self._last_applied_step:
            advice = "Lower --learning-rate, or lengthen --warmup-steps"
        else:
            advice = "No update was ever applied. Check that the model's weights are sound"
        message = f"{what}\n{advice}{', or ' + wider if self._precision == 'fp16' else ''}."
        raise Diverged(message, self._last_applied_step) if self.is_suspect else TrainingError(message)
