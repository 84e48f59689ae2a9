"""Choosing a run's folder, and keeping it from other runs."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import InputError
from ds_finetune.models.files import WEIGHT_FILES
from ds_finetune.planning.host import nearest_existing
from ds_finetune.runs.folder import RunFolder

LOCK_NAME = ".lock"


def check_output_dir(config: RunConfig) -> None:
    path = config.output_dir or DEFAULT_RUNS_FOLDER
    other_folder = "Choose another folder with --output-dir"
    try:
        existing = nearest_existing(path)
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, so the run cannot go in {path}.\n{other_folder}.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"You may not write to {existing}.\n{other_folder}.")
        names = {child.name for child in path.iterdir()} if config.output_dir and path.is_dir() else set()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.\n{other_folder}.") from None
    if config.model and Path(config.model).expanduser().resolve() == path.resolve():
        raise InputError(f"--output-dir {path} is the folder of the model to start from.\n{other_folder}.")
    names -= {LOCK_NAME, "lost+found"}
    if names and not config.overwrite_output_dir and not _is_fruitless_run(RunFolder(path)):
        raise InputError(
            f"{path} already holds {'a model' if names & set(WEIGHT_FILES) else 'other files'}.\n"
            f"{other_folder}, or pass --overwrite-output-dir."
        )


@contextmanager
def claimed_folder(config: RunConfig, label: str) -> Iterator[RunFolder]:
    """The kernel holds the lock, so a run that dies does not keep it."""
    try:
        path = config.output_dir or _fresh_folder(label)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK_NAME, blocking=False)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is using {path}.\nWait for it, or choose another folder with --output-dir."
        ) from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.\nChoose another --output-dir.") from None
    try:
        check_output_dir(config)  # again, as another run may have finished there while the data was prepared
        yield RunFolder(path)
    finally:
        lock.release()


def _fresh_folder(label: str) -> Path:
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = DEFAULT_RUNS_FOLDER / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


def _is_fruitless_run(folder: RunFolder) -> bool:
    """A run of ours that left no weights has nothing to lose, so the corrected command may reuse its folder."""
    if any((parent / name).exists() for parent in (folder.path, folder.staged_export) for name in WEIGHT_FILES):
        return False
    try:
        return "ds-finetune" in json.loads(folder.record_file.read_bytes())["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
