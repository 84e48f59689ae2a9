"""The seeded split into training and held-out data."""

import numpy as np

from ds_finetune.data.spans import Spans, lengths

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_TOKENS = 500_000


def split_off_held_out(spans: Spans, fraction: float | None, block_size: int, seed: int) -> tuple[Spans, Spans]:
    """Returns (training, held out). Identical documents stay together, and whole unless a text is very long."""
    _, first_copies, group_of_span = np.unique(spans["hash"], return_index=True, return_inverse=True)
    sizes = np.bincount(group_of_span, lengths(spans)).astype(np.int64)
    total = int(sizes.sum())
    wanted = int(min(DEFAULT_FRACTION * total, DEFAULT_MAX_TOKENS) if fraction is None else fraction * total)
    order = np.random.default_rng(seed).permutation(np.argsort(first_copies))
    num_whole = int(np.searchsorted(np.cumsum(sizes[order]), wanted, side="right"))
    missing = wanted - int(sizes[order[:num_whole]].sum())

    # The next group is larger than what is missing. Its copies give their ends, or it goes to the nearer side.
    copies = np.flatnonzero(group_of_span == order[num_whole])
    first, tail_size = spans[copies[:1]], missing // len(copies)
    training, tail = spans.copy(), spans[:0]
    if tail_size and lengths(first)[0] > max(wanted, block_size) and not first["is_protein"][0]:
        training["stop"][copies] -= tail_size
        tail = spans[copies]
        tail["start"] = training["stop"][copies]
    elif 2 * missing >= sizes[order[num_whole]] and num_whole + 1 < len(sizes):
        num_whole += 1

    is_held_out = np.isin(group_of_span, order[:num_whole])
    return training[~is_held_out], np.concatenate([spans[is_held_out], tail])
