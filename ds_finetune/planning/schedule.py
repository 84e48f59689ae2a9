"""The length of a run, and the learning rate as a function of the step."""

import math
from typing import Self

from pydantic import BaseModel, ConfigDict

from ds_finetune.config import RunConfig, ScheduleName

DEFAULT_WARMUP_SHARE = 0.03
DEFAULT_NUM_EVALUATIONS = 10


class Schedule(BaseModel):
    model_config = ConfigDict(frozen=True)

    num_steps: int
    steps_per_epoch: int
    peak_learning_rate: float
    decay: ScheduleName
    num_warmup_steps: int
    eval_every: int

    @classmethod
    def of(cls, config: RunConfig, steps_per_epoch: int, num_held_out_rows: int) -> Self:
        # Rounded first, because 1.1 * 10 is a little over 11.
        num_steps = config.max_steps or max(1, math.ceil(round(config.epochs * steps_per_epoch, 6)))
        share = config.warmup_fraction
        if share is None:
            share = 0 if config.lr_schedule == "constant" else DEFAULT_WARMUP_SHARE
        default_warmup = math.ceil(round(share * num_steps, 6))
        # A held-out row costs about a third of a trained one, so this keeps evaluation near a tenth of the time.
        cheap_interval = 3 * num_held_out_rows / config.global_batch_size
        return cls(
            num_steps=num_steps,
            steps_per_epoch=steps_per_epoch,
            peak_learning_rate=config.learning_rate,
            decay=config.lr_schedule,
            num_warmup_steps=default_warmup if config.warmup_steps is None else config.warmup_steps,
            eval_every=config.eval_every or math.ceil(max(num_steps / DEFAULT_NUM_EVALUATIONS, cheap_interval)),
        )

    def with_peak(self, learning_rate: float) -> Self:
        return self.model_copy(update={"peak_learning_rate": learning_rate})

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1. No update has a rate of zero: the decay reaches it one step after the last."""
        if step <= self.num_warmup_steps:
            return self.peak_learning_rate * step / self.num_warmup_steps
        progress = (step - 1 - self.num_warmup_steps) / (self.num_steps - self.num_warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_learning_rate * factors[self.decay]

    def evaluates_at(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.num_steps


def schedule_warnings(config: RunConfig, schedule: Schedule, num_held_out_rows: int) -> list[str]:
    warnings = []
    if config.max_steps and config.is_given("epochs"):
        warnings.append("--epochs has no effect beside --max-steps.")
    if schedule.num_warmup_steps > schedule.num_steps:
        warnings.append(
            f"The warm-up of {schedule.num_warmup_steps} updates is longer than the run's {schedule.num_steps}, "
            "so the rate never reaches --learning-rate."
        )
    if config.warmup_steps is not None and config.warmup_fraction is not None:
        warnings.append("--warmup-fraction has no effect beside --warmup-steps.")
    if config.sample_every and not config.sample_prompt:
        warnings.append("--sample-every has no effect without --sample-prompt.")
    if config.eval_every and not num_held_out_rows:
        warnings.append("--eval-every has no effect without held-out data.")
    return warnings
