"""The hardware to plan for: what the user described, and for the rest what this machine has."""

import os
import shutil
from dataclasses import dataclass, field, replace
from typing import Any

from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.planning.cards import GENERIC_CARD, Card, card_named
from ds_finetune.planning.gpus import Gpu, detect_gpus
from ds_finetune.planning.host import free_disk_bytes, pinned_rounding_limit_bytes
from ds_finetune.planning.nodes import LaunchedRanks, Node, check_gpus
from ds_finetune.units import GIB, format_gib

CORES_PER_DESCRIBED_GPU = 4
NOTEWORTHY_USE_BYTES = GIB


@dataclass(frozen=True, kw_only=True)
class Hardware:
    card: Card | None  # None is the CPU. Of unequal cards, the oldest stands for all
    gpu_bytes: int | None  # the least that any rank has; None on a CPU without a cap
    ranks_per_node: int = 1
    num_nodes: int = 1
    num_missing_ranks: int = 0  # where the ranks do not divide evenly among the nodes
    host_bytes: int | None  # None where there is as much as we ask for
    host_source: str = "as given"
    disk_bytes: int | None = None  # None where the hardware is not this machine's
    num_cores: int = CORES_PER_DESCRIBED_GPU
    under_deepspeed_launcher: bool = False
    pinned_rounding_limit_bytes: float = field(default_factory=pinned_rounding_limit_bytes)
    notes: tuple[str, ...] = ()

    @property
    def num_ranks(self) -> int:
        return self.ranks_per_node * self.num_nodes - self.num_missing_ranks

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
    num_ranks_here = launched.on_this_node if launched else config.gpus or len(gpus) or 1
    nodes = [Node.here(num_ranks_here, gpus, are_ranks_started=bool(launched))]
    nodes += launched.other_nodes if launched else ()
    num_nodes = len(nodes) if launched else config.nodes or 1
    num_ranks = sum(node.num_ranks for node in nodes) if launched else num_ranks_here * num_nodes
    ranks_per_node = -(-num_ranks // num_nodes)
    if to_run:
        _check_runnable(config, nodes, launched, faults)
    gpus = tuple(gpu for node in nodes for gpu in node.gpus[: node.num_ranks])

    limits_bytes = [gpu.free_bytes for gpu in gpus]
    if config.gpu_memory or named:
        limits_bytes.append(config.gpu_memory or int(GIB * (named or GENERIC_CARD).memory_gib))
    card = named or _oldest(gpus) or (GENERIC_CARD if config.gpu_memory and not to_run else None)
    is_described = not to_run and bool(config.gpu or config.gpu_memory or config.host_memory or num_nodes > 1)

    # A node with more ranks than the plan gives each counts as one with less memory.
    tightest = min(nodes, key=lambda node: node.host_bytes / node.num_ranks)
    host_bytes, host_source = tightest.host_bytes * ranks_per_node // tightest.num_ranks, tightest.host_source
    num_cores = max(1, min(node.num_cores * ranks_per_node // node.num_ranks for node in nodes))
    if config.host_memory and (not to_run or config.host_memory < host_bytes):
        host_bytes, host_source = config.host_memory, "as given"
    return Hardware(
        card=card,
        gpu_bytes=min(limits_bytes, default=None),
        ranks_per_node=ranks_per_node,
        num_nodes=num_nodes,
        num_missing_ranks=ranks_per_node * num_nodes - num_ranks,
        host_bytes=host_bytes,
        host_source=host_source,
        disk_bytes=None if is_described else free_disk_bytes(config.output_dir or DEFAULT_RUNS_FOLDER),
        num_cores=CORES_PER_DESCRIBED_GPU * ranks_per_node if is_described and card else num_cores,
        under_deepspeed_launcher=launched is not None and "TORCHELASTIC_RUN_ID" not in os.environ,
        notes=_notes(config, gpus, card),
    )


def count_ranks(config: RunConfig, launched: LaunchedRanks | None) -> int:
    if launched:
        return launched.in_all
    with Faults().collecting():  # `find_hardware` reports a broken driver
        return (config.gpus or len(detect_gpus()) or 1) * (config.nodes or 1)
    return config.nodes or 1


def _check_runnable(config: RunConfig, nodes: list[Node], launched: LaunchedRanks | None, faults: Faults) -> None:
    if launched:
        for name, given, started in (
            ("--gpus", config.gpus, nodes[0].num_ranks),
            ("--nodes", config.nodes, len(nodes)),
        ):
            if given not in (None, started):
                faults.add(f"{name} is {given}, but the launcher started {started}.\nLeave {name} out.")
    elif (config.nodes or 1) > 1:
        faults.add(
            "This command starts ranks on one node only.\n"
            "For --nodes, use `ds-finetune slurm`, or start launch/train.py with torchrun on each."
        )
    check_gpus(nodes, faults)
    # Triton builds a small launcher in C. On the CPU the kernels themselves are C++.
    variable, compiler = ("CC", "gcc") if nodes[0].gpus else ("CXX", "g++")
    if config.compile and not shutil.which(os.environ.get(variable, compiler)):
        faults.add(f"--compile needs {compiler}, and there is none here.\nInstall it, set {variable}, or leave it out.")
    if config.gpu and not nodes[0].gpus:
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
