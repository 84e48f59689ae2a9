"""The memory, cores and disk that this process may use."""

import importlib.util
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def free_host_memory(held_by_us_bytes: int) -> tuple[int, str]:
    """The tightest limit in bytes, and what sets it. What our processes hold already is theirs to use."""
    limits = [(psutil.virtual_memory().available + held_by_us_bytes, "free on this machine")]
    for limit_bytes, used_bytes in _cgroup_limits():
        limits.append((min(limit_bytes, limit_bytes - used_bytes + held_by_us_bytes), "left in this container or job"))
    if granted_mib := _slurm_mib():
        limits.append((granted_mib << 20, "granted by Slurm"))
    return min(limits)


def count_oom_kills() -> int | None:
    """By this kernel, in any cgroup. None if it does not say."""
    with suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return None


@cache
def has_cuda_build_of_torch() -> bool:
    """Without importing it."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())


def pinned_rounding_limit_bytes() -> float:
    """As the user has set it for torch's allocator, which reads only the first of these that is set."""
    options = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    match = re.search(r"pinned_max_round_threshold_mb\s*:\s*(\d+)", options)
    return int(match[1]) << 20 if match else math.inf


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))  # noqa: PTH110


def free_disk_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def _slurm_mib() -> int:
    def number(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdigit() else 0

    return (
        number("MEM_PER_NODE")
        or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
        or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    )


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """(limit, use) of this process's group and each above it. Cached files are no use: the kernel drops them."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, limit_file, used_keys = CGROUP_ROOT, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file, used_keys = CGROUP_ROOT / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or "max"
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()), sum(int(counts.get(key, 0)) for key in used_keys)
