"""Cross-entropy that holds the logits of only a few positions at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_finetune.planning.memory.activations import CHUNK_POSITIONS

HEAD_SLICE_TOKENS = 4096


class ChangedRow(NamedTuple):
    """What is added to one row of a frozen head."""

    token_id: int
    change: Tensor


def summed_cross_entropy(
    hidden: Tensor, head: Tensor, target_ids: Tensor, gradient_scale: float = 1.0, changed_row: ChangedRow | None = None
) -> Tensor:
    """The loss of `hidden @ head.T`, summed in fp32 over the targets.

    The gradients are formed chunk by chunk in the same pass, so nothing is recomputed. `gradient_scale` is
    the factor by which the caller will multiply this sum before the backward pass. It has to be known now,
    because without it small probabilities round to zero in fp16, or the head's gradient overflows.
    """
    if torch.is_grad_enabled():
        token_id, change = changed_row or (None, None)
        loss: Tensor = _CrossEntropy.apply(hidden, head, change, token_id, target_ids, gradient_scale)
        return loss
    total = hidden.new_zeros((), dtype=torch.float32)
    for chunk in _chunks(hidden):
        total += _chunk_loss(hidden[chunk], head, changed_row, target_ids[chunk])[0]
    return total


def chunk_logits(hidden: Tensor, head: Tensor, changed_row: ChangedRow | None) -> Tensor:
    logits = hidden @ head.T
    if changed_row:
        logits[:, changed_row.token_id] += hidden @ changed_row.change
    return logits


def _chunks(hidden: Tensor) -> list[slice]:
    return [slice(start, start + CHUNK_POSITIONS) for start in range(0, len(hidden), CHUNK_POSITIONS)]


def _chunk_loss(
    hidden: Tensor, head: Tensor, changed_row: ChangedRow | None, target_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the summed loss and the log-probabilities."""
    log_probabilities = torch.log_softmax(chunk_logits(hidden, head, changed_row), dim=1, dtype=torch.float32)
    return -log_probabilities.gather(1, target_ids[:, None]).sum(), log_probabilities


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # In slices, since a 16-bit product has to exist before it can be added in fp32.
    for total_rows, left_rows in zip(total.split(HEAD_SLICE_TOKENS), left.split(HEAD_SLICE_TOKENS), strict=True):
        total_rows += left_rows @ right


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, change: Tensor | None, token_id: int, target_ids: Tensor, scale: float
    ) -> Tensor:
        changed_row = None if change is None else ChangedRow(token_id, change)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        change_gradient = None if change is None else torch.zeros_like(change, dtype=torch.float32)
        for chunk in _chunks(hidden):
            loss, logit_gradient = _chunk_loss(hidden[chunk], head, changed_row, target_ids[chunk])
            total += loss
            logit_gradient.exp_()
            logit_gradient.scatter_add_(1, target_ids[chunk, None], total.new_full((len(logit_gradient), 1), -1))
            logit_gradient = logit_gradient.mul_(scale).to(hidden.dtype)
            torch.mm(logit_gradient, head, out=hidden_gradient[chunk])
            if head_gradient is not None:
                _add_product(head_gradient, logit_gradient.T, hidden[chunk])
            if change is not None and change_gradient is not None:
                hidden_gradient[chunk].addr_(logit_gradient[:, token_id], change)
                change_gradient += logit_gradient[:, token_id] @ hidden[chunk]
            del logit_gradient  # before the next chunk's logits are made
        gradients = (hidden_gradient, head_gradient, change_gradient)
        ctx.gradients = [None if gradient is None else gradient.to(hidden.dtype) for gradient in gradients]
        ctx.scale = scale
        return total

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over rather than kept, so that autograd can add the embedding's gradient in place.
        gradients = ctx.gradients
        del ctx.gradients
        correction = output_gradient / ctx.scale  # 1, if the caller did as it said
        return (*(None if gradient is None else gradient.mul_(correction) for gradient in gradients), None, None, None)
