"""Whole fp32 weights and Adam moments by name, in and out of DeepSpeed's shards, one tensor at a time.

Every rank must make the same calls in the same order, since they are collectives.
"""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed import utils as zero_access
from torch import Tensor, nn

from ds_finetune.runs.checkpoint import MOMENTS
from ds_finetune.training.ranks import Ranks


class ShardedState:
    """A `moment` of None stands for the weight itself."""

    def __init__(
        self, parameters: Mapping[str, Any], wrapper: Any, adam: torch.optim.AdamW, zero_stage: int, ranks: Ranks
    ) -> None:
        """`wrapper` is DeepSpeed's optimizer around `adam`."""
        self._parameters = parameters
        self.trained_names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        self._adam = adam
        self._zero_stage = zero_stage
        self._ranks = ranks
        # Stage 0 in 16 bits keeps its fp32 masters where DeepSpeed's accessors do not look.
        self._unsharded_masters: dict[Tensor, Tensor] = {}
        if zero_stage == 0 and hasattr(wrapper, "fp32_groups"):
            for working, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
                self._unsharded_masters.update(zip(working, masters, strict=True))
        self.shapes: dict[str, torch.Size] = {
            name: getattr(parameter, "ds_shape", parameter.shape) for name, parameter in self._parameters.items()
        }
        self._create_moments(wrapper)

    @property
    def adam_step(self) -> int:
        return int(next(iter(self._adam.state.values()))["step"])

    @adam_step.setter
    def adam_step(self, step: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(step)

    def get(self, name: str, moment: str | None = None) -> Tensor:
        parameter = self._parameters[name]
        if self._zero_stage == 0:
            whole = self._unsharded(parameter, moment)
        elif moment:
            whole = zero_access.safe_get_full_optimizer_state(parameter, moment)
        else:
            whole = zero_access.safe_get_full_fp32_param(parameter)
        return whole.detach()

    @torch.no_grad()
    def set(self, name: str, value: Tensor | None, moment: str | None = None) -> None:
        """Only the first rank gives a value. The master gets it unrounded, whatever the precision."""
        parameter = self._parameters[name]
        whole = self._ranks.broadcast(value, self.shapes[name])
        if self._zero_stage == 3:
            self._set_shard(parameter, whole, moment)
            return
        if not moment:
            parameter.copy_(whole)
        if not parameter.requires_grad:
            return
        if self._zero_stage == 0:
            self._unsharded(parameter, moment).copy_(whole)
        elif moment:
            zero_access.safe_set_full_optimizer_state(parameter, whole, moment)
        else:
            zero_access.safe_set_full_fp32_param(parameter, whole)

    def _set_shard(self, parameter: Any, whole: Tensor, moment: str | None) -> None:
        # DeepSpeed's own full setters fail where the size does not divide by the number of ranks.
        shard_size = parameter.ds_tensor.numel()
        shard = whole.flatten()[self._ranks.rank * shard_size :][:shard_size]
        shard = nn.functional.pad(shard, (0, shard_size - len(shard)))
        if moment:
            zero_access.safe_set_local_optimizer_state(parameter, shard, moment)
        else:
            parameter.ds_tensor.copy_(shard)
            zero_access.safe_set_local_fp32_param(parameter, shard)

    def _unsharded(self, parameter: Tensor, moment: str | None) -> Tensor:
        master = self._unsharded_masters.get(parameter, parameter)
        return self._adam.state[master][moment] if moment else master

    def _create_moments(self, wrapper: Any) -> None:
        """Adam would wait for its first step. A resume needs them now, and a lack of memory shows at once."""
        self._adam.state.clear()  # stage 0 in 16 bits has taken an empty step, which would upset the bias correction
        masters = [master for group in self._adam.param_groups for master in group["params"]]
        for master in wrapper.fp32_partitioned_groups_flat if self._zero_stage == 3 else masters:
            moments = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}
        if self._zero_stage in (1, 2):
            wrapper._lazy_init_hp_params_optimizer_state()
