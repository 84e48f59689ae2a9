"""Estimates a job of transformers' Trainer, such as run_clm.py. Nothing is planned: it has Trainer's defaults."""

from dataclasses import dataclass, replace
from typing import Any

from ds_finetune.errors import InputError
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.estimate import Estimate, disk_budget, gpu_budget, host_budget
from ds_finetune.planning.memory.activations import Passes
from ds_finetune.planning.memory.job import ZERO_DEFAULTS, Job
from ds_finetune.planning.memory.moments import walk
from ds_finetune.planning.memory.states import States, states_of
from ds_finetune.planning.memory.stock import states_without_deepspeed, stock_passes
from ds_finetune.planning.memory.terms import rounded_up
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.request import Choices, Request

DEFAULT_MICRO_BATCH_SIZE = 8


@dataclass(frozen=True)
class StockJob:
    request: Request
    is_eager: bool = False
    autocasts: bool = False  # the request's precision is then that of the products

    def __post_init__(self) -> None:
        config = self.request.config
        if not self.uses_deepspeed and config.offload not in (None, "none"):
            raise InputError("Without DeepSpeed there is no --offload.\nGive a --zero-stage, or leave it out.")
        if self.request.tuning.is_partial:
            raise InputError("A stock job is estimated with all of its weights trained.\nLeave LoRA and freezing out.")
        if self.uses_deepspeed and self.autocasts:
            raise InputError(
                f"With DeepSpeed, Trainer keeps the weights in 16 bits and does not autocast.\n"
                f"Use --precision {config.precision}, or --zero-stage none."
            )

    @property
    def uses_deepspeed(self) -> bool:
        return self.request.config.zero_stage is not None or self.request.config.ds is not None

    def job(self) -> Job:
        request, config, hardware = self.request, self.request.config, self.request.hardware
        # Trainer has no global batch to divide, so the file's accumulation cannot contradict one.
        values = request.ds_file.values | {"gradient_accumulation_steps": None}
        choices = Choices.of(replace(request, ds_file=DeepSpeedFile(values)))
        stage, offload = choices.shardings[0]
        micro_batch_size = config.micro_batch_size or DEFAULT_MICRO_BATCH_SIZE
        num_steps = request.ds_file.accumulation_steps or 1
        if config.is_given("global_batch_size"):
            num_steps = rounded_up(config.global_batch_size, micro_batch_size * hardware.num_ranks)
        is_fp32 = self.autocasts or (config.precision is None and "fp32" in request.ds_file.precisions)
        plan = Plan(
            **hardware.plan_fields,
            zero_stage=stage,
            offload=offload,
            pin_memory=choices.pinnings[0] and offload != "none",
            precision="fp32" if is_fp32 else choices.precisions[0],
            micro_batch_size=micro_batch_size,
            gradient_accumulation_steps=num_steps,
            checkpointed_layers=choices.checkpointed_layers[0],
        )
        return Job(request.shape, request.block_size, plan, self._zero_config(plan), request.has_dropout)

    def parts(self, job: Job) -> tuple[list[States], Passes]:
        states = states_of(job) if self.uses_deepspeed else [states_without_deepspeed(job)]
        return states, stock_passes(job, is_eager=self.is_eager, autocasts=self.autocasts)

    def estimate(self) -> Estimate:
        job, hardware = self.job(), self.request.hardware
        states, passes = self.parts(job)
        moments = [moment for one_rank in states for moment in walk(job, one_rank, passes)]
        return Estimate(
            plan=job.plan,
            gpu=gpu_budget(job, moments, hardware),
            host=host_budget(job, moments, hardware, self.request.config),
            disk=disk_budget(job, hardware, self.request.config),
            update_seconds={},
        )

    def _zero_config(self, plan: Plan) -> dict[str, Any]:
        ds_file, width = self.request.ds_file, self.request.shape.width
        filled_in_by_trainer = {
            "reduce_bucket_size": width**2,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
            "stage3_param_persistence_threshold": 10 * width,
        }
        section: dict[str, Any] = {"offload_optimizer": {"pin_memory": plan.pin_memory}}
        for name in ZERO_DEFAULTS:
            key = f"zero_optimization.{name}"
            if key in ds_file.values:
                section[name] = ds_file.values[key]
            elif key in ds_file.auto_keys and name in filled_in_by_trainer:
                section[name] = filled_in_by_trainer[name]
        return section
