"""Say whether a run fits, with which plan, and how long it takes. The hardware need not be this machine's."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds_finetune.cli import stock_estimate
from ds_finetune.cli.flags import RUN_SECTIONS, Parser, given_flags
from ds_finetune.config import PlanSettings, RunConfig
from ds_finetune.errors import DoesNotFitError, Faults, InputError
from ds_finetune.models.outline import Outline
from ds_finetune.planning.advice import remedies, shortages
from ds_finetune.planning.ds_config import idle_override_warnings
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import find_hardware
from ds_finetune.planning.plan import plan_warnings
from ds_finetune.planning.request import Request
from ds_finetune.planning.schedule import Schedule
from ds_finetune.planning.search import Answer, find_plan
from ds_finetune.planning.timing import TIME_RANGE
from ds_finetune.runs import verdict
from ds_finetune.runs.console import make_console, print_labelled, print_warnings, printable
from ds_finetune.runs.measurement import Trial, TrialResult, compare_peaks
from ds_finetune.units import format_roughly

OVERVIEW_MODELS = ("gpt2-large", "gpt2-xl")
# The command that is printed leaves these to the machine that it is run on, or says them as part of the plan.
NOT_REPEATED = {"model", "gpu", "gpu_memory", "host_memory", "nodes", *PlanSettings.model_fields} - {"ds"}


@dataclass(frozen=True)
class Finding:
    model: Outline
    request: Request
    answer: Answer
    num_steps: int | None
    measured: TrialResult | None = None


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = _parser()
    options = parser.parse(arguments, faults)
    stock = stock_estimate.take_options(options, faults)
    given = parser.settings(options, faults)
    hardware = find_hardware(given, faults, to_run=options.measure)
    ds_file = stock_estimate.read_ds_file(given.ds, faults) if stock else DeepSpeedFile.read(given.ds, faults)
    config = ds_file.applied_to(given, hardware.num_ranks, faults)
    _check_options(config, options, faults)
    models = []
    for name in [config.model] if config.model else OVERVIEW_MODELS:
        with faults.collecting():
            models.append(model := Outline.find(name))
            model.block_size(config.block_size)
    faults.raise_if_any()

    requests = [Request.of(config, ds_file, hardware, model) for model in models]
    print_warnings(make_console(sys.stderr), hardware.notes)
    if stock:
        stock_estimate.report(models[0], requests[0], stock, as_json=options.json)
        return
    findings = [
        Finding(model, each, find_plan(each), _count_steps(config))
        for model, each in zip(models, requests, strict=True)
    ]
    first = findings[0]
    plan = first.answer.best.plan
    print_warnings(
        make_console(sys.stderr), plan_warnings(config, plan) + idle_override_warnings(plan, ds_file.passed_on)
    )
    if options.measure and (first.answer.best.fits or config.ignore_estimate):
        findings = [replace(first, measured=_measure(first))]
    if options.write_config and first.answer.best.fits:
        _write_config(options.write_config, first.request.deepspeed_config(plan))
    _print(findings, given, as_json=options.json)
    if config.model and not first.answer.best.fits:
        raise DoesNotFitError(
            *[f"Nothing fits, so {options.write_config} was not written."] * bool(options.write_config)
        )


def _parser() -> Parser:
    parser = Parser("ds-finetune estimate-memory", __doc__, RUN_SECTIONS)
    parser.add_argument("--write-config", type=Path, metavar="FILE", help="write the plan's DeepSpeed JSON")
    parser.add_argument("--measure", action="store_true", help="also run a few real updates, on random weights")
    stock_estimate.add_flags(parser)
    return parser


def _check_options(config: RunConfig, options: argparse.Namespace, faults: Faults) -> None:
    is_stock = options.trainer == "transformers"
    for name, is_given in (("--measure", options.measure), ("--write-config", options.write_config)):
        if is_given and is_stock:
            faults.add(f"{name} is for our own plans.\nLeave it out, or leave --trainer out.")
    if not config.model and (
        options.measure or options.write_config or is_stock or config.train_file or config.dataset
    ):
        faults.add("No model is given.\nName one with --model, such as gpt2-large or nferruz/ProtGPT2.")
    if options.write_config and config.ds and options.write_config.resolve() == config.ds.resolve():
        faults.add(f"--write-config would replace {config.ds}, which --ds reads.\nGive it another name.")


def _count_steps(config: RunConfig) -> int | None:
    if not config.train_file and not config.dataset:
        return config.max_steps
    # Late, because reading data takes the tokenizer and numpy.
    from ds_finetune.data.batches import steps_per_epoch
    from ds_finetune.launching.new_run import check_data

    faults = Faults()
    _, data = check_data(config, faults, make_console(sys.stderr))
    faults.raise_if_any()
    assert data
    return Schedule.of(config, steps_per_epoch(data.summary.training.num_rows, config.global_batch_size), 0).num_steps


def _measure(finding: Finding) -> TrialResult:
    from ds_finetune.launching.measuring import measure

    trial = Trial.of(finding.model, finding.request, finding.answer.best.plan)
    duration = verdict.describe_time(finding.answer.best, trial.num_updates)
    make_console(sys.stderr).print(f"Measuring: {duration}, after the start-up.")
    return measure(trial)


def _write_config(path: Path, content: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"--write-config {path}: {error.strerror}.\nChoose another file.") from None


def _print(findings: list[Finding], given: RunConfig, *, as_json: bool) -> None:
    if as_json:
        objects = [_as_json(finding) for finding in findings]
        print(json.dumps(objects[0] if given.model else objects[0] | {"models": objects}))
        return
    console = make_console(sys.stdout)
    for finding in findings:
        best = finding.answer.best
        subject = f"{finding.model.name}, in rows of {finding.request.block_size:,} tokens,"
        fits = f"Yes: {subject} fits on" if best.fits else f"No: {subject} does not fit on"
        separator = "" if finding is findings[0] else "\n"
        console.print(printable(f"{separator}{fits} {best.plan.describe_hardware()}."), style="bold", soft_wrap=False)
        print_labelled(console, _rows(finding, given, in_full=bool(given.model)))
    if not given.model:
        console.print("\nFor the details, add --model. For another machine, add --gpu NAME --host-memory SIZE.")


def _as_json(finding: Finding) -> dict[str, Any]:
    best = finding.answer.best
    run_seconds = [factor * best.seconds * finding.num_steps for factor in TIME_RANGE] if finding.num_steps else None
    return best.model_dump() | {
        "model": finding.model.name,
        "block_size": finding.request.block_size,
        "num_steps": finding.num_steps,
        "run_seconds": run_seconds,
        "remedies": remedies(finding.request, finding.answer),
        "measured": finding.measured and finding.measured.model_dump(include={"peaks", "update_seconds"}),
    }


def _rows(finding: Finding, given: RunConfig, *, in_full: bool) -> Iterator[tuple[str, str]]:
    request, best = finding.request, finding.answer.best
    if not best.fits:
        yield "Short", "\n".join(shortages(best))
        yield "Any of", "\n".join(remedies(request, finding.answer))
    yield "Plan" if best.fits else "Nearest", best.plan.describe(request.shape.num_layers)
    if in_full:
        yield from verdict.budget_rows(best, request.hardware.host_source)
    else:
        yield "Memory", verdict.memory_summary(best)
    if finding.measured:
        seconds = f"an update took {format_roughly(finding.measured.update_seconds)}"
        yield "Measured", f"{compare_peaks(best, finding.measured.peaks)}\n{seconds}"
    if best.fits:
        yield "Time", verdict.describe_time(best, finding.num_steps)
    if best.fits and in_full:
        if alternatives := verdict.describe_alternatives(best, finding.answer.considered):
            yield "Others", alternatives
        yield "Run", _command(finding, given)


def _command(finding: Finding, given: RunConfig) -> str:
    plan = finding.answer.best.plan
    flags = [verdict.quoted_flag("--model", finding.model.name)]
    flags += [] if given.train_file or given.dataset else ["--train-file FILE"]
    flags += given_flags(given, leave_out=NOT_REPEATED) + plan.flags
    if plan.num_nodes == 1:
        return verdict.wrapped_command("ds-finetune train", flags)
    described = given_flags(given, leave_out=RunConfig.model_fields.keys() - {"nodes", "gpu", "gpu_memory"})
    return verdict.wrapped_command("ds-finetune slurm", flags + described)
