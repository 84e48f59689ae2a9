"""A status, as people read it."""

import shlex
from collections.abc import Iterator

from ds_finetune.runs.progress import sample_text
from ds_finetune.units import counted, format_clock, format_roughly
from ds_finetune.watching.history import History
from ds_finetune.watching.status import Status

SPARKS = "▁▂▃▄▅▆▇█"
MOST_SPARKS = 24
TRENDS = {
    "flat": "The held-out loss has flattened.",
    "rising": "The held-out loss is rising: the rate is too high, or the model is learning the data by heart.",
}


def status_rows(history: History, status: Status) -> Iterator[tuple[str, str]]:
    yield "State", _describe_state(status, shlex.quote(str(history.folder.path)))
    progress = f"step {status.step:,} of {status.num_steps:,} ({status.step / status.num_steps:.0%})"
    yield "Progress", progress + (f", {format_clock(status.seconds_left)} left" if status.seconds_left else "")
    if status.tokens_per_second:
        shares = {"FLOP utilisation": status.mfu, "GPU busy": status.gpu_utilization}
        known = [f"{name} {share:.0%}" for name, share in shares.items() if share is not None]
        yield "Speed", ", ".join([f"{status.tokens_per_second:,.0f} tokens/s", *known])
    if status.loss is not None:
        earlier = f", after {status.earlier_loss:.4f}" if status.earlier_loss is not None else ""
        skipped = f"; {counted(status.num_skipped, 'update')} skipped" * bool(status.num_skipped)
        # `adjust` sets the peak, so without it the advice to slow down can look like a higher rate.
        rate = f"{status.learning_rate:.2g} (peak {history.record.schedule.peak_learning_rate:.2g})"
        yield "Loss", f"{status.loss:.4f}{earlier}, at a rate of {rate}{skipped}"
    if status.eval_loss is not None:
        yield "Held out", _describe_held_out(history, status)
    yield "Saved", _describe_checkpoints(status)
    if status.remote:
        yield "Mirror", f"{status.remote}: {_describe_lag(status)}"
    if status.sample:
        yield "Sample", sample_text(status.sample.model_dump())
    if status.trend in TRENDS:
        yield "Advice", TRENDS[status.trend]
        for command in status.advice:
            yield "Slow down" if command.startswith("ds-finetune adjust") else "Keep best", command


def _describe_state(status: Status, folder: str) -> str:
    if status.state == "stopped" and (job := status.slurm_job):
        return (
            f"stopped on {status.reason}, in Slurm job {job}\n"
            f"If `squeue -j {job}` lists it, it goes on unless you `scancel` it. If not, submit it again."
        )
    if status.state == "stopped":
        return f"stopped on {status.reason}\nTo go on: ds-finetune resume {folder}"
    if status.state == "failed":
        return f"failed: {status.reason}"
    if status.state == "stalled":
        return f"stalled: no sign of life for {format_roughly(status.silent_seconds or 0)}\nLook in {folder}/logs."
    if status.state == "running" and status.reason:
        return f"running, and about to stop on {status.reason}"
    return status.state + (f": {status.activity.lower()}" if status.activity else "")


def _describe_held_out(history: History, status: Status) -> str:
    losses = [loss for _, loss in history.held_out[-MOST_SPARKS:]]
    lowest, spread = min(losses), max(losses) - min(losses)
    sparks = "".join(SPARKS[round((len(SPARKS) - 1) * (loss - lowest) / (spread or 1))] for loss in losses)
    text = f"{status.eval_loss:.4f} at step {history.held_out[-1][0]:,}"
    if status.trend:
        text += f", {status.trend}  {sparks}"
    if status.best_eval_loss != status.eval_loss:
        text += f"\nthe lowest was {status.best_eval_loss:.4f}, at step {status.best_eval_step:,}"
    return text


def _describe_checkpoints(status: Status) -> str:
    if not status.checkpoint_step:
        return "nothing yet"
    text = f"step {status.checkpoint_step:,}"
    if status.checkpoint_age_seconds is not None:
        text += f", {format_roughly(status.checkpoint_age_seconds)} ago"
    if status.best_checkpoint_step not in (None, status.checkpoint_step):
        text += f"; the best is step {status.best_checkpoint_step:,}"
    return text


def _describe_lag(status: Status) -> str:
    if not status.mirrored_step:
        return "no checkpoint is there yet"
    return f"{counted(status.mirror_lag_steps, 'step')} behind" if status.mirror_lag_steps else "up to date"
