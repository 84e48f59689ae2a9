"""Check a run, fetch its model, and print an sbatch script for it. Describe a node with --gpu, --gpus and --nodes."""

import argparse
import json
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from ds_finetune.cli.flags import RUN_SECTIONS, Parser, given_flags
from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import Faults, InputError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.preflight import checked_run, folder_label, start_from
from ds_finetune.launching.slurm_request import STARTUP_SECONDS, Resources, parse_minutes, partition_minutes, submit
from ds_finetune.launching.slurm_script import JobScript
from ds_finetune.runs.claim import dated_name
from ds_finetune.runs.console import make_console, print_labelled, print_warnings, printable
from ds_finetune.units import MIB, counted, format_gib

# The job plans for the cards and the memory that it gets.
NOT_PASSED_ON = {"gpu", "host_memory", "nodes", "gpus", "output_dir"}
CHOOSES_CARDS = re.compile(r"--(gres|gpus|constraint|nodelist)|-[CGw]")
# The script depends on these, so they are given through our own flags.
RESERVED = {"time": r"--time\b(?!-)|-t", "nodes": r"--(nodes|ntasks)|-[Nn]", "partition": r"--partition|-p"}


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    config, options = _parser().read(arguments, faults)
    _check_options(config, options, faults)
    console = make_console(sys.stderr)
    with checked_run(config, faults, Invocation(console, is_dry=True, is_for_a_cluster=True)) as checked:
        script = _script(checked, config, options)
        with console.status("Fetching the weights"):
            start_from(checked.record, checked.survey, None)
    print_labelled(console, [("Job", _describe(script.resources)), ("Folder", str(script.run_folder))])
    print_warnings(console, _warnings(script, options))

    job_id = submit(str(script)) if options.submit else None
    if options.json:
        result = {"script": str(script), "job_id": job_id, "output_dir": str(script.run_folder)}
        print(json.dumps(result | asdict(script.resources)))
    elif job_id:
        folder = shlex.quote(str(script.run_folder))
        print(printable(f"Submitted job {job_id}. Once it has begun:\n  ds-finetune status {folder} --follow"))
    else:
        print(script, end="")


def _parser() -> Parser:
    parser = Parser("ds-finetune slurm", __doc__, RUN_SECTIONS)
    group = parser.add_argument_group("Slurm")
    group.add_argument("--submit", action="store_true", help="submit the script instead of printing it")
    group.add_argument("--partition", metavar="NAME", help="the partition to queue in")
    group.add_argument("--account", metavar="NAME", help="the account to charge")
    group.add_argument("--time", metavar="H:MM:SS", help="each job's limit (default: the run's, or the partition's)")
    for name, placeholder, meaning in (
        ("--setup", "LINE", "shell code to run first, such as 'module load cuda'"),
        ("--sbatch", "OPTION", "another option, written as --sbatch=--qos=long"),
    ):
        group.add_argument(name, action="append", default=[], metavar=placeholder, help=f"{meaning}; repeatable")
    return parser


def _check_options(config: RunConfig, options: argparse.Namespace, faults: Faults) -> None:
    if config.overwrite_output_dir:
        faults.add("--overwrite-output-dir would start afresh at each requeue.\nGive an --output-dir that is new.")
    for name in ("partition", "account"):
        if (value := getattr(options, name)) is not None and not re.fullmatch(r"[\w.,@:+/-]+", value):
            faults.add(f"--{name} is {value!r}, which is no name that Slurm has.\nGive it without spaces or quotes.")
    if options.time is not None and not parse_minutes(options.time):
        faults.add(f"--time is {options.time!r}, which is no time limit.\nGive minutes, H:MM:SS or D-H:MM:SS.")
    for option in options.sbatch:
        if not option.startswith("-") or not option.isprintable():
            faults.add(f"--sbatch is {option!r}, but should be one option of sbatch.\nWrite it as --sbatch=--qos=long.")
        for name in (name for name, pattern in RESERVED.items() if re.match(pattern, option)):
            faults.add(f"--sbatch={option} changes what the script depends on.\nGive our own --{name} instead.")


def _script(checked: CheckedRun, config: RunConfig, options: argparse.Namespace) -> JobScript:
    record = checked.record
    given_minutes = parse_minutes(options.time) if options.time else None
    most_minutes = None if given_minutes else partition_minutes(options.partition)
    resources = Resources.of(record, checked.survey.step, given_minutes, most_minutes)
    if resources.minutes < resources.least_minutes:
        raise InputError(
            f"A job of {counted(resources.minutes, 'minute')} would be told to save before it had trained.\n"
            f"Give it a --time of well over {resources.least_minutes} minutes, in a partition that allows that."
        )
    flags = given_flags(config, leave_out=NOT_PASSED_ON)
    flags += [f"--gpus {record.plan.ranks_per_node}"]
    named = [f"--{name}={getattr(options, name)}" for name in ("partition", "account") if getattr(options, name)]
    return JobScript(
        plan=record.plan,
        resources=resources,
        flags=flags,
        run_folder=(config.output_dir or DEFAULT_RUNS_FOLDER / dated_name(folder_label(record))).absolute(),
        working_folder=Path.cwd(),
        python=Path(sys.executable),
        sbatch_options=named + options.sbatch,
        setup_lines=options.setup,
    )


def _warnings(script: JobScript, options: argparse.Namespace) -> Iterator[str]:
    plan, resources = script.plan, script.resources
    if plan.device == "cpu":
        yield "No GPU is named or can be seen here, so the job asks for none. Name the cluster's card with --gpu."
    elif not options.partition and not any(map(CHOOSES_CARDS.match, options.sbatch)):
        yield (
            f"The requests suit the {plan.device_name}, but the job takes any card. If the cluster has smaller ones, "
            f"add --partition, or --sbatch=--gres=gpu:TYPE:{plan.ranks_per_node} with its name for this one."
        )
    if resources.minutes < resources.least_minutes + STARTUP_SECONDS / 60:
        yield f"A job of {counted(resources.minutes, 'minute')} may spend most of it starting and saving."


def _describe(resources: Resources) -> str:
    num_jobs = math.ceil(resources.needed_minutes / resources.minutes)
    return (
        f"{format_gib(resources.memory_mib * MIB)} a node for {counted(resources.minutes, 'minute')}, "
        f"with a warning {resources.warning_seconds:,} seconds before the end"
        + f"\nthe run may take about {num_jobs} such jobs, and requeues itself"
        * (num_jobs > 1)
    )
