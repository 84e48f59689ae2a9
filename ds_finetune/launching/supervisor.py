"""Starts a run's ranks through torch's launcher, and watches them."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from ds_finetune.config import RunConfig
from ds_finetune.errors import Faults, TrainingError
from ds_finetune.launching.preflight import CheckedRun, check_run, opened_run
from ds_finetune.launching.torchrun import explain_silent_death, started_ranks
from ds_finetune.runs.console import make_console
from ds_finetune.runs.progress import showing_progress
from ds_finetune.runs.result import RunResult, read_result

__all__ = ["RunResult", "supervise", "train"]

INTERRUPTED = "The run was interrupted before it finished, so it left no model.\nRun the command again."


def train(config: RunConfig) -> RunResult:
    """Trains in separate processes, shows progress on standard error, and returns once the model is checked.

    Raises InputError for bad settings or data, before the model loads, and TrainingError if the run fails.
    """
    console = make_console(sys.stderr)
    return supervise(check_run(config, console, Faults()), console)


def supervise(run: CheckedRun, console: Console) -> RunResult:
    with opened_run(run, console) as folder:
        try:
            ranks = started_ranks(
                "ds_finetune.training.worker", folder.path, run.record.plan.num_ranks, folder.launcher_log
            )
            with showing_progress(folder, console), terminating_as_interrupt(), ranks as launcher:
                launcher.wait()
        except KeyboardInterrupt:
            folder.fail(INTERRUPTED)
            raise
        record = folder.read()
        if record.state != "done":
            message = record.error or explain_silent_death(folder.launcher_log)
            folder.fail(message)
            raise TrainingError(message)
        return read_result(folder)


@contextmanager
def terminating_as_interrupt() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP unwind as Ctrl-C does, so that no rank is left behind."""
    numbers = [signal.SIGTERM, signal.SIGHUP] if threading.current_thread() is threading.main_thread() else []
    # Under nohup SIGHUP is ignored, and must stay so.
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
