"""The hardware to plan for: what the user described, and for the rest what this machine has."""

import os
from dataclasses import dataclass, replace
from typing import Any

import psutil

from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.planning.cards import GENERIC_CARD, Card, card_named
from ds_finetune.planning.gpus import Gpu, detect_gpus
from ds_finetune.planning.host import free_disk_bytes, free_host_memory, usable_cores
from ds_finetune.units import GIB, format_gib

CORES_PER_DESCRIBED_GPU = 4
NOTEWORTHY_USE_BYTES = GIB


@dataclass(frozen=True)
class LaunchedRanks:
    """The ranks that an outside launcher has already started."""

    on_this_node: int
    in_all: int


@dataclass(frozen=True, kw_only=True)
class Hardware:
    card: Card | None  # None is the CPU. Of unequal cards, the oldest stands for all
    gpu_bytes: int | None  # the least that any rank has; None on a CPU without a cap
    ranks_per_node: int = 1
    num_nodes: int = 1
    host_bytes: int
    host_source: str = "as given"
    disk_bytes: int | None = None  # None where the hardware is not this machine's
    num_cores: int = CORES_PER_DESCRIBED_GPU
    under_deepspeed_launcher: bool = False
    notes: tuple[str, ...] = ()

    @property
    def num_ranks(self) -> int:
        return self.ranks_per_node * self.num_nodes

    @property
    def plan_fields(self) -> dict[str, Any]:
        device = (
            {"device": "cuda", "device_name": self.card.name} if self.card else {"device": "cpu", "device_name": "CPU"}
        )
        return {**device, "num_ranks": self.num_ranks, "num_nodes": self.num_nodes}


def find_hardware(
    config: RunConfig, faults: Faults, launched: LaunchedRanks | None = None, *, to_run: bool
) -> Hardware:
    """To run on, the flags only narrow what is here. Otherwise they may describe any machine."""
    named: Card | None = None
    with faults.collecting():
        named = card_named(config.gpu) if config.gpu else None
    gpus: tuple[Gpu, ...] = ()
    if to_run or not (config.gpu or config.gpu_memory):
        with faults.collecting():
            gpus = detect_gpus()
    ranks_per_node, num_nodes = _count_ranks(config, len(gpus), launched)
    if to_run:
        _check_runnable(config, len(gpus), ranks_per_node, num_nodes, launched, faults)
    gpus = gpus[:ranks_per_node]

    limits_bytes = [gpu.free_bytes for gpu in gpus]
    if config.gpu_memory or named:
        limits_bytes.append(config.gpu_memory or int(GIB * (named or GENERIC_CARD).memory_gib))
    card = named or _oldest(gpus) or (GENERIC_CARD if config.gpu_memory and not to_run else None)
    is_described = not to_run and bool(config.gpu or config.gpu_memory or config.host_memory or num_nodes > 1)

    held_bytes = psutil.Process().memory_info().rss * (launched.on_this_node if launched else 1)
    host_bytes, host_source = free_host_memory(held_bytes)
    if config.host_memory and (not to_run or config.host_memory < host_bytes):
        host_bytes, host_source = config.host_memory, "as given"
    return Hardware(
        card=card,
        gpu_bytes=min(limits_bytes, default=None),
        ranks_per_node=ranks_per_node,
        num_nodes=num_nodes,
        host_bytes=host_bytes,
        host_source=host_source,
        disk_bytes=None if is_described else free_disk_bytes(config.output_dir or DEFAULT_RUNS_FOLDER),
        num_cores=CORES_PER_DESCRIBED_GPU * ranks_per_node if is_described and card else usable_cores(),
        under_deepspeed_launcher=launched is not None and "TORCHELASTIC_RUN_ID" not in os.environ,
        notes=_notes(config, gpus, card),
    )


def count_ranks(config: RunConfig, launched: LaunchedRanks | None) -> int:
    return find_hardware(config, Faults(), launched, to_run=True).num_ranks


def _count_ranks(config: RunConfig, num_gpus: int, launched: LaunchedRanks | None) -> tuple[int, int]:
    """Returns (ranks on a node, nodes)."""
    if launched:
        return launched.on_this_node, -(-launched.in_all // launched.on_this_node)
    return config.gpus or num_gpus or 1, config.nodes or 1


def _check_runnable(
    config: RunConfig,
    num_gpus: int,
    ranks_per_node: int,
    num_nodes: int,
    launched: LaunchedRanks | None,
    faults: Faults,
) -> None:
    for name, given, started in (("--gpus", config.gpus, ranks_per_node), ("--nodes", config.nodes, num_nodes)):
        if given not in (None, started):
            faults.add(f"{name} is {given}, but the launcher started {started}.\nLeave {name} out.")
    if num_nodes > 1 and not launched:
        faults.add("This command starts ranks on one node only.\nFor --nodes, start launch/train.py with torchrun.")
    if 0 < num_gpus < ranks_per_node:
        faults.add(
            f"{ranks_per_node} GPUs are asked for, but {num_gpus} can be seen.\n"
            "Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    if config.gpu and not num_gpus:
        faults.add(
            f"--gpu is {config.gpu}, but no GPU can be seen here.\n"
            "Leave it out to train on the CPU. `ds-finetune estimate-memory` plans for other machines."
        )


def _oldest(gpus: tuple[Gpu, ...]) -> Card | None:
    if not gpus:
        return None
    gpu = min(gpus, key=lambda gpu: gpu.compute_capability)
    return replace(gpu.card, name=" and ".join(dict.fromkeys(gpu.name for gpu in gpus)))


def _notes(config: RunConfig, gpus: tuple[Gpu, ...], card: Card | None) -> tuple[str, ...]:
    notes = [
        f"Other programs and the driver hold {format_gib(gpu.total_bytes - gpu.free_bytes)} of GPU {index}."
        for index, gpu in enumerate(gpus)
        if gpu.total_bytes - gpu.free_bytes > NOTEWORTHY_USE_BYTES
    ]
    if len({gpu.name for gpu in gpus}) > 1:
        notes.append("The cards differ, so the plan is for the least memory and the oldest card among them.")
    if config.gpu_memory and card is None:
        notes.append("There is no GPU, so --gpu-memory limits the plan's tensors that would be on one.")
    return tuple(notes)
