"""All that a job's memory depends on."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.memory.layout import Layout, layout_of
from ds_finetune.planning.memory.terms import BYTES_BY_PRECISION
from ds_finetune.planning.plan import Plan

# DeepSpeed's own, for the keys that a configuration leaves out.
ZERO_DEFAULTS = {
    "reduce_bucket_size": 500_000_000,
    "sub_group_size": 1_000_000_000,
    "stage3_prefetch_bucket_size": 50_000_000,
    "stage3_max_live_parameters": 1_000_000_000,
    "stage3_max_reuse_distance": 1_000_000_000,
    "stage3_param_persistence_threshold": 100_000,
    "overlap_comm": False,
}


@dataclass(frozen=True)
class Job:
    shape: ModelShape
    block_size: int
    plan: Plan
    zero_config: dict[str, Any]  # the "zero_optimization" section
    has_dropout: bool = True
    tuning: Tuning = field(default_factory=Tuning)
    draws_samples: bool = False
    pinned_rounding_limit_bytes: float = math.inf

    def zero(self, key: str) -> int:
        return int(self.zero_config.get(key, ZERO_DEFAULTS[key]))

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.shape, self.tuning)

    @cached_property
    def value_bytes(self) -> int:
        """Of a working weight, a gradient or an activation."""
        return BYTES_BY_PRECISION[self.plan.precision]

    @property
    def num_tokens(self) -> int:
        """In a micro-batch."""
        return self.plan.micro_batch_size * self.block_size

    @property
    def accumulates(self) -> bool:
        return self.plan.gradient_accumulation_steps > 1

    @property
    def on_cuda(self) -> bool:
        return self.plan.device == "cuda"

    @property
    def pins(self) -> bool:
        return self.on_cuda and bool(self.zero_config.get("offload_optimizer", {}).get("pin_memory", True))
