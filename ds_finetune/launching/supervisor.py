"""Starts a run's ranks through torch's launcher, and watches them."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from ds_finetune.config import RunConfig
from ds_finetune.errors import Faults, TrainingError
from ds_finetune.launching.preflight import CheckedRun, check_run, opened_run
from ds_finetune.launching.threads import threads_per_rank
from ds_finetune.runs.console import make_console
from ds_finetune.runs.folder import RunFolder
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
            with showing_progress(folder, console), terminating_as_interrupt():
                _run_launcher(folder, run.record.plan.num_ranks)
        except KeyboardInterrupt:
            folder.fail(INTERRUPTED)
            raise
        record = folder.read()
        if record.state != "done":
            message = record.error or _explain_silent_death(folder)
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


def _run_launcher(folder: RunFolder, num_ranks: int) -> None:
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        # `--standalone` takes a free port.
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}"),
        *("-m", "ds_finetune.training.worker", str(folder.path.absolute())),
    ]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "OMP_NUM_THREADS": str(threads_per_rank(num_ranks)),
        "PYTHONSAFEPATH": "1",  # a user's own random.py must not be imported in place of Python's
    }
    with folder.launcher_log.open("wb") as log:
        # In a session of its own, so that the terminal's signals reach it only through us.
        launcher = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        launcher.wait()
    finally:
        launcher.terminate()  # it stops its ranks before it exits
        launcher.wait()


def _explain_silent_death(folder: RunFolder) -> str:
    log = folder.launcher_log.read_text(errors="replace")
    # The launcher itself sends SIGTERM to the ranks that are left.
    death = re.search(r"rank +: (?P<rank>\d+) .*\n +exitcode +: -(?!15 )(?P<signal>\d+)", log)
    if death and int(death["signal"]) == signal.SIGKILL:
        return (
            f"Rank {death['rank']} was killed, most likely by the kernel for lack of host memory.\n"
            "Close other programs, ask for more memory, offload less, or take a smaller model."
        )
    what = f"Rank {death['rank']} died of {signal.Signals(int(death['signal'])).name}" if death else "The ranks stopped"
    return f"{what} before the run finished.\nThe details are in {folder.logs}."
