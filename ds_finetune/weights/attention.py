"""Causal attention over packed rows, in which no document sees another."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_finetune.planning.memory.activations import NUM_TILE_BUFFERS, TILE_QUERIES


class Documents:
    """One micro-batch's, for all of its layers. Nothing here waits for the GPU."""

    def __init__(self, position_ids: Tensor, dtype: torch.dtype, *, is_packed: bool) -> None:
        self._position_ids = position_ids
        # Rows of one document need none, which lets CUDA take its fastest kernel and skip half of the scores.
        self._mask = _additive_mask(position_ids, dtype) if is_packed else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """All are (rows, heads, positions, head width)."""
        if dropout and not has_fused_dropout(query.device):
            attended: Tensor = _InTiles.apply(query, key, value, list(self._tiles()), scale, dropout)
            return attended
        return functional.scaled_dot_product_attention(
            query, key, value, self._mask, dropout_p=dropout, is_causal=self._mask is None, scale=scale
        )

    def _tiles(self) -> Iterator["_Tile"]:
        num_positions = self._position_ids.shape[1]
        future = torch.full((TILE_QUERIES, TILE_QUERIES), -math.inf).triu_(1)
        for row, positions in enumerate(self._position_ids[:, ::TILE_QUERIES].tolist()):
            for start, position in zip(range(0, num_positions, TILE_QUERIES), positions, strict=True):
                stop = min(start + TILE_QUERIES, num_positions)
                queries, keys = slice(start, stop), slice(start - position, stop)
                size = stop - start
                mask = future[:size, :size] if self._mask is None else self._mask[row, 0, queries, keys]
                yield _Tile(row, queries, keys, mask)


def has_fused_dropout(device: torch.device) -> bool:
    """With dropout, torch's attention on the CPU keeps 12 bytes for every score, and computes the masked ones too."""
    return device.type != "cpu"


def _additive_mask(position_ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Given one of booleans, each layer would make and keep a copy like this."""
    columns = torch.arange(position_ids.shape[1], device=position_ids.device)
    first_columns = (columns - position_ids)[:, None, :, None]
    is_hidden = (columns < first_columns).logical_or_(columns > columns[:, None])
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)


class _Tile(NamedTuple):
    """A few queries, and the keys from the start of the first one's document up to the last one."""

    row: int
    queries: slice
    keys: slice
    mask: Tensor  # for the last of those keys

    def at_queries(self, tensor: Tensor) -> Tensor:
        """A view, if the tensor is in fp32."""
        return tensor[self.row, :, self.queries].float()

    def at_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.row, :, self.keys].float()


class _Weights:
    """Makes each tile's in the same buffers, since fresh memory takes longer to map than these take to compute."""

    def __init__(self, query: Tensor, key: Tensor, scale: float, rate: float, seed: int) -> None:
        self._query, self._key, self._scale, self._rate = query, key, scale, rate
        # Several times faster than torch's `bernoulli_`, so the backward pass can afford to draw again.
        self._generator = np.random.Generator(np.random.SFC64(seed))
        _, self._num_heads, num_positions, _ = query.shape
        size = self._num_heads * min(TILE_QUERIES, num_positions) * num_positions
        self._buffers = torch.empty(NUM_TILE_BUFFERS, size)

    def of(self, tile: _Tile) -> tuple[Tensor, Tensor, Tensor]:
        """The weights; those that dropout keeps, not yet scaled up; and a spare buffer of their shape."""
        shape = (self._num_heads, tile.queries.stop - tile.queries.start, tile.keys.stop - tile.keys.start)
        weights, kept, scores = (buffer[: math.prod(shape)].view(shape) for buffer in self._buffers)
        torch.bmm(self._scale * tile.at_queries(self._query), tile.at_keys(self._key).mT, out=scores)
        scores[..., -tile.mask.shape[1] :].add_(tile.mask)
        torch.softmax(scores, -1, out=weights)
        self._generator.random(dtype=np.float32, out=kept.numpy())
        return weights, kept.ge_(self._rate).mul_(weights), scores


class _InTiles(torch.autograd.Function):
    """In fp32. As in FlashAttention, the weights are computed again instead of being kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scale: float, rate: float
    ) -> Tensor:
        seed = int(torch.randint(1 << 62, ()))
        ctx.save_for_backward(query, key, value)
        ctx.settings = tiles, scale, rate, seed
        source = _Weights(query, key, scale, rate, seed)
        # Laid out so that joining the heads copies nothing.
        output = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)
        for tile in tiles:
            _, kept, _ = source.of(tile)
            output[tile.row, :, tile.queries] = torch.bmm(kept, tile.at_keys(value)).div_(1 - rate)
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), (tiles, scale, rate, seed) = ctx.saved_tensors, ctx.settings
        source = _Weights(query, key, scale, rate, seed)
        of_query, of_key, of_value = gradients = [query.new_zeros(query.shape, dtype=torch.float32) for _ in range(3)]
        for tile in tiles:
            weights, kept, of_scores = source.of(tile)
            of_output = tile.at_queries(output_gradient) / (1 - rate)
            tile.at_keys(of_value).baddbmm_(kept.mT, of_output)
            torch.bmm(of_output, tile.at_keys(value).mT, out=of_scores).mul_(kept)
            of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
            tile.at_queries(of_query).baddbmm_(of_scores, tile.at_keys(key), alpha=scale)
            tile.at_keys(of_key).baddbmm_(of_scores.mT, tile.at_queries(query), alpha=scale)
        return (*(gradient.to(query.dtype) for gradient in gradients), None, None, None)
