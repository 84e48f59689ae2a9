"""Cross-entropy that holds the logits of only a few positions at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_finetune.planning.memory.activations import CHUNK_POSITIONS, VOCABULARY_MULTIPLE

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
    for _, loss, _, _ in _each_chunk(hidden, head, changed_row, target_ids):
        total += loss
    return total


def chunk_logits(hidden: Tensor, head: Tensor, changed_row: ChangedRow | None) -> Tensor:
    logits = hidden @ head.T
    if changed_row:
        logits[:, changed_row.token_id] += hidden @ changed_row.change
    return logits


def _each_chunk(
    hidden: Tensor, head: Tensor, changed_row: ChangedRow | None, target_ids: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Its positions, summed loss, logits and log-probabilities. The next chunk writes over the last two.

    They are padded with tokens of no probability, since fast kernels need aligned rows and 50,257 is odd.
    """
    shape = (min(CHUNK_POSITIONS, len(hidden)), len(head) + -len(head) % VOCABULARY_MULTIPLE)
    buffers = hidden.new_empty(shape), hidden.new_empty(shape, dtype=torch.float32)
    for start in range(0, len(hidden), CHUNK_POSITIONS):
        chunk = slice(start, start + CHUNK_POSITIONS)
        logits, log_probabilities = (buffer[: len(hidden) - start] for buffer in buffers)
        for tokens in _aligned_and_rest(head):
            torch.mm(hidden[chunk], head[tokens].T, out=logits[:, tokens])
        logits[:, len(head) :].fill_(-math.inf)
        if changed_row:
            logits[:, changed_row.token_id] += hidden[chunk] @ changed_row.change
        torch.log_softmax(logits.float(), dim=1, out=log_probabilities)
        yield chunk, -log_probabilities.gather(1, target_ids[chunk, None]).sum(), logits, log_probabilities


def _aligned_and_rest(head: Tensor) -> tuple[slice, slice]:
    num_aligned = len(head) - len(head) % VOCABULARY_MULTIPLE
    return slice(0, num_aligned), slice(num_aligned, len(head))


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
        hidden_gradient = torch.zeros_like(hidden)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        change_gradient = None if change is None else torch.zeros_like(change, dtype=torch.float32)
        for chunk, loss, logit_gradient, probabilities in _each_chunk(hidden, head, changed_row, target_ids):
            total += loss
            probabilities.exp_().scatter_add_(1, target_ids[chunk, None], total.new_full((len(probabilities), 1), -1))
            torch.mul(probabilities, scale, out=logit_gradient)
            for tokens in _aligned_and_rest(head):
                hidden_gradient[chunk].addmm_(logit_gradient[:, tokens], head[tokens])
            if head_gradient is not None:
                _add_product(head_gradient, logit_gradient.T[: len(head)], hidden[chunk])
            if change is not None and change_gradient is not None:
                hidden_gradient[chunk].addr_(logit_gradient[:, token_id], change)
                change_gradient += logit_gradient[:, token_id] @ hidden[chunk]
            del logit_gradient, probabilities  # so that the buffers are gone before the cast below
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
