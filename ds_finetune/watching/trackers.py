"""Sends a run's metrics to one tracker, as a process of its own: `python -m ... NAME RUN`, until its input closes."""

import select
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ds_finetune.config import LearningSettings
from ds_finetune.runs.files import LineReader, replace_text
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord

POLL_SECONDS = 1.0
GROUPS = {
    "train": ("loss", "grad_norm", "lr", "tokens", "loss_scale", "retries", "skipped"),
    "eval": ("eval_loss", "eval_loss_per_residue"),
    "speed": ("seconds", "tokens_per_second", "mfu", "gpu_utilization", "data_wait_seconds"),
    "memory": ("gpu_memory_bytes", "host_memory_bytes"),
}


class Tracker(Protocol):
    """It is given the whole of metrics.jsonl, from step 0, at each start of the ranks."""

    def log(self, step: int, unix_seconds: float, values: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Each start writes the curves afresh, so updates that a resume has redone appear once."""

    def __init__(self, folder: RunFolder, _: RunRecord) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        path = folder.path / "tensorboard"
        for earlier in path.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._event = Event
        self._writer = EventFileWriter(str(path), max_queue_size=1000, flush_secs=5)
        # A TensorBoard that is open drops what it had.
        self._writer.add_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))

    def log(self, step: int, unix_seconds: float, values: dict[str, float]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        self._writer.add_event(self._event(step=step, wall_time=unix_seconds, summary=summary))

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """One W&B run for all starts. It cannot take a step back, so a redone update keeps its first values."""

    def __init__(self, folder: RunFolder, record: RunRecord) -> None:
        import wandb

        learning = record.settings.model_dump(include=set(LearningSettings.model_fields))
        begin = partial(
            wandb.init,
            id=record.run_id,
            resume="allow",
            name=folder.path.resolve().name,
            project=wandb.setup().settings.project or "ds-finetune",
            dir=folder.path,
            config=learning | record.plan.model_dump() | {"model": Path(record.model.name).name},
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True, init_timeout=30),
        )
        try:
            self._run = begin()
        except wandb.errors.Error as error:  # as on a compute node, or without a login
            wandb.teardown()
            self._run = begin(mode="offline")
            cause = str(error).strip().partition("\n")[0]
            folder.note("warning", record.start.step, f"W&B records offline, for `wandb sync` to send later: {cause}")
        # Offline there is no server to say how far the run has come.
        self._next_step_file = folder.path / "wandb" / f"next-step-{record.run_id}"
        self._first_step = self._run.starting_step if self._run.resumed else 0
        if self._run.offline:
            with suppress(OSError, ValueError):
                self._first_step = int(self._next_step_file.read_text())
        self._next_step = self._first_step

    def log(self, step: int, _: float, values: dict[str, float]) -> None:
        if step >= self._first_step:
            self._run.log(values, step=step)
            self._next_step = step + 1

    def close(self) -> None:
        self._run.finish()
        replace_text(self._next_step_file, str(self._next_step))


TRACKERS: dict[str, Callable[[RunFolder, RunRecord], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def scalars(line: dict[str, Any]) -> dict[str, float]:
    return {
        f"{group}/{name.removeprefix('eval_')}": float(line[name])
        for group, names in GROUPS.items()
        for name in names
        if line.get(name) is not None
    }


def follow(name: str, folder: RunFolder) -> None:
    is_over = False
    while True:
        record, reader = folder.read(), LineReader(folder.metrics_file)
        unix_seconds = time.time()
        with closing(TRACKERS[name](folder, record)) as tracker:
            while folder.read().start == record.start:  # a restart cuts the metrics back
                lines = reader.new_lines()
                unix_seconds = next((line["time"] for line in lines if "time" in line), unix_seconds)
                for line in lines:
                    unix_seconds = line.get("time", unix_seconds)
                    tracker.log(line["step"], unix_seconds, scalars(line))
                if is_over:
                    return
                is_over = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])


if __name__ == "__main__":
    follow(sys.argv[1], RunFolder(Path(sys.argv[2])))
