"""Whether the held-out loss is still falling, and what to do if it is not."""

import shlex
from typing import Literal

from ds_finetune.runs.checkpoints import best_step
from ds_finetune.watching.history import Curve, History

Trend = Literal["falling", "flat", "rising"]

# As shares of the loss. One evaluation above the best may be noise, unless it is far above.
FLAT_SHARE, RISING_SHARE, JUMP_SHARE = 0.003, 0.005, 0.03
# Of the steps so far. Over less, frequent evaluations would make any slow run look flat.
WINDOW_SHARE = 0.2
RATE_DIVISOR = 3


def trend_of(held_out: Curve) -> Trend | None:
    """None until there are two evaluations."""
    if len(held_out) < 2:
        return None
    losses = [loss for _, loss in held_out]
    best, (last_step, last) = min(losses), held_out[-1]
    if last > (1 + JUMP_SHARE) * best or min(losses[-2:]) > (1 + RISING_SHARE) * best:
        return "rising"
    earlier = [loss for step, loss in held_out[:-2] if step <= (1 - WINDOW_SHARE) * last_step]
    if earlier:
        return "flat" if best > (1 - FLAT_SHARE) * min(earlier) else "falling"
    return "falling" if last < losses[0] else None


def advice_on(history: History, trend: Trend | None) -> list[str]:
    """Commands. A lower rate is no help to a finished run, nor to one that has only just been given one."""
    if trend not in ("flat", "rising"):
        return []
    record, path, commands = history.record, str(history.folder.path), []
    adjusted_at = max((event["step"] for event in history.events if event["kind"] == "adjust"), default=None)
    is_just_adjusted = adjusted_at is not None and adjusted_at >= history.held_out[-2][0]
    if history.step < record.schedule.num_steps and not is_just_adjusted:
        rate = record.schedule.peak_learning_rate / RATE_DIVISOR
        commands.append(f"ds-finetune adjust {shlex.quote(path)} --learning-rate {rate:.2g}")
    best = best_step(history.folder.checkpoints.eval_losses())
    if best is not None and best != record.exported_step:
        target = history.folder.path if history.folder.path.name not in ("", "..") else history.folder.path.resolve()
        commands.append(f"ds-finetune export {shlex.quote(path)} {shlex.quote(f'{target}-best')} --best")
    return commands
