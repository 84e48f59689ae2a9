"""What the ranks are asked to measure, and what they found."""

from typing import Any, Self

from pydantic import BaseModel

from ds_finetune.config import RunConfig
from ds_finetune.models.outline import Outline
from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.request import Request
from ds_finetune.units import format_gib


class Trial(BaseModel):
    model: dict[str, Any]  # a config.json
    settings: RunConfig
    block_size: int
    plan: Plan
    deepspeed_config: dict[str, Any]
    # The first update creates Adam's moments, finds the loss scale and records ZeRO-3's order of layers.
    num_updates: int = 3

    @classmethod
    def of(cls, model: Outline, request: Request, plan: Plan) -> Self:
        return cls(
            model=model.config,
            settings=request.config,
            block_size=request.block_size,
            plan=plan,
            deepspeed_config=request.deepspeed_config(plan),
        )

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.model)


class Peaks(BaseModel):
    gpu_allocated_bytes: int | None  # on the fullest rank; None on the CPU
    gpu_reserved_bytes: int | None
    host_bytes: int  # the resident sizes of one node's ranks, each at its peak, and of their launcher


class TrialResult(BaseModel):
    peaks: Peaks
    update_seconds: float  # the median, without the first
    tokens_per_second: float
    losses: list[float]
    num_skipped: int


def compare_peaks(estimate: Estimate, peaks: Peaks) -> str:
    pairs = [("host", estimate.host.required_bytes, peaks.host_bytes)]
    if peaks.gpu_allocated_bytes:
        pairs.insert(0, ("GPU", estimate.gpu.peak_allocated_bytes, peaks.gpu_allocated_bytes))
    return "\n".join(
        f"{name}: predicted {format_gib(predicted)}, measured {format_gib(measured)} ({predicted / measured - 1:+.0%})"
        for name, predicted, measured in pairs
    )
