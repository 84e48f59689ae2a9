"""The most memory that the ranks have held."""

import os
import resource
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import psutil
import torch

from ds_finetune.runs.measurement import Peaks
from ds_finetune.training.ranks import Ranks

LAUNCHER_DEPTH = 2  # our supervisor and torchrun, or DeepSpeed's runner and its launcher


def measure_peaks(ranks: Ranks) -> Peaks:
    """A collective."""
    on_cuda = ranks.device.type == "cuda"
    gpu_bytes = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()] if on_cuda else [0, 0]
    own = [*gpu_bytes, own_peak_bytes() + launchers_bytes(), ranks.node]
    allocated, reserved, resident, nodes = zip(*ranks.gather(own), strict=True)
    return Peaks(
        gpu_allocated_bytes=int(max(allocated)) or None,
        gpu_reserved_bytes=int(max(reserved)) or None,
        host_bytes=fullest_node_bytes(resident, nodes),
    )


def fullest_node_bytes(bytes_by_rank: Sequence[float], node_by_rank: Sequence[float]) -> int:
    totals: Counter[float] = Counter()
    for size_bytes, node in zip(bytes_by_rank, node_by_rank, strict=True):
        totals[node] += int(size_bytes)
    return max(totals.values())


def launchers_bytes() -> int:
    """Only a node's first rank counts them."""
    if os.environ["LOCAL_RANK"] != "0":
        return 0
    own_program = psutil.Process().exe()
    parents = takewhile(lambda parent: parent.as_dict(["exe"])["exe"] == own_program, psutil.Process().parents())
    return sum(parent.memory_info().rss for parent in list(parents)[:LAUNCHER_DEPTH])


def own_peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
