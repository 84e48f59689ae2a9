"""How DeepSpeed lays the parameters out and divides them among the ranks. Sizes are in elements."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.memory.terms import rounded_up


@dataclass(frozen=True, eq=False)
class Layout:
    """The trained parameters in the model's order, in the optimizer's two groups."""

    matrices: tuple[int, ...]
    vectors: tuple[int, ...]
    num_trained: int
    num_held: int  # frozen ones too
    num_per_layer: int
    largest: int
    largest_in_layer: int
    embedding: int

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(filter(None, (self.matrices, self.vectors)))


@cache
def layout_of(shape: ModelShape, tuning: Tuning) -> Layout:
    shapes = tuning.trained_shapes(shape)
    sizes = {name: math.prod(size) for name, size in shapes.items()}
    last_layer = [size for name, size in sizes.items() if f".h.{shape.num_layers - 1}." in name]
    return Layout(
        matrices=tuple(size for name, size in sizes.items() if len(shapes[name]) > 1),
        vectors=tuple(size for name, size in sizes.items() if len(shapes[name]) == 1),
        num_trained=sum(sizes.values()),
        num_held=sum(map(math.prod, (shape.parameter_shapes() | shapes).values())),
        num_per_layer=sum(last_layer),
        largest=max(sizes.values()),
        largest_in_layer=max(last_layer, default=0),
        embedding=sizes.get("transformer.wte.weight", 0),
    )


@dataclass(frozen=True)
class Slice:
    """One rank's stretch of the flat parameters under ZeRO-1 and ZeRO-2."""

    rank: int
    by_group: tuple[int, ...]
    touched: int  # its parameters counted whole, also where they reach into another rank's stretch
    of_embedding: int
    largest_piece: int

    @property
    def size(self) -> int:
        return sum(self.by_group)


@cache
def flat_slices(layout: Layout, num_ranks: int) -> tuple[Slice, ...]:
    """The slices that can be the fullest: the first rank's, and the one that touches the most."""
    by_group = tuple(rounded_up(sum(group), num_ranks) for group in layout.groups)
    touched, pieces = [0] * num_ranks, [0] * num_ranks
    for group, slice_size in zip(layout.groups, by_group, strict=True):
        for size, end in zip(group, accumulate(group), strict=True):
            for rank in range((end - size) // slice_size, (end - 1) // slice_size + 1):
                touched[rank] += size
                piece = min(end, (rank + 1) * slice_size) - max(end - size, rank * slice_size)
                pieces[rank] = max(pieces[rank], piece)
    return tuple(
        Slice(
            rank, by_group, touched[rank], min(max(layout.embedding - rank * by_group[0], 0), by_group[0]), pieces[rank]
        )
        for rank in sorted({0, touched.index(max(touched))})
    )


@cache
def sub_groups(layout: Layout, num_ranks: int, sub_group_size: int) -> tuple[int, ...]:
    """One rank's share of each ZeRO-3 sub-group. A sub-group ends with the parameter that fills it."""
    sizes = []
    for group in layout.groups:
        size = 0
        for parameter in group:
            size += rounded_up(parameter, num_ranks)
            if size >= sub_group_size:
                sizes.append(size)
                size = 0
        sizes.append(size)
    return tuple(size for size in sizes if size)


@cache
def num_in_small_parameters(layout: Layout, threshold: int) -> int:
    return sum(size for group in layout.groups for size in group if size <= threshold)
