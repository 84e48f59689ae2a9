"""Starts each tracker as a process that only reads the run folder, so that its faults cannot reach training."""

import importlib.util
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ds_finetune.config import RunConfig
from ds_finetune.errors import Faults
from ds_finetune.runs.folder import RunFolder
from ds_finetune.stopping import deaf_to_stop_signals

TRACKER_PATIENCE_SECONDS = 60  # for a tracker to send what it has left


def check_trackers(config: RunConfig, faults: Faults) -> None:
    for name in config.track:
        if not importlib.util.find_spec(name):
            faults.add(f"--track {name} needs a package that is not installed.\nRun `pip install {name}`.")


@contextmanager
def tracking(name: str, folder: RunFolder) -> Iterator[None]:
    log_file = folder.logs / f"{name}.log"

    def warn(what: str) -> None:
        folder.note("warning", folder.last_step(), f"--track {name} {what}. Training is not affected. See {log_file}.")

    def watch() -> None:
        if process.wait():
            warn("was ended, as it did not finish" if is_given_up.is_set() else "has failed")

    is_given_up = threading.Event()
    command = [sys.executable, "-P", "-m", "ds_finetune.watching.trackers", name, str(folder.path.absolute())]
    try:
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                deaf_to_stop_signals(command), stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
    except OSError as error:
        warn(f"could not start: {error.strerror}")
        yield
        return
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        assert process.stdin
        process.stdin.close()
        try:
            watcher.join(TRACKER_PATIENCE_SECONDS)
        finally:
            is_given_up.set()
            process.kill()
            watcher.join()
