"""Check the settings and the data, fine-tune the model, and export it. Run again on the same folder, it resumes.

With neither a model nor data, this runs a short demonstration.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from ds_finetune.cli.flags import RUN_SECTIONS, Parser
from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import Faults, StoppedError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.detaching import detach
from ds_finetune.launching.preflight import checked_run, folder_label
from ds_finetune.launching.supervisor import supervise
from ds_finetune.runs.claim import fresh_folder
from ds_finetune.runs.console import make_console, printable
from ds_finetune.runs.result import RunResult, describe_result
from ds_finetune.stopping import StopRequest, own_launchers

Lead = Callable[[CheckedRun, Invocation, StopRequest], RunResult]


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    config, options = training_parser("train", __doc__).read(arguments, faults)
    carry_out(["train", *arguments], config, options, faults)


def run_as_rank(arguments: Sequence[str], rank: int) -> None:
    # Before the imports, which take long enough for a launcher to die or a signal to come.
    with StopRequest(own_launchers()).listening() as stop:
        stop.is_deferred = True
        from ds_finetune.launching import outside

        if rank > 0:
            outside.follow(stop)
            return
        # The rank's own output is about to go to its log.
        with outside.FirstRank() as first, os.fdopen(os.dup(2), "w", errors="backslashreplace") as terminal:
            faults = Faults()
            config, options = training_parser("train", __doc__).read(arguments, faults)
            if options.detach:
                faults.add("--detach works only with `ds-finetune train`.\nUse that, or put nohup before the launcher.")
            launched = first.meet(config.output_dir or DEFAULT_RUNS_FOLDER, faults)
            stop.is_deferred = False
            invocation = Invocation(make_console(terminal), launched, is_dry=options.dry_run)
            _check_and_train(config, options, faults, invocation, stop, first.lead)


def training_parser(command: str, description: str | None, usage: str = "[flags]") -> Parser:
    parser = Parser(f"ds-finetune {command}", description, RUN_SECTIONS, usage)
    parser.add_argument("--dry-run", action="store_true", help="check everything, show the plan, and stop")
    parser.add_argument("--detach", action="store_true", help="go on in the background, after the checks")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # added by launchers
    return parser


def carry_out(command: list[str], config: RunConfig, options: argparse.Namespace, faults: Faults) -> None:
    invocation = Invocation(make_console(sys.stderr), is_dry=options.dry_run, only_resumes=command[0] == "resume")
    if options.detach and not options.dry_run:
        with checked_run(config, faults, invocation) as checked:
            path = config.output_dir or fresh_folder(folder_label(checked.record))
        _detach([word for word in command if word != "--detach"], path, as_json=options.json)
        return
    with StopRequest().listening() as stop:
        _check_and_train(config, options, faults, invocation, stop, supervise)


def _check_and_train(
    config: RunConfig,
    options: argparse.Namespace,
    faults: Faults,
    invocation: Invocation,
    stop: StopRequest,
    lead: Lead,
) -> None:
    try:
        with checked_run(config, faults, invocation) as checked:
            if options.dry_run:
                summary = checked.record.model_dump_json(include={"data", "schedule", "plan", "estimate"})
                print(summary if options.json else "No faults were found. Leave out --dry-run to train.")
                return
            result = lead(checked, invocation, stop)
    except KeyboardInterrupt:
        raise StoppedError("Stopped before training began.\nTo go on, run the same command.") from None
    print(json.dumps(asdict(result), default=str) if options.json else printable(describe_result(result)))


def _detach(command: list[str], path: Path, *, as_json: bool) -> None:
    log_file = detach([*command, f"--output-dir={path}"], path)
    folder = shlex.quote(str(path))
    said = f"The run goes on in the background.\n  ds-finetune status {folder} --follow\n  ds-finetune stop {folder}"
    print(json.dumps({"output_dir": str(path), "log": str(log_file)}) if as_json else printable(said))
