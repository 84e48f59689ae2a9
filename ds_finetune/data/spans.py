"""Stretches of cached tokens: whole documents, or parts of them.

A span's inputs are the tokens from `start` up to `stop`, and each input predicts the token after it. So a
document's end token is a target and never an input, and a span can be cut anywhere without losing a target.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ds_finetune.data.cache import Corpus

SPAN_DTYPE = np.dtype(
    [
        ("corpus", "i4"),
        ("start", "i8"),
        ("first_trained", "i8"),  # inputs before this one are a prompt, and their predictions do not count
        ("stop", "i8"),
        ("line", "i8"),
        ("hash", "u8"),
        ("is_pair", "?"),
        ("is_protein", "?"),
    ]
)
Spans = NDArray[np.void]
Counts = NDArray[np.int64]


def document_spans(corpora: Sequence[Corpus]) -> Spans:
    spans = np.zeros(sum(len(corpus.documents) for corpus in corpora), SPAN_DTYPE)
    if corpora:
        documents = np.concatenate([corpus.documents for corpus in corpora])
        spans["corpus"] = np.repeat(np.arange(len(corpora)), [len(corpus.documents) for corpus in corpora])
        spans["start"] = documents["start"]
        spans["first_trained"] = documents["first_target"] - 1
        spans["stop"] = documents["stop"] - 1
        for column in ("line", "hash", "is_pair", "is_protein"):
            spans[column] = documents[column]
    return spans


def lengths(spans: Spans) -> Counts:
    return np.asarray(spans["stop"] - spans["start"], np.int64)


def target_counts(spans: Spans) -> Counts:
    return np.asarray(spans["stop"] - np.maximum(spans["first_trained"], spans["start"]), np.int64).clip(0)


def cut_to_rows(spans: Spans, block_size: int) -> Spans:
    """Cuts each span that is longer than a row into full rows and a remainder."""
    num_pieces = -(-lengths(spans) // block_size)
    pieces = np.repeat(spans, num_pieces)
    index_in_span = np.arange(len(pieces)) - np.repeat(np.cumsum(num_pieces) - num_pieces, num_pieces)
    pieces["start"] += index_in_span * block_size
    pieces["stop"] = np.minimum(pieces["stop"], pieces["start"] + block_size)
    return pieces


def truncate_pairs(spans: Spans, block_size: int) -> Spans:
    """Cuts the end off each pair that is longer than a row, and drops those whose prompt fills it."""
    spans = spans.copy()
    row_end = spans["start"] + block_size
    spans["stop"] = np.where(spans["is_pair"], np.minimum(spans["stop"], row_end), spans["stop"])
    return spans[target_counts(spans) > 0]


def too_long_pairs(spans: Spans, block_size: int) -> NDArray[np.bool_]:
    return np.asarray(spans["is_pair"] & (lengths(spans) > block_size))
