"""The most memory that the ranks have held."""

import resource
from itertools import takewhile

import psutil
import torch

from ds_finetune.planning.plan import Plan
from ds_finetune.runs.measurement import Peaks
from ds_finetune.training.ranks import Ranks

LAUNCHER_DEPTH = 2  # our supervisor and torchrun, or DeepSpeed's runner and its launcher


def measure_peaks(plan: Plan, ranks: Ranks) -> Peaks:
    """A collective. The result is the first rank's node's."""
    on_cuda = ranks.device.type == "cuda"
    gpu_bytes = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()] if on_cuda else [0, 0]
    allocated, reserved, resident = zip(*ranks.gather([*gpu_bytes, own_peak_bytes()]), strict=True)
    own_program = psutil.Process().exe()
    parents = takewhile(lambda parent: parent.as_dict(["exe"])["exe"] == own_program, psutil.Process().parents())
    launchers_bytes = sum(parent.memory_info().rss for parent in list(parents)[:LAUNCHER_DEPTH])
    return Peaks(
        gpu_allocated_bytes=int(max(allocated)) or None,
        gpu_reserved_bytes=int(max(reserved)) or None,
        host_bytes=int(sum(resident[: plan.ranks_per_node])) + launchers_bytes,
    )


def own_peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
