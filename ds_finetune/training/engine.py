"""DeepSpeed, behind three operations: learn from a batch, measure a loss, and predict a token."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deepspeed
import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.precision_config import get_float16_config
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.utils import groups
from torch import Tensor, nn

from ds_finetune.config import RunConfig
from ds_finetune.data.batches import Batch
from ds_finetune.data.packing import MicroBatch, Rows
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.plan import Plan
from ds_finetune.training.model import PackedLanguageModel
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.shards import ShardedState
from ds_finetune.weights.tensor_files import DTYPES

# Enough to halve the largest usual loss scale, 2^32, down to 1.
MAX_ATTEMPTS = 40
SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Update:
    """The engine's part of a line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    seconds: float
    data_wait_seconds: float
    loss_scale: float
    retries: int
    skipped: bool


class Engine:
    def __init__(
        self,
        model_config: dict[str, Any],
        tuning: Tuning,
        settings: RunConfig,
        plan: Plan,
        ds_config: dict[str, Any],
        ranks: Ranks,
    ) -> None:
        """The weights start out undefined. Fill them through `state`."""
        self._settings = settings
        self._plan = plan
        self._ranks = ranks
        self._scaler = _loss_scaler(ds_config)
        # At stage 0 in fp32, DeepSpeed neither reports the norm nor skips a bad update, so we do both.
        self._is_plain = plan.zero_stage == 0 and plan.precision == "fp32"
        ds_config = copy.deepcopy(ds_config)
        ds_config["fp16"]["loss_scale"] = 1.0
        ds_config["timers"] = {"throughput": {"enabled": False}}  # it waits for the GPU twice in each micro-step
        if self._is_plain:
            ds_config["gradient_clipping"] = 0.0

        _start_deepspeed(plan)
        # Under ZeRO-3 each layer is sharded as it is made, so no rank ever holds the whole model.
        with deepspeed.zero.Init(config_dict_or_path=ds_config, enabled=plan.zero_stage == 3):
            self.model = PackedLanguageModel(
                model_config, tuning, settings.dropout, plan.checkpointed_layers, compiles=settings.compile
            )
        self.model.to(DTYPES[plan.precision])
        if plan.zero_stage == 3:  # the loss reads the head without calling it
            deepspeed.zero.register_external_parameter(self.model, self.model.gpt2.lm_head.weight)
        optimizer = _adamw(self.model, settings)
        self._deepspeed, *_ = deepspeed.initialize(model=self.model, optimizer=optimizer, config=ds_config)
        self.state = ShardedState(
            self.model.parameters_by_name(), self._deepspeed.optimizer, optimizer, plan.zero_stage, ranks
        )
        self.on_progress: Callable[[], None] = lambda: None

    @property
    def loss_scaler_state(self) -> dict[str, float] | None:
        """Only a dynamic scale has one. It is dropped where another precision or a fixed scale takes over."""
        return {name: getattr(self._scaler, name) for name in SCALER_STATE} if self._scaler.dynamic else None

    @loss_scaler_state.setter
    def loss_scaler_state(self, state: dict[str, float] | None) -> None:
        if state and self._scaler.dynamic:
            vars(self._scaler).update({name: state[name] for name in SCALER_STATE})

    def update(self, batch: Batch, step: int, learning_rate: float) -> Update:
        """One update. If its fp16 gradients overflow, the same rows are tried again with a lower scale."""
        started = time.perf_counter()
        num_micro_steps = self._plan.gradient_accumulation_steps
        micro_batches = [self._own_share(batch, index, num_micro_steps) for index in range(num_micro_steps)]
        data_wait_seconds = time.perf_counter() - started
        for group in self._deepspeed.optimizer.param_groups:
            group["lr"] = learning_rate
        self._deepspeed.train()
        for num_retries in range(MAX_ATTEMPTS):  # noqa: B007
            loss_scale = self._scaler.loss_scale
            loss, grad_norm = self._attempt_update(micro_batches, batch.num_targets, step, loss_scale)
            is_applied = math.isfinite(grad_norm)
            if not math.isfinite(loss):
                break  # the forward pass overflowed, and no scale has a part in that
            self._scaler.update_scale(overflow=not is_applied)
            if is_applied or not self._scaler.dynamic or loss_scale <= self._scaler.min_scale:
                break
        return Update(
            step=step,
            loss=loss,
            grad_norm=grad_norm,
            lr=self._deepspeed.optimizer.param_groups[0]["lr"],
            tokens=batch.num_targets,
            seconds=time.perf_counter() - started,
            data_wait_seconds=data_wait_seconds,
            loss_scale=float(loss_scale),
            retries=num_retries,
            skipped=not is_applied,
        )

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> float:
        """The mean loss over all targets, without dropout."""
        self._deepspeed.eval()
        batch = Batch(rows, np.arange(len(rows)))
        num_rounds = math.ceil(len(rows) / (self._plan.micro_batch_size * self._ranks.count))
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        for index in range(num_rounds):
            self.on_progress()
            total += self._deepspeed(**self._inputs(self._own_share(batch, index, num_rounds)))
        return self._ranks.sum(total) / batch.num_targets

    @torch.no_grad()
    def predict(self, input_ids: Tensor, cache: Any) -> Tensor:
        self.on_progress()
        self._deepspeed.eval()
        logits: Tensor = self._deepspeed(input_ids=input_ids, cache=cache)
        return logits

    def close(self) -> None:
        """Lets go of DeepSpeed's hooks. The memory is returned once this object is collected."""
        self._deepspeed.destroy()

    def _attempt_update(
        self, micro_batches: list[MicroBatch], num_targets: int, step: int, loss_scale: float
    ) -> tuple[float, float]:
        """Returns the loss, and the gradient's norm, which is not finite if the update was not applied."""
        # DeepSpeed averages over the ranks. This makes the result the mean over all of the update's targets.
        gradient_scale = loss_scale * self._ranks.count / num_targets
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        for index, micro_batch in enumerate(micro_batches):
            self.on_progress()
            # Seeded afresh, so that dropout has no state that a retry or a resume would have to restore.
            seeds = np.random.SeedSequence([self._settings.seed, step, index, self._ranks.rank])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
            loss = self._deepspeed(**self._inputs(micro_batch), gradient_scale=gradient_scale)
            self._deepspeed.backward(loss * gradient_scale, scale_wrt_gas=False)
            # Recomputation stops at its last saved tensor, which leaves modules on ZeRO-3's stack for good.
            del FWD_MODULE_STACK[1:]
            total += loss.detach()
            del loss  # its graph holds the attention mask
            if index < len(micro_batches) - 1:
                self._deepspeed.step()  # only counts the micro-step
        grad_norm = self._apply_plain_gradients() if self._is_plain else self._apply_gradients(loss_scale)
        return self._ranks.sum(total) / num_targets, grad_norm

    def _apply_gradients(self, loss_scale: float) -> float:
        # DeepSpeed learns the scale only for the step. Left to scale by itself, it forgets to at stage 0, and
        # it divides by the new scale on an update where the scale grows.
        optimizer = self._deepspeed.optimizer
        optimizer.loss_scale = loss_scale
        self._deepspeed.step()
        optimizer.loss_scale = 1.0
        if not self._deepspeed.was_step_applied():
            return math.inf
        # Only stage 0 reports the norm still scaled.
        return float(self._deepspeed.get_global_grad_norm()) / (loss_scale if self._plan.zero_stage == 0 else 1)

    def _apply_plain_gradients(self) -> float:
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        # In fp64, as the other stages do: torch's fp32 norm of an embedding is off by up to 3e-4.
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
        norm = torch.stack(norms).norm().item()
        if not math.isfinite(norm):
            self._deepspeed.zero_grad()  # AdamW passes over weights that have no gradient
        elif 0 < self._settings.max_grad_norm < norm + 1e-6:
            torch._foreach_mul_(gradients, self._settings.max_grad_norm / (norm + 1e-6))
        self._deepspeed.step()
        return float(norm)

    def _own_share(self, batch: Batch, index: int, num_rounds: int) -> MicroBatch:
        return batch.share(index * self._ranks.count + self._ranks.rank, num_rounds * self._ranks.count)

    def _inputs(self, micro_batch: MicroBatch) -> dict[str, Tensor | bool]:
        tensors = {name: torch.from_numpy(array) for name, array in vars(micro_batch).items()}
        moved = {name: tensor.to(self._ranks.device, non_blocking=True) for name, tensor in tensors.items()}
        return {**moved, "is_packed": micro_batch.is_packed}


