"""Draws tokens from a model, for a batch of samples of one prompt. A sample leaves the batch when it ends."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from ds_finetune.config import SamplingSettings
from ds_finetune.models.tuning import DataFormat
from ds_finetune.models.vocabulary import Vocabulary

Predict = Callable[[Tensor, Any], Tensor]  # from the new tokens and the cache, the last position's logits
# For proteins, as ProtGPT2's authors sample.
DEFAULTS = {
    "text": SamplingSettings(max_new_tokens=200, top_k=50, top_p=0.95, temperature=0.8, repetition_penalty=1.1),
    "pairs": SamplingSettings(max_new_tokens=400, top_k=50, top_p=0.95, temperature=0.7, repetition_penalty=1.0),
    "proteins": SamplingSettings(top_k=950, top_p=1.0, temperature=1.0, repetition_penalty=1.2),
}


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # without the prompt and the end token
    is_finished: bool = False


def with_defaults(given: SamplingSettings, data_format: DataFormat) -> SamplingSettings:
    return DEFAULTS[data_format.kind].model_copy(update=given.model_dump(exclude_none=True))


def temperature_at(settings: SamplingSettings, index: int, num_tokens: int) -> float:
    first = settings.temperature or 0.0
    last = first if settings.final_temperature is None else settings.final_temperature
    return first + (last - first) * index / max(1, num_tokens - 1)


@dataclass(frozen=True)
class Decoder:
    predict: Predict
    vocabulary: Vocabulary
    settings: SamplingSettings
    generator: torch.Generator  # its own, so that sampling leaves training's randomness alone
    agree: Callable[[Tensor], Tensor] = lambda tokens: tokens  # makes the ranks take the same tokens

    @torch.no_grad()
    def draw(
        self,
        prompt_ids: list[int],
        num_samples: int,
        num_tokens: int,
        is_hopeless: Callable[[list[int]], bool] = lambda _: False,
    ) -> list[Sample]:
        samples = active = [Sample() for _ in range(num_samples)]
        seen = torch.tensor([prompt_ids] * num_samples, device=self.generator.device)
        inputs, cache = seen, DynamicCache()
        # Penalising these would keep a sample from ending, or a protein from ending its lines.
        unpenalised = [self.vocabulary.end_id, *self.vocabulary.encode(["\n" * self.vocabulary.is_for_proteins])[0]]
        for index in range(num_tokens):
            logits = self.predict(inputs, cache).float()[:, : self.vocabulary.size]
            logits = self._penalised(logits, seen, unpenalised)
            tokens = self.agree(self._choose(logits, temperature_at(self.settings, index, num_tokens)))
            for sample, token in zip(active, tokens.tolist(), strict=True):
                sample.is_finished = token == self.vocabulary.end_id
                sample.ids += [token] * (not sample.is_finished)
            going_on = [row for row, each in enumerate(active) if not each.is_finished and not is_hopeless(each.ids)]
            if not going_on:
                break
            rows = torch.tensor(going_on, device=seen.device)
            if len(going_on) < len(active):
                cache.reorder_cache(rows)
            active, inputs = [active[row] for row in going_on], tokens[rows, None]
            seen = torch.cat([seen[rows], inputs], dim=1)
        return samples

    def _penalised(self, logits: Tensor, seen: Tensor, unpenalised: Collection[int]) -> Tensor:
        penalty = self.settings.repetition_penalty or 1.0
        is_repeat = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, seen, True)
        is_repeat[:, list(unpenalised)] = False
        return torch.where(is_repeat, torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    def _choose(self, logits: Tensor, temperature: float) -> Tensor:
        logits = logits.nan_to_num()  # a run that has diverged is stopped by its loss, with better advice
        if temperature < 1e-4:
            return logits.argmax(1)
        logits = (logits - logits.amax(1, keepdim=True)) / temperature
        if self.settings.top_k:
            logits = TopKLogitsWarper(self.settings.top_k)(None, logits)
        if (self.settings.top_p or 1) < 1:
            logits = TopPLogitsWarper(self.settings.top_p)(None, logits)
        return torch.multinomial(logits.softmax(1), 1, generator=self.generator)[:, 0]
