"""New proteins: sampled, filtered and ranked."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ds_finetune.config import DesignSettings
from ds_finetune.data.prompts import prompt_ids, protein_prefix, shown_text
from ds_finetune.data.proteins import LINE_RESIDUES, is_standard, laid_out
from ds_finetune.data.tokenising import content_hash
from ds_finetune.inference.decoding import Decoder, Sample
from ds_finetune.inference.loading import FoundModel, batch_size_for
from ds_finetune.inference.scoring import summed_loss
from ds_finetune.inference.texts import room_after

# Unless --candidates is given: enough to choose among, and more while too few are valid.
LEAST_CANDIDATES_PER_DESIGN, MOST_CANDIDATES_PER_DESIGN = 3, 30


@dataclass(frozen=True)
class Design:
    sequence: str
    perplexity: float


@dataclass
class Designs:
    ranked: list[Design] = field(default_factory=list)
    num_candidates: int = 0
    rejected: Counter[str] = field(default_factory=Counter)  # by reason


class Designer:
    def __init__(self, model: Any, found: FoundModel, decoder: Decoder, limits: DesignSettings, prompt: str) -> None:
        self._model = model
        self._found = found
        self._decoder = decoder
        self._limits = limits
        self._prompt = prompt
        self._known = set() if found.known_sequences is None else set(found.known_sequences.tolist())

    def design(self, num_wanted: int, on_progress: Callable[[Designs], None]) -> Designs:
        least = self._limits.candidates or LEAST_CANDIDATES_PER_DESIGN * num_wanted
        most = self._limits.candidates or MOST_CANDIDATES_PER_DESIGN * num_wanted
        ids = prompt_ids(self._prompt, self._found.data_format, self._found.vocabulary)
        # At worst a token holds one residue. Then come the line breaks and the end token.
        num_residues = self._limits.max_residues - len(protein_prefix(self._prompt))
        num_tokens = self._decoder.settings.max_new_tokens or num_residues + num_residues // LINE_RESIDUES + 3
        num_tokens = min(num_tokens, room_after(self._prompt, self._found))
        batch_size = batch_size_for(self._model, len(ids) + num_tokens)

        found = Designs()
        while found.num_candidates < least or (len(found.ranked) < num_wanted and found.num_candidates < most):
            num_samples = min(batch_size, least, most - found.num_candidates)
            for sample in self._decoder.draw(ids, num_samples, num_tokens, self._is_hopeless):
                found.num_candidates += 1
                sequence = self._sequence(sample.ids)
                if reason := self._why_rejected(sample, sequence, found):
                    found.rejected[reason] += 1
                else:
                    found.ranked.append(Design(sequence, self._perplexity(sequence)))
            on_progress(found)
        found.ranked = sorted(found.ranked, key=lambda design: design.perplexity)[:num_wanted]
        return found

    def _sequence(self, ids: list[int]) -> str:
        return shown_text(self._prompt, ids, self._found.data_format, self._found.vocabulary)

    def _is_hopeless(self, ids: list[int]) -> bool:
        sequence = self._sequence(ids)
        return len(sequence) > self._limits.max_residues or not is_standard(sequence)

    def _why_rejected(self, sample: Sample, sequence: str, found: Designs) -> str | None:
        reasons = {
            "with a non-standard residue": not is_standard(sequence),
            "too long": len(sequence) > self._limits.max_residues,
            "unfinished": not sample.is_finished,
            "too short": len(sequence) < self._limits.min_residues,
            "in the training data": content_hash(laid_out(sequence)) in self._known,
            "repeated": any(design.sequence == sequence for design in found.ranked),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _perplexity(self, sequence: str) -> float:
        """Of the sequence laid out afresh, so that `score` gives the same."""
        vocabulary = self._found.vocabulary
        tokens = np.array([vocabulary.start_id, *vocabulary.encode([laid_out(sequence)])[0], vocabulary.end_id])
        block_size = self._found.outline.block_size(self._found.data_format.block_size)
        return math.exp(summed_loss(self._model, tokens, 1, block_size) / (len(tokens) - 1))
