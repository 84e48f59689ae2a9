"""The seeded split into training and held-out data."""

import numpy as np

from ds_finetune.data.spans import Spans, lengths

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_TOKENS = 500_000


def split_off_held_out(spans: Spans, fraction: float | None, block_size: int, seed: int) -> tuple[Spans, Spans]:
    """Returns (training, held out). Documents stay whole, unless one is longer than all that is held out."""
    sizes = lengths(spans)
    total = int(sizes.sum())
    wanted = int(min(DEFAULT_FRACTION * total, DEFAULT_MAX_TOKENS) if fraction is None else fraction * total)
    order = np.random.default_rng(seed).permutation(len(spans))
    num_whole = int(np.searchsorted(np.cumsum(sizes[order]), wanted, side="right"))
    missing = wanted - int(sizes[order[:num_whole]].sum())

    # The next document is larger than what is missing. It gives its end, or goes to the nearer side.
    boundary = order[num_whole]
    training, tail = spans.copy(), spans[:0]
    if missing and sizes[boundary] > max(wanted, block_size):
        training["stop"][boundary] -= missing
        tail = spans[[boundary]]
        tail["start"] = training["stop"][boundary]
    elif 2 * missing >= sizes[boundary] and num_whole + 1 < len(spans):
        num_whole += 1

    is_held_out = np.zeros(len(spans), bool)
    is_held_out[order[:num_whole]] = True
    return training[~is_held_out], np.concatenate([spans[is_held_out], tail])
