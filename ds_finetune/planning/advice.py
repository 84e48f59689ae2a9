"""When nothing fits: what is short, and the smallest changes that would do."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ds_finetune.config import flag
from ds_finetune.errors import InputError
from ds_finetune.models.known import KNOWN_MODELS
from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.replanning import PINS
from ds_finetune.planning.request import Request
from ds_finetune.planning.search import Answer, find_plan, fits_in_memory
from ds_finetune.units import GIB, format_gib

SMALLEST_USEFUL_BLOCK = 64
MOST_GPUS_ON_A_NODE = 8
USUAL_LORA_RANK = 16


def shortages(estimate: Estimate) -> list[str]:
    return [
        f"The {name} is {format_gib(budget.missing_bytes)} short: the plan needs {format_gib(budget.required_bytes)} "
        f"of {format_gib(budget.capacity_bytes or 0)}."
        for name, budget in estimate.budgets.items()
        if budget.missing_bytes
    ]


def remedies(request: Request, answer: Answer) -> list[str]:
    """Each would do by itself, but for the disk's, which comes on top."""
    found = []
    if not fits_in_memory(answer.best):
        found = [*_fewer_pins(request), *_shorter_rows(request), *_more_memory(answer), *_more_gpus(request)]
        found += [*_fewer_trained(request), *_smaller_model(request)]
    if answer.best.disk.missing_bytes:
        fewer = ", use --keep-checkpoints 1" * (request.config.keep_checkpoints > 1)
        found.append(
            f"free {format_gib(answer.best.disk.missing_bytes)} of disk{fewer}, or choose another --output-dir"
        )
    return found


def _would_fit(request: Request) -> bool:
    try:
        return fits_in_memory(find_plan(request).best)
    except InputError:  # the change contradicts something that is pinned
        return False


def _fewer_pins(request: Request) -> Iterator[str]:
    config = request.config
    pinned = [name for name in PINS if getattr(config, name) is not None]

    def without(names: list[str]) -> Request:
        return replace(request, config=config.model_copy(update=dict.fromkeys(names)))

    def said(names: list[str]) -> str:
        return ", ".join(map(flag, names)) + (f" (also in {config.ds})" if config.ds else "")

    if enough := [name for name in pinned if _would_fit(without([name]))]:
        yield from (f"let the planner choose {said([name])}" for name in enough)
    elif (pinned or config.ds) and _would_fit(replace(without(pinned), ds_file=DeepSpeedFile())):
        yield "leave out --ds and the plan's flags" if config.ds else f"let the planner choose {said(pinned)}"


def _shorter_rows(request: Request) -> Iterator[str]:
    block_size = request.block_size
    while (block_size := block_size // 2) >= SMALLEST_USEFUL_BLOCK:
        if _would_fit(replace(request, block_size=block_size)):
            yield f"use --block-size {block_size}"
            return


def _more_memory(answer: Answer) -> Iterator[str]:
    def whole_gib(size_bytes: int) -> str:
        return f"{math.ceil(size_bytes / GIB):,} GiB"

    host_bytes = [each.host.required_bytes for each in answer.considered if not each.gpu.missing_bytes]
    gpu_bytes = [each.gpu.required_bytes for each in answer.considered if not each.host.missing_bytes]
    if host_bytes:
        yield f"have {whole_gib(min(host_bytes))} of host memory"
    if gpu_bytes:
        yield f"have {whole_gib(min(gpu_bytes))} free on each GPU"
    if not host_bytes and not gpu_bytes:
        gpu, host = (whole_gib(budget.required_bytes) for budget in (answer.best.gpu, answer.best.host))
        yield f"have {gpu} free on each GPU and {host} of host memory"


def _more_gpus(request: Request) -> Iterator[str]:
    for number in range(request.hardware.ranks_per_node + 1, MOST_GPUS_ON_A_NODE + 1) if request.hardware.card else ():
        if _would_fit(replace(request, hardware=replace(request.hardware, ranks_per_node=number))):
            yield f"use {number} such GPUs"
            return


def _fewer_trained(request: Request) -> Iterator[str]:
    with_lora = replace(request, config=request.config.model_copy(update={"lora_rank": USUAL_LORA_RANK}))
    if not request.config.lora_rank and _would_fit(with_lora):
        yield f"train adapters, with --lora-rank {USUAL_LORA_RANK}"


def _smaller_model(request: Request) -> Iterator[str]:
    for model in reversed([model for model in KNOWN_MODELS if not model.is_for_proteins]):
        shape = ModelShape.from_config(model.config)
        if shape.num_parameters < request.shape.num_parameters and _would_fit(replace(request, shape=shape)):
            yield f"take a model of {model.size}, such as {model.short_name}"
            return
