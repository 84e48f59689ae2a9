"""Whole fp32 weights by name, in and out of DeepSpeed's shards, one tensor at a time.

Every rank must make the same calls in the same order, since they are collectives.
"""

from typing import Any

import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, safe_set_local_fp32_param
from torch import Tensor, nn

from ds_finetune.training.ranks import Ranks


class ShardedWeights:
    def __init__(self, model: nn.Module, optimizer: Any, zero_stage: int, ranks: Ranks) -> None:
        self._parameters: dict[str, Any] = dict(model.named_parameters())  # a tied weight comes once
        self._zero_stage = zero_stage
        self._ranks = ranks
        # Stage 0 in 16 bits keeps its fp32 masters where DeepSpeed's accessors do not look.
        self._unsharded_masters: dict[Tensor, Tensor] = {}
        if zero_stage == 0 and hasattr(optimizer, "fp32_groups"):
            for working, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
                self._unsharded_masters.update(zip(working, masters, strict=True))
        self.shapes: dict[str, torch.Size] = {
            name: getattr(parameter, "ds_shape", parameter.shape) for name, parameter in self._parameters.items()
        }

    def get(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        if self._zero_stage == 0:
            whole: Tensor = self._unsharded_masters.get(parameter, parameter)
        else:
            whole = safe_get_full_fp32_param(parameter)
        return whole.detach()

    @torch.no_grad()
    def set(self, name: str, value: Tensor | None) -> None:
        """Only the first rank gives a value. The master gets it unrounded, whatever the precision."""
        parameter = self._parameters[name]
        whole = self._ranks.broadcast(value, self.shapes[name])
        if self._zero_stage == 3:
            # DeepSpeed's own full setter fails where the size does not divide by the number of ranks.
            shard_size = parameter.ds_tensor.numel()
            shard = whole.flatten()[self._ranks.rank * shard_size :][:shard_size]
            shard = nn.functional.pad(shard, (0, shard_size - len(shard)))
            parameter.ds_tensor.copy_(shard)
            safe_set_local_fp32_param(parameter, shard)
            return
        parameter.copy_(whole)
        if self._zero_stage > 0:
            safe_set_full_fp32_param(parameter, whole)
        elif parameter in self._unsharded_masters:
            self._unsharded_masters[parameter].copy_(whole)
