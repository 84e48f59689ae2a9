"""Samples during training. All ranks draw them in lockstep, as under ZeRO-3 each token is a round of collectives."""

from typing import Any

import torch

from ds_finetune.config import SamplingSettings
from ds_finetune.data.prompts import prompt_ids, shown_text
from ds_finetune.inference.decoding import Decoder, with_defaults
from ds_finetune.planning.memory.activations import SAMPLE_NEW_TOKENS
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Engine
from ds_finetune.training.ranks import Ranks


def draw_samples(engine: Engine, folder: RunFolder, record: RunRecord, ranks: Ranks) -> list[dict[str, Any]]:
    """With the same random numbers each time, so that what differs is what the model has learned."""
    vocabulary = folder.vocabulary()
    data_format = record.model.data_format
    generator = torch.Generator(ranks.device).manual_seed(record.settings.seed)
    settings = with_defaults(SamplingSettings(), data_format)
    decoder = Decoder(engine.predict, vocabulary, settings, generator, ranks.take_first)
    samples = []
    for prompt in record.settings.sample_prompt:
        ids = prompt_ids(prompt, data_format, vocabulary)
        (sample,) = decoder.draw(ids, 1, min(SAMPLE_NEW_TOKENS, record.model.shape.num_positions - len(ids)))
        samples.append({"prompt": prompt, "text": shown_text(prompt, sample.ids, data_format, vocabulary)})
    return samples
