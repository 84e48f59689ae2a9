"""Finds the fastest plan that fits, among those that the request leaves open."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ds_finetune.config import Offload, Precision
from ds_finetune.planning.estimate import Estimate, disk_budget, gpu_budget, host_budget
from ds_finetune.planning.memory.activations import our_passes
from ds_finetune.planning.memory.moments import moments_of
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.request import Choices, Request
from ds_finetune.planning.timing import update_seconds

# The time model cannot tell plans this close apart, so the one that leaves more memory free wins.
AS_FAST = 1.02
# On a CPU, more memory buys little speed, and the rest of the machine lives in the same RAM.
CPU_SHARE_OF_HOST = 0.9


@dataclass(frozen=True)
class Answer:
    best: Estimate  # or, if nothing fits, the nearest
    considered: list[Estimate]  # from the fastest that fits down


def find_plan(request: Request) -> Answer:
    hardware = request.hardware
    if hardware.card or hardware.host_bytes is None:
        return _search(request)

    def within(host_bytes: int) -> Answer:
        return _search(replace(request, hardware=replace(hardware, host_bytes=host_bytes)))

    answer = within(int(CPU_SHARE_OF_HOST * hardware.host_bytes))
    if (needed := answer.best.host).missing_bytes and needed.required_bytes <= hardware.host_bytes:
        answer = within(needed.required_bytes)
    for estimate in answer.considered:
        estimate.host.capacity_bytes = hardware.host_bytes
    return answer


def _search(request: Request) -> Answer:
    choices = Choices.of(request)
    considered: list[Estimate] = []
    for (stage, offload), precision in itertools.product(choices.shardings, choices.precisions):
        for pin_memory in choices.pinnings if offload != "none" else [False]:
            found = list(_each_batch(request, choices, stage, offload, precision, pin_memory))
            considered += found
            if not any(estimate.host.missing_bytes for estimate in found):
                break  # pinning is only given up to save host memory
    considered.sort(key=_preference)
    best = considered[0]
    if fits_in_memory(best):
        as_fast = [each for each in considered if fits_in_memory(each) and each.seconds <= AS_FAST * best.seconds]
        best = min(as_fast, key=lambda each: each.gpu.required_bytes or each.host.required_bytes)
    return Answer(best, considered)


def estimate_plan(request: Request, plan: Plan) -> Estimate:
    job, hardware = request.job(plan), request.hardware
    moments = moments_of(job, our_passes(job))
    return Estimate(
        plan=plan,
        gpu=gpu_budget(job, moments, hardware),
        host=host_budget(job, moments, hardware, request.config),
        disk=disk_budget(job, hardware, request.config),
        update_seconds=update_seconds(job, hardware, request.config.global_batch_size),
    )


def fits_in_memory(estimate: Estimate) -> bool:
    """No plan changes what the disk needs."""
    return not (estimate.gpu.missing_bytes or estimate.host.missing_bytes)


def _each_batch(
    request: Request, choices: Choices, stage: int, offload: Offload, precision: Precision, pin_memory: bool
) -> Iterator[Estimate]:
    """For each micro-batch, the plan that recomputes the fewest layers and fits, or else the leanest."""
    hardware, layers = request.hardware, choices.checkpointed_layers

    def estimate(batch: tuple[int, int], num_checkpointed: int) -> Estimate:
        plan = Plan(
            **hardware.plan_fields,
            zero_stage=stage,
            offload=offload,
            pin_memory=pin_memory,
            precision=precision,
            micro_batch_size=batch[0],
            gradient_accumulation_steps=batch[1],
            checkpointed_layers=num_checkpointed,
        )
        return estimate_plan(request, plan)

    def fewest_recomputed(batch: tuple[int, int]) -> Estimate:
        if fits_in_memory(fastest := estimate(batch, layers[0])) or len(layers) == 1:
            return fastest
        if not fits_in_memory(leanest := estimate(batch, layers[-1])):
            return leanest
        index = bisect.bisect_left(layers, True, lo=1, key=lambda number: fits_in_memory(estimate(batch, number)))
        return estimate(batch, layers[index])

    *accumulating, largest = choices.batches
    for batch in accumulating:
        yield (found := fewest_recomputed(batch))
        if not fits_in_memory(found):
            break
    # Without accumulation some buffers are not made, so this one can fit where a smaller one does not.
    yield fewest_recomputed(largest)


def _preference(estimate: Estimate) -> tuple[int, float, float]:
    """Short of the fewest kinds of memory, then by the least, then the fastest."""
    short = [budget for budget in (estimate.gpu, estimate.host) if budget.missing_bytes]
    return len(short), sum(budget.missing_bytes / budget.required_bytes for budget in short), estimate.seconds
