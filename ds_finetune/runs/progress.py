"""Shows a run's progress by following its folder: a bar on a terminal, and plain lines in a pipe."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ds_finetune.runs.console import PLAIN_LINE_SECONDS, print_labelled, print_warnings, printable
from ds_finetune.runs.files import LineReader
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.measurement import compare_peaks
from ds_finetune.units import format_clock

POLL_SECONDS = 0.2
NUM_AVERAGED_UPDATES = 20


@dataclass(frozen=True)
class Pace:
    tokens_per_second: float
    seconds_left: float

    @classmethod
    def of(cls, recent_updates: Sequence[dict[str, Any]], num_steps: int) -> Self:
        seconds = sum(update["seconds"] for update in recent_updates)
        num_tokens = sum(update["tokens"] for update in recent_updates)
        return cls(num_tokens / seconds, (num_steps - recent_updates[-1]["step"]) * seconds / len(recent_updates))


@contextmanager
def showing_progress(folder: RunFolder, console: Console, since_unix_seconds: float) -> Iterator[None]:
    display, finished = _Display(folder, console, since_unix_seconds), threading.Event()

    def follow() -> None:
        while not finished.wait(POLL_SECONDS):
            display.refresh()

    thread = threading.Thread(target=follow, daemon=True)
    if console.is_terminal:
        display.bar.start()
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        display.refresh()
        if console.is_terminal:
            display.bar.stop()
        if (record := folder.read()).measured:
            print_labelled(console, [("Peaks", compare_peaks(record.estimate, record.measured))])


class _Display:
    def __init__(self, folder: RunFolder, console: Console, since_unix_seconds: float) -> None:
        self._since_unix_seconds = since_unix_seconds
        self._events = LineReader(folder.events_file)
        self._folder = folder
        self._console = console
        self._metrics = LineReader(folder.metrics_file)
        self._samples = LineReader(folder.samples_file)
        if folder.read().start.step or folder.read().is_exported:  # what an earlier start has shown
            self._metrics.new_lines()
            self._samples.new_lines()
        self._num_steps = folder.read().schedule.num_steps
        self._recent_updates: deque[dict[str, Any]] = deque(maxlen=NUM_AVERAGED_UPDATES)
        self._activity: str | None = None
        self._status = ""
        self._last_line_time = -PLAIN_LINE_SECONDS
        self.bar = Progress(
            BarColumn(bar_width=18),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self.bar.add_task("", total=self._num_steps)

    def refresh(self) -> None:
        activity = self._folder.read().activity
        for line in self._metrics.new_lines():
            if "eval_loss" in line:
                per_residue = line.get("eval_loss_per_residue")
                loss = format_loss(line["eval_loss"]) + (f" ({per_residue:.4f} a residue)" if per_residue else "")
                self._console.print(f"step {line['step']}: held-out loss {loss}")
            else:
                self._show_update(line)
        for sample in self._samples.new_lines():
            label = {0: "Before", self._num_steps: "After"}.get(sample["step"], "Sample")
            print_labelled(self._console, [(label, sample_text(sample))])
        for event in self._events.new_lines():
            # The header has shown the resume.
            if event["time"] >= self._since_unix_seconds and event["kind"] != "resume":
                if event["kind"] in ("warning", "restart"):
                    print_warnings(self._console, [event["message"]])
                else:
                    self._console.print(printable(event["message"]))
        if (
            activity
            and not activity.startswith("Saving")
            and activity != self._activity
            and not self._console.is_terminal
        ):
            self._console.print(activity)
        self._activity = activity
        self.bar.update(self._task, description=activity or self._status)

    def _show_update(self, update: dict[str, Any]) -> None:
        step = update["step"]
        self._recent_updates.append(update)
        pace = Pace.of(self._recent_updates, self._num_steps)
        self._status = (
            f"step {step}/{self._num_steps}  loss {format_loss(update['loss'])}  "
            f"{pace.tokens_per_second:,.0f} tokens/s  {format_clock(pace.seconds_left)} left"
        )
        self.bar.update(self._task, completed=step)
        if update["skipped"]:
            cause = "loss" if update["loss"] is None else "gradient"
            print_warnings(self._console, [f"update {step} was skipped, as its {cause} was not finite."])
        is_due = step == self._num_steps or time.monotonic() - self._last_line_time >= PLAIN_LINE_SECONDS
        if is_due and not self._console.is_terminal:
            self._console.print(self._status)
            self._last_line_time = time.monotonic()


def sample_text(sample: dict[str, Any]) -> str:
    question = "" if sample["text"].startswith(sample["prompt"]) else f"{sample['prompt']}\n"
    return question + re.sub(r"\n\s*\n", "\n", sample["text"].strip())


def format_loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
