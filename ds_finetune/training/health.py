"""Stops a run that is no longer learning. All ranks see the same numbers, so they stop together."""

import math
from typing import NoReturn

from ds_finetune.config import Precision
from ds_finetune.errors import TrainingError
from ds_finetune.training.engine import Update
from ds_finetune.units import counted

MAX_SKIPS_IN_A_ROW = 5


class Health:
    def __init__(self, precision: Precision, num_steps: int) -> None:
        self._precision = precision
        self._num_steps = num_steps
        self._num_applied = 0
        self._num_skips_in_a_row = 0

    def check_update(self, update: Update) -> None:
        self._num_applied += not update.skipped
        self._num_skips_in_a_row = self._num_skips_in_a_row + 1 if update.skipped else 0
        # One bad batch at the very end is no reason to discard a run.
        allowed = MAX_SKIPS_IN_A_ROW - 1 if update.step < self._num_steps else min(1, self._num_applied)
        if self._num_skips_in_a_row > allowed:
            cause = "gradient" if math.isfinite(update.loss) else "loss"
            self._stop(
                f"The {cause} is not finite, and by step {update.step} it had cost "
                f"{counted(self._num_skips_in_a_row, 'skipped update')} in a row."
            )

    def check_held_out_loss(self, step: int, loss: float) -> None:
        if step == self._num_steps and not math.isfinite(loss):
            self._stop("The held-out loss is not finite at the end of the run.")

    def _stop(self, what: str) -> NoReturn:
        wider = "use --precision bf16 (Ampere cards and later) or fp32"
        if self._num_applied:
            advice = "Lower --learning-rate, or lengthen --warmup-steps"
        else:
            advice = "No update was ever applied. Check that the model's weights are sound"
        raise TrainingError(f"{what}\n{advice}{', or ' + wider if self._precision == 'fp16' else ''}.")
