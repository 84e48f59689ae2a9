"""The machines of a run, each as its own first rank finds it."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import psutil

from ds_finetune.errors import Faults
from ds_finetune.planning.gpus import Gpu
from ds_finetune.planning.host import free_host_memory, usable_cores


@dataclass(frozen=True)
class Node:
    name: str
    num_ranks: int
    gpus: tuple[Gpu, ...]  # all that can be seen
    host_bytes: int
    host_source: str
    num_cores: int

    @classmethod
    def here(cls, num_ranks: int, gpus: tuple[Gpu, ...], *, are_ranks_started: bool) -> Self:
        held_bytes = psutil.Process().memory_info().rss * (num_ranks if are_ranks_started else 1)
        return cls(socket.gethostname(), num_ranks, gpus, *free_host_memory(held_bytes), usable_cores())


@dataclass(frozen=True)
class LaunchedRanks:
    """The ranks that an outside launcher has already started."""

    on_this_node: int
    in_all: int
    other_nodes: tuple[Node, ...] = ()


def check_gpus(nodes: Sequence[Node], faults: Faults) -> None:
    with_gpus = [node for node in nodes if node.gpus]
    for node in nodes:
        where = f" on {node.name}" * (len(nodes) > 1)
        if with_gpus and len(node.gpus) < node.num_ranks:
            faults.add(
                f"{node.num_ranks} GPUs are asked for{where}, but {len(node.gpus)} can be seen.\n"
                "Ask for fewer, or check CUDA_VISIBLE_DEVICES."
            )
