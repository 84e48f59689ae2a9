"""Continues texts and answers questions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ds_finetune.config import SamplingSettings
from ds_finetune.data.prompts import prompt_ids, shown_text
from ds_finetune.errors import InputError
from ds_finetune.inference.decoding import Decoder
from ds_finetune.inference.loading import FoundModel, batch_size_for
from ds_finetune.weights.gpt2 import last_hidden_state


@dataclass(frozen=True)
class Generated:
    prompt: str
    text: str
    finished: bool  # it reached the end token, rather than its limit


def decoder_for(model: Any, found: FoundModel, settings: SamplingSettings, seed: int) -> Decoder:
    def predict(input_ids: torch.Tensor, cache: Any) -> torch.Tensor:
        logits: torch.Tensor = model.lm_head(last_hidden_state(model, input_ids, cache)[:, -1])
        return logits

    return Decoder(predict, found.vocabulary, settings, torch.Generator(model.device).manual_seed(seed))


def room_after(prompt: str, found: FoundModel) -> int:
    """In tokens."""
    num_positions = found.outline.shape.num_positions
    num_tokens = len(prompt_ids(prompt, found.data_format, found.vocabulary))
    if num_tokens > num_positions:
        raise InputError(f"A prompt has {num_tokens:,} tokens, and the model takes {num_positions:,}.\nShorten it.")
    return num_positions - num_tokens + 1


def generate_texts(
    model: Any, found: FoundModel, decoder: Decoder, prompt: str, num_samples: int
) -> Iterator[Generated]:
    ids = prompt_ids(prompt, found.data_format, found.vocabulary)
    num_tokens = min(room_after(prompt, found), decoder.settings.max_new_tokens or 0)
    batch_size = batch_size_for(model, len(ids) + num_tokens)
    for start in range(0, num_samples, batch_size):
        for sample in decoder.draw(ids, min(batch_size, num_samples - start), num_tokens):
            yield Generated(
                prompt, shown_text(prompt, sample.ids, found.data_format, found.vocabulary), sample.is_finished
            )
