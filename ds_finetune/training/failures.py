"""Turns whatever a rank raises into a message for the user."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ds_finetune.errors import FinetuneError, TrainingError

_CONNECTION_LOST = re.compile(r"Connection (reset|closed) by peer|Broken pipe|remote process exited")


class RankLost(TrainingError):
    """Another rank has died. Its cause is the one to report, so this has no message."""


@contextmanager
def explaining_failures(folder: Path, log: Path) -> Iterator[None]:
    try:
        yield
    except FinetuneError:
        raise
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, RuntimeError) and _CONNECTION_LOST.search(str(error)):
            raise RankLost from error
        raise TrainingError(_explain(error, folder, log)) from error


def _explain(error: Exception, folder: Path, log: Path) -> str:
    rank = os.environ["RANK"]
    if isinstance(error, torch.OutOfMemoryError):
        return f"GPU {rank} ran out of memory.\nPlan for less of it with --gpu-memory."
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "The host ran out of memory.\nClose other programs, or plan for less of it with --host-memory."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk that holds {folder} is full.\nFree some space, or choose another --output-dir."
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"Rank {rank} failed with {summary}\nThe details are in {log}."
