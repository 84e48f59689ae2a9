"""Checks a request that starts from the pretrained model."""

import uuid
from dataclasses import replace
from typing import Any

from ds_finetune import demo
from ds_finetune.config import RunConfig
from ds_finetune.data.batches import steps_per_epoch
from ds_finetune.data.preparation import PreparedData, find_sources, prepare_data
from ds_finetune.errors import Faults
from ds_finetune.launching.checked import CheckedRun, Invocation, plan_or_refuse, planned_fields
from ds_finetune.models.base import Pretrained
from ds_finetune.models.vocabulary import Vocabulary
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.request import Choices, Request
from ds_finetune.planning.schedule import Schedule, schedule_warnings
from ds_finetune.runs.claim import check_free_for_a_new_run
from ds_finetune.runs.record import ModelRecord, RunRecord, installed_versions


def check_data(config: RunConfig, faults: Faults) -> tuple[Pretrained | None, PreparedData | None]:
    """Each result is None if a fault kept it from being made."""
    model = data = None
    if config.model is None:
        faults.add("No model is given.\nName one with --model, such as gpt2, gpt2-large or nferruz/ProtGPT2.")
    else:
        with faults.collecting():
            model = Pretrained.open(config.model)
    sources = find_sources(config, faults)
    if model and sources.training:
        with faults.collecting():
            data = prepare_data(config, sources, model.outline, model.vocabulary)
    return model, data


def check_new_run(config: RunConfig, ds_file: DeepSpeedFile, faults: Faults, invocation: Invocation) -> CheckedRun:
    hardware = invocation.hardware(config, faults)
    with faults.collecting():
        check_free_for_a_new_run(config)
    with invocation.console.status("Reading the data"):
        model, data = check_data(config, faults)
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
    model_record = ModelRecord(
        name=str(settings.model),
        config=_exported_config(model, data.vocabulary),
        num_pretrained_tokens=model.outline.shape.vocab_size,
    )
    num_held_out_rows = data.summary.held_out.num_rows
    epoch_steps = steps_per_epoch(data.summary.training.num_rows, config.global_batch_size)
    schedule = Schedule.of(config, epoch_steps, num_held_out_rows)
    warnings = [*hardware.notes, *data.warnings, *schedule_warnings(config, schedule, num_held_out_rows)]
    request = replace(Request.of(config, ds_file, hardware, model.outline), shape=model_record.shape)
    record = RunRecord(
        run_id=uuid.uuid4().hex,
        settings=settings,
        sample_prompt=demo.SAMPLE_PROMPT if demo.is_on_its_text(config) else None,
        model=model_record,
        data=data.summary,
        schedule=schedule,
        versions=installed_versions(),
        **planned_fields(request, plan_or_refuse(request, warnings)),
    )
    return CheckedRun(record, warnings, data.vocabulary, data.token_caches)


def _exported_config(model: Pretrained, vocabulary: Vocabulary) -> dict[str, Any]:
    stale = ("torch_dtype", "_name_or_path", "auto_map", "attn_implementation", "_attn_implementation")
    return {key: value for key, value in model.outline.config.items() if key not in stale} | {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": max(model.outline.shape.vocab_size, vocabulary.size),
        "bos_token_id": vocabulary.start_id,
        "eos_token_id": vocabulary.end_id,
        "pad_token_id": vocabulary.end_id,
    }
