"""How a run stands. `run.json` says "running" even after a power cut, so the locks and the heartbeat count too."""

import socket
import statistics
import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from ds_finetune.runs.checkpoints import best_step
from ds_finetune.runs.locks import is_in_use
from ds_finetune.runs.progress import NUM_AVERAGED_UPDATES, Pace
from ds_finetune.watching.history import History
from ds_finetune.watching.trend import Trend, advice_on, trend_of

State = Literal["running", "stalled", "stopped", "failed", "done"]

LEAST_STALL_SECONDS = 120  # a network file system may show a heartbeat a minute late
STALL_UPDATES = 5
KILLED = "a kill, or the loss of its machine"


class Sample(BaseModel):
    step: int
    prompt: str
    text: str


class Status(BaseModel):
    """What `status --json` prints, so its fields are a contract."""

    state: State
    activity: str | None
    reason: str | None  # of a stop or a failure
    silent_seconds: float | None  # since the last sign of life
    slurm_job: str | None
    step: int
    num_steps: int
    seconds_left: float | None
    tokens_per_second: float | None
    mfu: float | None
    gpu_utilization: float | None
    loss: float | None
    earlier_loss: float | None
    learning_rate: float | None
    num_skipped: int
    eval_loss: float | None
    best_eval_loss: float | None
    best_eval_step: int | None
    trend: Trend | None
    checkpoint_step: int | None
    checkpoint_age_seconds: float | None
    best_checkpoint_step: int | None
    remote: str | None
    mirrored_step: int | None
    mirror_lag_steps: int | None  # behind the last checkpoint
    sample: Sample | None
    advice: list[str]  # commands

    @property
    def has_ended(self) -> bool:
        return self.state not in ("running", "stalled")


def status_of(history: History) -> Status:
    record, checkpoints = history.record, history.folder.checkpoints
    recent = history.updates[-NUM_AVERAGED_UPDATES:]
    pace = Pace.of(recent, record.schedule.num_steps) if recent else None
    state, reason, silent_seconds = _state(history)
    losses = [loss for _, loss in history.curve("loss")]
    window = max(1, min(NUM_AVERAGED_UPDATES, len(losses) // 2))
    best_at, best = min(history.held_out, key=lambda point: point[1], default=(None, None))
    saved_step, trend = checkpoints.newest_step(), trend_of(history.held_out)
    saved_times = [event["time"] for event in history.events if (event["kind"], event["step"]) == ("save", saved_step)]
    remote = record.settings.remote or None
    return Status(
        state=state,
        activity=record.activity if state in ("running", "stalled") else None,
        reason=reason,
        silent_seconds=silent_seconds,
        slurm_job=record.start.slurm_job,
        step=history.step,
        num_steps=record.schedule.num_steps,
        seconds_left=pace and pace.seconds_left,
        tokens_per_second=pace and pace.tokens_per_second,
        mfu=_mean([line.get("mfu") for line in recent]),
        gpu_utilization=_mean([line.get("gpu_utilization") for line in recent]),
        loss=_mean([*losses[-window:]]),
        earlier_loss=_mean([*losses[-2 * window : -window]]),
        learning_rate=recent[-1]["lr"] if recent else None,
        num_skipped=sum(line["skipped"] for line in history.updates),
        eval_loss=history.held_out[-1][1] if history.held_out else None,
        best_eval_loss=best,
        best_eval_step=best_at,
        trend=trend,
        checkpoint_step=saved_step or None,
        checkpoint_age_seconds=max(0, time.time() - saved_times[-1]) if saved_times else None,
        best_checkpoint_step=best_step(checkpoints.eval_losses()),
        remote=remote,
        mirrored_step=record.mirrored_step,
        mirror_lag_steps=max(0, saved_step - (record.mirrored_step or 0)) if remote else None,
        sample=history.samples[-1] if history.samples else None,
        advice=advice_on(history, trend),
    )


def _state(history: History) -> tuple[State, str | None, float | None]:
    folder, record = history.folder, history.record
    if record.state != "running":
        return record.state, record.error if record.state == "failed" else record.stop_reason, None
    last_sign = record.start.unix_seconds or 0.0
    with suppress(OSError):
        last_sign = folder.heartbeat_file.stat().st_mtime
    silent_seconds, limit_seconds = max(0, time.time() - last_sign), 60 * record.settings.stall_minutes
    # Another machine's lock cannot be seen on every file system. But a live run there would have given up by now.
    is_lock_telling = record.start.host in (None, socket.gethostname()) or silent_seconds > 2 * limit_seconds
    if is_lock_telling and not is_in_use(folder.path):
        if (now := folder.read()).state != "running":  # it has ended since we read it
            return now.state, now.error or now.stop_reason, None
        return "stopped", KILLED, None
    if history.step > record.start.step and not record.activity:  # loading and mirroring have no pace to go by
        slowest_seconds = max(line["seconds"] for line in history.updates[-NUM_AVERAGED_UPDATES:])
        limit_seconds = min(limit_seconds, max(LEAST_STALL_SECONDS, STALL_UPDATES * slowest_seconds))
    return "stalled" if silent_seconds > limit_seconds else "running", record.stop_reason, silent_seconds


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
