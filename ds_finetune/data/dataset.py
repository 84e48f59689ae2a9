"""Training and held-out rows, made from cached tokens in the same way in every process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ds_finetune.config import DataSettings
from ds_finetune.data.cache import Corpus
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import Spans, document_spans, too_long_pairs, truncate_pairs
from ds_finetune.data.split import split_off_held_out


@dataclass(frozen=True)
class Dataset:
    training: Rows
    held_out: Rows

    @classmethod
    def pack(
        cls, training: Sequence[Corpus], held_out: Sequence[Corpus], settings: DataSettings, block_size: int
    ) -> Self:
        """With no held-out corpus, the held-out rows are split off the training data."""
        training_spans = fitting_spans(training, settings, block_size)
        held_out_spans = fitting_spans(held_out, settings, block_size)
        is_shared_protein = held_out_spans["is_protein"] & np.isin(held_out_spans["hash"], training_spans["hash"])
        held_out_spans = held_out_spans[~is_shared_protein]
        if not held_out:
            training_spans, held_out_spans = split_off_held_out(
                training_spans, settings.validation_fraction, block_size, settings.seed
            )
        return cls(
            Rows([corpus.tokens for corpus in training], training_spans, block_size),
            Rows([corpus.tokens for corpus in held_out or training], held_out_spans, block_size),
        )


def fitting_spans(corpora: Sequence[Corpus], settings: DataSettings, block_size: int) -> Spans:
    spans = document_spans(corpora)
    if settings.too_long == "truncate":
        return truncate_pairs(spans, block_size)
    return spans[~too_long_pairs(spans, block_size)]
