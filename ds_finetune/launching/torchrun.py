"""Starts ranks on this node through torch's launcher, and finds out how they died."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_finetune.launching.threads import threads_per_rank

# Not SIGTERM, which the launcher itself sends to the ranks that are left.
_DEATH = re.compile(r"rank +: (?P<rank>\d+) .*\n +exitcode +: -(?!15 )(?P<signal>\d+)")


@contextmanager
def started_ranks(module: str, folder: Path, num_ranks: int, log_file: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Gives the launcher's process. No rank outlives the block."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        # `--standalone` takes a free port.
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_ranks}"),
        *("-m", module, str(folder.absolute())),
    ]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "OMP_NUM_THREADS": str(threads_per_rank(num_ranks)),
        "PYTHONSAFEPATH": "1",  # a user's own random.py must not be imported in place of Python's
    }
    with log_file.open("wb") as log:
        # In a session of its own, so that the terminal's signals reach it only through us.
        launcher = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield launcher
    finally:
        launcher.terminate()  # it stops its ranks before it exits
        launcher.wait()


def explain_silent_death(log_file: Path) -> str:
    death = _DEATH.search(log_file.read_text(errors="replace"))
    if death and int(death["signal"]) == signal.SIGKILL:
        return (
            f"Rank {death['rank']} was killed, most likely by the kernel for lack of host memory.\n"
            "Close other programs, ask for more memory, or plan for less of it with --host-memory."
        )
    what = f"Rank {death['rank']} died of {signal.Signals(int(death['signal'])).name}" if death else "The ranks stopped"
    return f"{what} before the run finished.\nThe details are in {log_file.parent}."
