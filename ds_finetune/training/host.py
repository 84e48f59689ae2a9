"""How a rank uses its host: the environment, the cores and the C allocator."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ds_finetune.planning.plan import Plan

_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
MMAP_THRESHOLD_BYTES = 128 << 10


def configure_host(plan: Plan) -> None:
    """Call it before DeepSpeed is imported and before CUDA is used."""
    # Left to choose, DeepSpeed falls back on the CPU with only a warning.
    os.environ["DS_ACCELERATOR"] = plan.device
    # CUDA then numbers the cards as nvidia-smi and the planner do.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # For --compile. Its pool would start a copy of torch for each core, to build a handful of kernels.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if hasattr(_LIBC, "mallopt"):
        # glibc otherwise keeps freed tensors of up to 32 MiB, which adds up to GiBs that no estimate can foresee.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Their objects live to the end. Searching them for garbage costs seconds now, and pauses later."""
    is_first_time = not gc.get_freeze_count()
    gc.disable()
    try:
        yield
    finally:
        if is_first_time:
            gc.freeze()
        gc.enable()


def return_freed_memory() -> None:
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
