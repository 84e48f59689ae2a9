"""One run at a time in a folder. The kernel holds the locks, so a run that dies does not keep them."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ds_finetune.errors import InputError
from ds_finetune.runs.files import unwritable

LEADER_LOCK = ".lock"
# The first rank holds this too, as it goes on to save after its leader has been killed.
RANKS_LOCK = ".ranks.lock"
# Long enough for someone who is only asking whether the folder is in use to let go.
GLANCE_SECONDS = 1


def is_in_use(folder: Path) -> bool:
    return _is_held(folder / LEADER_LOCK) or _is_held(folder / RANKS_LOCK)


@contextmanager
def leading_in(folder: Path, say: Callable[[str], None], patience_seconds: float) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LEADER_LOCK, timeout=GLANCE_SECONDS)
        lock.acquire()
    except Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        raise unwritable(folder, error) from None
    try:
        if _is_held(folder / RANKS_LOCK):
            say("Waiting for the ranks of an earlier start to save and exit.")
            try:
                with FileLock(folder / RANKS_LOCK, timeout=patience_seconds):
                    pass
            except Timeout:
                raise _in_use(folder) from None
        yield
    finally:
        lock.release()


def working_in(folder: Path) -> BaseFileLock:
    return FileLock(folder / RANKS_LOCK)


def _in_use(folder: Path) -> InputError:
    return InputError(
        f"Another run is using {folder}.\nWait for it, `ds-finetune stop` it, or choose another --output-dir."
    )


def _is_held(path: Path) -> bool:
    """Asked in a way that works in a folder that we may only read."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
