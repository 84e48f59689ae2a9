"""How the hardware carries out a request. No value here changes what is learned, beyond rounding."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ds_finetune.config import Offload, Precision, RunConfig

OFFLOAD_NAMES = {"none": "no offload", "optimizer": "optimizer offloaded", "all": "optimizer and weights offloaded"}


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    device: Literal["cuda", "cpu"]
    device_name: str
    num_ranks: int
    num_nodes: int = 1
    zero_stage: int
    offload: Offload
    pin_memory: bool = False
    precision: Precision
    micro_batch_size: int
    gradient_accumulation_steps: int
    checkpointed_layers: int

    @property
    def ranks_per_node(self) -> int:
        return -(-self.num_ranks // self.num_nodes)

    @property
    def flags(self) -> list[str]:
        """The flags that pin this plan."""
        values = {
            "--zero-stage": self.zero_stage,
            "--offload": self.offload,
            "--precision": self.precision,
            "--micro-batch-size": self.micro_batch_size,
            "--activation-checkpointing": self.checkpointed_layers or "none",
        }
        return [f"{flag} {value}" for flag, value in values.items()]

    def describe_hardware(self) -> str:
        ranks = f"{self.num_ranks} x {self.device_name}"
        if self.device == "cpu":
            ranks = "1 CPU process" if self.num_ranks == 1 else f"{self.num_ranks} CPU processes"
        return f"{ranks} on {self.num_nodes} nodes" if self.num_nodes > 1 else ranks

    def describe_sharding(self) -> str:
        is_unpinned = self.device == "cuda" and self.offload != "none" and not self.pin_memory
        return f"ZeRO stage {self.zero_stage}, {OFFLOAD_NAMES[self.offload]}{' (unpinned)' * is_unpinned}"

    def describe(self, num_layers: int) -> str:
        first_line = f"{self.describe_hardware()}, {self.precision}, {self.describe_sharding()}"
        return f"{first_line}\n{self.describe_batch(num_layers)}"

    def describe_batch(self, num_layers: int) -> str:
        return (
            f"micro-batch {self.micro_batch_size}, accumulation {self.gradient_accumulation_steps}, "
            f"{self.checkpointed_layers} of {num_layers} layers recomputed"
        )


def plan_warnings(config: RunConfig, plan: Plan) -> list[str]:
    warnings = []
    rows_per_rank = -(-config.global_batch_size // plan.num_ranks)
    if plan.micro_batch_size > rows_per_rank:
        warnings.append(
            f"A micro-batch of {plan.micro_batch_size} is never filled: a global batch of "
            f"{config.global_batch_size} gives a rank {rows_per_rank}. Raise --global-batch-size to use it."
        )
    if plan.num_ranks > config.global_batch_size:
        warnings.append(
            f"A global batch of {config.global_batch_size} leaves some of the {plan.num_ranks} ranks "
            "without rows. Raise --global-batch-size to use them."
        )
    if plan.device == "cpu" and plan.precision != "fp32":
        warnings.append(f"{plan.precision} is many times slower than fp32 on most CPUs.")
    return warnings
