"""What a plan needs of the GPU, the host and the disk, beside what they have."""

from typing import Self

from pydantic import BaseModel, computed_field

from ds_finetune.config import RunConfig
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.memory import overheads
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.states import ADAM_BYTES
from ds_finetune.planning.memory.terms import FP32_BYTES, Moment, Terms, added, total
from ds_finetune.planning.plan import Plan


class Budget(BaseModel):
    required_bytes: int  # the sum of the terms
    capacity_bytes: int | None  # None where it does not count
    terms: Terms
    fullest_at: str | None = None

    @classmethod
    def of(cls, terms: Terms, capacity_bytes: int | None, **more: object) -> Self:
        return cls(required_bytes=total(terms), capacity_bytes=capacity_bytes, terms=terms, **more)

    @property
    def missing_bytes(self) -> int:
        return 0 if self.capacity_bytes is None else max(0, self.required_bytes - self.capacity_bytes)


class GpuBudget(Budget):
    peak_allocated_bytes: int  # what torch.cuda.max_memory_allocated will say on the fullest rank


class DiskBudget(Budget):
    checkpoint_bytes: int


class Estimate(BaseModel):
    plan: Plan
    gpu: GpuBudget
    host: Budget  # one node's
    disk: DiskBudget
    update_seconds: dict[str, float]  # by cause

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fits(self) -> bool:
        return not any(budget.missing_bytes for budget in self.budgets.values())

    @property
    def budgets(self) -> dict[str, Budget]:
        return {"GPU": self.gpu, "host": self.host, "disk": self.disk}

    @property
    def seconds(self) -> float:
        return sum(self.update_seconds.values())


def gpu_budget(job: Job, moments: list[Moment], hardware: Hardware) -> GpuBudget:
    if hardware.gpu_bytes is None:
        return GpuBudget.of({}, 0, peak_allocated_bytes=0)
    peak = max(moments, key=lambda moment: total(moment.device))
    allocated = added(peak.device, overheads.gpu_workspaces(job.plan))
    terms = added(allocated, overheads.outside_gpu_allocator(job.plan), overheads.gpu_margin(job.plan, allocated))
    return GpuBudget.of(terms, hardware.gpu_bytes, fullest_at=peak.name, peak_allocated_bytes=total(allocated))


def host_budget(job: Job, moments: list[Moment], hardware: Hardware, config: RunConfig) -> Budget:
    """With no GPU, the device's tensors are here too. Each rank is taken to be as full as the fullest."""

    def of_one_rank(moment: Moment) -> int:
        return total(moment.host) + (0 if job.on_cuda else total(moment.device))

    peak = max(moments, key=of_one_rank)
    tensors, fullest_at = added(peak.host, {} if job.on_cuda else peak.device), peak.name
    tensors = {name: size_bytes * job.plan.ranks_per_node for name, size_bytes in tensors.items()}
    # The first rank reads the pretrained model, and reloads the export once the engine is gone.
    if (model_bytes := FP32_BYTES * job.shape.num_parameters) > total(tensors):
        tensors, fullest_at = {"reloaded_model": model_bytes}, "export"
    terms = added(tensors, overheads.host_programs(job.plan, hardware, config))
    return Budget.of(added(terms, overheads.host_margin(terms)), hardware.host_bytes, fullest_at=fullest_at)


def disk_budget(job: Job, hardware: Hardware, config: RunConfig) -> DiskBudget:
    checkpoint_bytes = (FP32_BYTES + ADAM_BYTES) * job.layout.num_trained
    # Those that are kept, the best, and the one that is being written.
    num_checkpoints = config.keep_checkpoints + (config.validation_fraction != 0) + 1
    num_checkpoints = min(num_checkpoints, config.max_steps or num_checkpoints)
    terms = {"model": FP32_BYTES * job.shape.num_parameters, "checkpoints": num_checkpoints * checkpoint_bytes}
    return DiskBudget.of(terms, hardware.disk_bytes, checkpoint_bytes=checkpoint_bytes)
