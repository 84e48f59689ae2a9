"""Starts ranks on this node through torch's launcher, and finds out how they died."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ds_finetune.launching.threads import threads_per_rank
from ds_finetune.runs.record import Mishap
from ds_finetune.stopping import SUPERVISOR_VARIABLE, deaf_to_stop_signals, is_alive

# Not SIGTERM, which the launcher itself sends to the ranks that are left.
_DEATH = re.compile(r"rank +: (?P<rank>\d+) .*\n +exitcode +: -(?!15 )(?P<signal>\d+)")
POLL_SECONDS = 0.1


class Launcher:
    def __init__(self, process: psutil.Popen, num_ranks: int) -> None:
        self._process = process
        self._num_ranks = num_ranks
        self._ranks: list[psutil.Process] = []

    def is_working(self) -> bool:
        """Waits a moment. Ranks that outlive the launcher count, since they go on to save."""
        if sum(map(is_alive, self._ranks)) < self._num_ranks:  # listing reads all of /proc, on the ranks' cores
            with suppress(psutil.Error):
                self._ranks = self._process.children() or self._ranks
        time.sleep(POLL_SECONDS)
        return self._process.poll() is None or any(map(is_alive, self._ranks))

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._process.suspend()  # so that it starts no rank behind our back
            self._ranks += self._process.children(recursive=True)
        for process in (*self._ranks, self._process):
            with suppress(psutil.Error):
                process.kill()
        while self.is_working():
            pass


@contextmanager
def started_ranks(module: str, folder: Path, num_ranks: int, log_file: Path) -> Iterator[Launcher]:
    """No rank outlives the block."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        # `--standalone` takes a free port.
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}", "--signals-to-handle=SIGQUIT"),
        *("-m", module, str(folder.absolute()).replace("$", "$$")),  # it reads arguments as templates
    ]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "OMP_NUM_THREADS": str(threads_per_rank(num_ranks)),
        "PYTHONSAFEPATH": "1",  # a user's own random.py must not be imported in place of Python's
        SUPERVISOR_VARIABLE: str(os.getpid()),
    }
    with log_file.open("wb") as log:
        # In a session of its own, so that the terminal's signals reach it only through us. It would kill its
        # ranks 30 seconds into their save.
        process = psutil.Popen(
            deaf_to_stop_signals(command),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    launcher = Launcher(process, num_ranks)
    try:
        yield launcher
    finally:
        launcher.kill()


def explain_silent_death(log_file: Path, *, was_oom_kill: bool) -> tuple[str, Mishap]:
    death = _DEATH.search(log_file.read_text(errors="replace"))
    if death and int(death["signal"]) == signal.SIGKILL and was_oom_kill:
        return (
            f"The kernel killed rank {death['rank']} for lack of host memory.\n"
            "Close other programs, ask for more memory, or plan for less of it with --host-memory."
        ), "host_memory"
    what = f"Rank {death['rank']} died of {signal.Signals(int(death['signal'])).name}" if death else "The ranks died"
    return f"{what}.\nThe details are in {log_file.parent}.", "crash"
