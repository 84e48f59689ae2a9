"""Turns whatever a rank raises into a message for the user."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_finetune.errors import FinetuneError, TrainingError
from ds_finetune.runs.record import Mishap

# cuBLAS and NCCL allocate for themselves, and fail in words of their own.
_GPU_FULL = re.compile(r"(CUDA|Cuda).*out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_FULL = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory")
_CONNECTION_LOST = re.compile(r"Connection (reset|closed) by peer|Broken pipe|remote process exited|Timed out waiting")


class RankLost(TrainingError):
    """Another rank has died or stalled. Its cause is the one to report, so this has no message."""


class RankFailure(TrainingError):
    """Something that the code did not foresee."""

    def __init__(self, message: str, mishap: Mishap | None) -> None:
        super().__init__(message)
        self.mishap = mishap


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
        raise RankFailure(*_explain(error, folder, log)) from error


def _explain(error: Exception, folder: Path, log: Path) -> tuple[str, Mishap | None]:
    rank = os.environ["RANK"]
    if _GPU_FULL.search(str(error)):
        return f"GPU {rank} ran out of memory.\nPlan for less of it with --gpu-memory.", "gpu_memory"
    if isinstance(error, MemoryError) or _HOST_FULL.search(str(error)):
        return (
            "The host ran out of memory.\nClose other programs, or plan for less of it with --host-memory.",
            "host_memory",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk that holds {folder} is full.\nFree some space, and go on with `ds-finetune resume`.", None
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"Rank {rank} failed with {summary}\nThe details are in {log}.", "crash"
