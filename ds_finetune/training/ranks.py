"""This process's place among the ranks, and the few collectives that we call ourselves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ds_finetune.config import RunConfig
from ds_finetune.errors import TrainingError
from ds_finetune.planning.memory.overheads import outside_gpu_allocator
from ds_finetune.planning.memory.terms import total
from ds_finetune.planning.plan import Plan

# Ranks do not finish their imports at the same moment.
LEAST_TIMEOUT_MINUTES = 0.5


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @classmethod
    def join(cls, plan: Plan, settings: RunConfig, store: dist.Store | None = None) -> Self:
        """Forms the process group from the launcher's environment, unless this process is in one already."""
        device = torch.device("cpu")
        if plan.device == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            _check_cuda(plan, device)
            torch.cuda.set_device(device)
            if settings.gpu_memory:
                tensors_bytes = max(0, settings.gpu_memory - total(outside_gpu_allocator(plan)))
                share = tensors_bytes / torch.cuda.get_device_properties(device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if plan.device == "cuda" else "gloo",
                store=store,
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                timeout=timedelta(minutes=max(settings.stall_minutes, LEAST_TIMEOUT_MINUTES)),
            )
        return cls(dist.get_rank(), dist.get_world_size(), device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> int:
        """The number of its node's first rank."""
        return self.rank - int(os.environ["LOCAL_RANK"])

    def sum(self, value: Tensor) -> float:
        dist.all_reduce(value)
        return value.item()

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values, by rank."""
        table = torch.zeros(self.count, len(values), dtype=torch.float64, device=self.device)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(table)
        return table.tolist()

    def share(self, value: object) -> list[Any]:
        """Every rank's small value, by rank."""
        values = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def take_first(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, src=0)
        return tensor

    def broadcast(self, tensor: Tensor | None, shape: torch.Size) -> Tensor:
        """The first rank's fp32 tensor, on every rank's device."""
        shared = torch.empty(shape, device=self.device) if tensor is None else tensor.to(self.device)
        return self.take_first(shared)


def _check_cuda(plan: Plan, device: torch.device) -> None:
    try:
        torch.ones(1, device=device).add(1).item()
    except (AssertionError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise TrainingError(
            f"torch {torch.__version__} cannot run on the {plan.device_name}: {str(error).splitlines()[0]}\n"
            "Install a build for this card and driver, as scripts/setup does. Pascal and Volta cards need "
            "`pip install --force-reinstall 'torch<2.15' --index-url https://download.pytorch.org/whl/cu126`."
        ) from error