def _start_deepspeed(plan: Plan) -> None:
    # An empty answer skips DeepSpeed's search for compilers, and the shared-memory op that it would build.
    deepspeed.ops.__compatible_ops__ = {}
    if plan.precision == "fp16":
        # The planner has decided that. DeepSpeed would refuse it on Pascal and on most CPUs, where it is only slow.
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    # It would clone the group, without our timeout and with a second set of NCCL's buffers.
    groups._WORLD_GROUP = torch.distributed.group.WORLD


def _loss_scaler(ds_config: dict[str, Any]) -> Any:
    fp16 = get_float16_config(ds_config)
    if not fp16.enabled or fp16.loss_scale:
        return LossScaler(fp16.loss_scale if fp16.enabled else 1.0)
    return DynamicLossScaler(**fp16.dynamic_loss_scale_args(), raise_error_at_min_scale=False)


def _adamw(model: nn.Module, settings: RunConfig) -> torch.optim.AdamW:
    # Two groups even without weight decay, so that the optimizer's memory does not depend on that.
    matrices: list[Tensor] = []
    vectors: list[Tensor] = []
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        (matrices if is_matrix else vectors).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": group, "weight_decay": decay}
            for group, decay in ((matrices, settings.weight_decay), (vectors, 0.0))
            if group
        ],
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        fused=True,
    )
