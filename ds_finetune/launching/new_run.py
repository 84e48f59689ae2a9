"""Checks a request that starts from the pretrained model."""

import uuid
from dataclasses import replace
from typing import Any

from rich.console import Console

from ds_finetune.config import LORA_LEARNING_RATE, RunConfig
from ds_finetune.data.batches import steps_per_epoch
from ds_finetune.data.preparation import PreparedData, find_sources, prepare_data
from ds_finetune.errors import Faults
from ds_finetune.launching.checked import CheckedRun, Invocation, check_sample_prompts, plan_or_refuse, planned_fields
from ds_finetune.models.base import Pretrained
from ds_finetune.models.tuning import Tuning
from ds_finetune.models.vocabulary import SEPARATOR_TOKEN, Vocabulary
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.request import Choices, Request
from ds_finetune.planning.schedule import Schedule, schedule_warnings
from ds_finetune.runs.claim import check_free_for_a_new_run
from ds_finetune.runs.console import showing_status
from ds_finetune.runs.record import ModelRecord, RunRecord, installed_versions


def check_data(config: RunConfig, faults: Faults, console: Console) -> tuple[Pretrained | None, PreparedData | None]:
    """Each result is None if a fault kept it from being made."""
    model = data = None
    if config.model is None:
        faults.add("No model is given.\nName one with --model, such as gpt2, gpt2-large or nferruz/ProtGPT2.")
    else:
        with faults.collecting():
            model = Pretrained.open(config.model)
    sources = find_sources(config, faults)
    if model and sources.training:
        with faults.collecting(), showing_status(console, "Reading the data") as show:
            data = prepare_data(config, sources, model.outline, model.vocabulary, show)
    return model, data


def check_new_run(config: RunConfig, ds_file: DeepSpeedFile, faults: Faults, invocation: Invocation) -> CheckedRun:
    hardware = invocation.hardware(config, faults)
    with faults.collecting():
        check_free_for_a_new_run(config)
    if config.lora_rank:
        config = config.with_defaults({"learning_rate": LORA_LEARNING_RATE})
    model, data = check_data(config, faults, invocation.console)
    if model and data:
        check_sample_prompts(config, data.data_format(config), data.vocabulary, model.outline.shape, faults)
    if model:
        with faults.collecting():
            # A block size that is too large has been reported, and must not hide the plan's faults.
            Choices.of(Request(config, ds_file, hardware, model.outline.shape, 1, has_dropout=False))
        if model.files.folder:  # a download waits until all else is right
            with faults.collecting():
                model.files.weight_files()
    faults.raise_if_any()
    assert model
    assert data

    settings = config.with_absolute_paths()
    is_new_token = data.summary.adds_separator_token and model.vocabulary.special_id(SEPARATOR_TOKEN) is None
    tuning = Tuning.of(
        config, model.outline.shape, data.vocabulary.special_id(SEPARATOR_TOKEN) if is_new_token else None
    )
    model_record = ModelRecord(
        name=str(settings.model),
        config=_exported_config(model, data.vocabulary),
        num_pretrained_tokens=model.outline.shape.vocab_size,
        tuning=tuning,
        data_format=data.data_format(config),
    )
    num_held_out_rows = data.summary.held_out.num_rows
    epoch_steps = steps_per_epoch(data.summary.training.num_rows, config.global_batch_size)
    schedule = Schedule.of(config, epoch_steps, num_held_out_rows)
    warnings = [*hardware.notes, *data.warnings, *schedule_warnings(config, schedule, num_held_out_rows)]
    request = replace(
        Request.of(config, ds_file, hardware, model.outline), shape=model_record.shape, new_token_id=tuning.new_token_id
    )
    record = RunRecord(
        run_id=uuid.uuid4().hex,
        settings=settings,
        model=model_record,
        data=data.summary,
        schedule=schedule,
        versions=installed_versions(),
        **planned_fields(request, plan_or_refuse(request, warnings)),
    )
    return CheckedRun(record, warnings, data, data.token_caches)


def _exported_config(model: Pretrained, vocabulary: Vocabulary) -> dict[str, Any]:
    stale = ("torch_dtype", "_name_or_path", "auto_map", "attn_implementation", "_attn_implementation")
    return {key: value for key, value in model.outline.config.items() if key not in stale} | {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": max(model.outline.shape.vocab_size, vocabulary.size),
        "bos_token_id": vocabulary.start_id,
        "eos_token_id": vocabulary.end_id,
        "pad_token_id": vocabulary.end_id,
    }
