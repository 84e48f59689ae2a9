"""All that can fail before the model loads. It ends with a run folder that the ranks can work from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from ds_finetune import demo
from ds_finetune.config import RunConfig
from ds_finetune.data.batches import steps_per_epoch
from ds_finetune.data.preparation import PreparedData, find_sources, prepare_data
from ds_finetune.errors import DoesNotFitError, Faults, InputError
from ds_finetune.models.base import Pretrained
from ds_finetune.models.vocabulary import Vocabulary
from ds_finetune.planning.advice import remedies, shortages
from ds_finetune.planning.ds_config import idle_override_warnings
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.hardware import LaunchedRanks, find_hardware
from ds_finetune.planning.plan import plan_warnings
from ds_finetune.planning.request import Choices, Request
from ds_finetune.planning.schedule import Schedule, schedule_warnings
from ds_finetune.planning.search import find_plan
from ds_finetune.runs.claim import check_output_dir, claimed_folder
from ds_finetune.runs.console import print_labelled, print_warnings
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.header import header_rows
from ds_finetune.runs.record import ModelRecord, RunRecord, installed_versions


@dataclass(frozen=True)
class CheckedRun:
    record: RunRecord
    model: Pretrained
    vocabulary: Vocabulary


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
            data = prepare_data(config, sources, model)
    return model, data


def check_run(
    config: RunConfig, console: Console, faults: Faults, launched: LaunchedRanks | None = None, *, is_dry: bool = False
) -> CheckedRun:
    """Raises one InputError with every fault, those already in `faults` included. Prints the header."""
    hardware = find_hardware(config, faults, launched, to_run=not (is_dry and (config.gpu or config.nodes)))
    ds_file = DeepSpeedFile.read(config.ds, faults)
    config = ds_file.applied_to(config, hardware.num_ranks, faults)
    is_demonstration = demo.is_demonstration(config)
    if is_demonstration:
        faults.raise_if_any()  # what was meant as the model or the data may be among them
        console.print(demo.ANNOUNCEMENT)
        config = demo.with_demonstration_settings(config)

    with faults.collecting():
        check_output_dir(config)
    with console.status("Reading the data"):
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

    model_record = ModelRecord(
        name=model.files.name,
        config=_exported_config(model, data.vocabulary),
        weight_files=(),
        num_pretrained_tokens=model.outline.shape.vocab_size,
    )
    request = replace(Request.of(config, ds_file, hardware, model.outline), shape=model_record.shape)
    estimate = _estimate_or_refuse(request, console)
    plan = estimate.plan
    num_held_out_rows = data.summary.held_out.num_rows
    epoch_steps = steps_per_epoch(data.summary.training.num_rows, config.global_batch_size)
    record = RunRecord(
        activity="Starting",
        settings=config,
        sample_prompt=demo.SAMPLE_PROMPT if is_demonstration else None,
        model=model_record,
        data=data.summary,
        schedule=Schedule.of(config, epoch_steps, num_held_out_rows),
        plan=plan,
        estimate=estimate,
        deepspeed_config=request.deepspeed_config(plan),
        versions=installed_versions(),
    )
    print_labelled(console, header_rows(record))
    print_warnings(console, [*hardware.notes, *data.warnings])
    print_warnings(console, schedule_warnings(config, record.schedule, num_held_out_rows))
    print_warnings(console, plan_warnings(config, plan) + idle_override_warnings(plan, ds_file.passed_on))
    return CheckedRun(record, model, data.vocabulary)


def _estimate_or_refuse(request: Request, console: Console) -> Estimate:
    answer = find_plan(request)
    if not answer.best.fits:
        if not request.config.ignore_estimate:
            ways_on = "".join(f"\n- {remedy}" for remedy in remedies(request, answer))
            raise DoesNotFitError(
                "\n".join(
                    [f"This run does not fit on {answer.best.plan.describe_hardware()}.", *shortages(answer.best)]
                )
                + f"\nAny of these would do, or pass --ignore-estimate to try anyway:{ways_on}"
            )
        print_warnings(console, shortages(answer.best))
    return answer.best


@contextmanager
def opened_run(run: CheckedRun, console: Console) -> Iterator[RunFolder]:
    """Fetches the weights, and holds the run's folder while the ranks work in it."""
    model = run.record.model.model_copy(update={"weight_files": run.model.files.weight_files()})
    record = run.record.model_copy(update={"model": model})
    label = "demo" if record.sample_prompt else (run.model.files.folder or Path(model.name)).name
    with claimed_folder(record.settings, label) as folder:
        try:
            folder.start(record)
            # All of the export but its weights is known already.
            run.vocabulary.save(folder.staged_export, num_positions=model.shape.num_positions)
            (folder.staged_export / "config.json").write_text(json.dumps(model.config, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}.\nChoose another --output-dir.") from None
        print_labelled(console, [("Folder", str(folder.path))])
        yield folder


def _exported_config(model: Pretrained, vocabulary: Vocabulary) -> dict[str, Any]:
    stale = ("torch_dtype", "_name_or_path", "auto_map", "attn_implementation", "_attn_implementation")
    return {key: value for key, value in model.outline.config.items() if key not in stale} | {
        "architectures": ["GPT2LMHeadModel"],
        "dtype": "float32",
        "vocab_size": max(model.outline.shape.vocab_size, vocabulary.size),
        "bos_token_id": vocabulary.start_id,
        "eos_token_id": vocabulary.end_id,
        "pad_token_id": vocabulary.end_id,
    }
