"""Starts the command again where no terminal can reach it."""

import subprocess
import sys
import time
from pathlib import Path

from ds_finetune.errors import FinetuneError
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.locks import LEADER_LOCK

POLL_SECONDS = 0.1


def detach(arguments: list[str], path: Path) -> Path:
    """Returns the log, once the run has begun. The arguments have been checked, and name the folder."""
    folder = RunFolder(path)
    folder.logs.mkdir(parents=True, exist_ok=True)
    (path / LEADER_LOCK).touch()  # it marks the logs as ours
    log_file, earlier = folder.logs / "detached.log", _changed_at(folder)
    with log_file.open("wb") as log:
        command = [sys.executable, "-P", "-m", "ds_finetune", *arguments]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    while process.poll() is None and _changed_at(folder) == earlier:
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise FinetuneError(f"The detached run did not begin.\n{log_file.read_text(errors='replace').strip()}")
    return log_file


def _changed_at(folder: RunFolder) -> int | None:
    return folder.record_file.stat().st_mtime_ns if folder.record_file.exists() else None
