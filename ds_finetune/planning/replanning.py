"""Plans for a run that has had one before."""

from dataclasses import replace
from typing import Any, Literal

from ds_finetune.errors import InputError
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.request import Request
from ds_finetune.planning.search import estimate_plan, find_plan

PINS = ("micro_batch_size", "activation_checkpointing", "offload", "zero_stage", "precision")


def staying_close_to(stored: Plan, request: Request) -> Estimate | None:
    """The stored plan, but for what is pinned now; or one in its precision; or None if neither fits."""
    whole = {
        "zero_stage": stored.zero_stage,
        "offload": stored.offload,
        "precision": stored.precision,
        "micro_batch_size": stored.micro_batch_size,
        "activation_checkpointing": stored.checkpointed_layers,
    }
    hardware, ds_file = request.hardware, request.ds_file
    if (hardware.plan_fields["device"] != stored.device) or stored.precision not in ds_file.precisions:
        return None
    is_same_layout = hardware.num_ranks == stored.num_ranks and stored.offload in ds_file.offloads
    for kept in [whole] * is_same_layout + [{"precision": stored.precision}]:
        pins = {name: value for name, value in kept.items() if getattr(request.config, name) is None}
        try:
            best = find_plan(_with(request, pins)).best
        except InputError:  # it contradicts what is pinned now, or this card
            continue
        if best.fits or request.config.ignore_estimate:
            return best
    return None


def leaner_than(failed: Plan, request: Request, memory: Literal["gpu", "host"]) -> Estimate | None:
    """The fastest plan that saves half of what can be saved. What the user pinned gives way only if it must."""

    def need(estimate: Estimate) -> int:
        return int(getattr(estimate, memory).required_bytes)

    def limited(open_request: Request, limit_bytes: int) -> Request:
        change: dict[str, Any] = {f"{memory}_bytes": limit_bytes}
        return replace(open_request, hardware=replace(open_request.hardware, **change))

    failed_bytes = need(estimate_plan(request, failed))
    freed = _with(request, dict.fromkeys(PINS) | {"precision": failed.precision})
    for open_request in (request, replace(freed, ds_file=DeepSpeedFile(request.ds_file.passed_on))):
        # With no memory at all, the search ends with the leanest plans.
        considered = find_plan(limited(open_request, 1)).considered
        other = "host" if memory == "gpu" else "gpu"
        usable = [each for each in considered if not getattr(each, other).missing_bytes] or considered
        least_bytes = min(map(need, usable))
        if least_bytes < failed_bytes:
            plan = find_plan(limited(open_request, (least_bytes + failed_bytes) // 2)).best.plan
            if need(leaner := estimate_plan(request, plan)) < failed_bytes:
                return leaner
    return None


def _with(request: Request, settings: dict[str, Any]) -> Request:
    return replace(request, config=request.config.model_copy(update=settings))
