"""Check the settings and the data, fine-tune the model, and export it.

With neither a model nor data, this runs a short demonstration.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

from ds_finetune.cli.flags import RUN_SECTIONS, Parser
from ds_finetune.errors import Faults
from ds_finetune.launching.preflight import CheckedRun, check_run
from ds_finetune.launching.supervisor import supervise
from ds_finetune.planning.hardware import LaunchedRanks
from ds_finetune.runs.console import make_console
from ds_finetune.runs.result import RunResult, describe_result


def run(arguments: Sequence[str]) -> None:
    _check_and_train(arguments, None, lambda checked: supervise(checked, make_console(sys.stderr)))


def run_as_rank(arguments: Sequence[str], rank: int) -> None:
    from ds_finetune.launching import outside  # late, because it imports torch

    if rank > 0:
        outside.follow()
        return
    with outside.leading() as lead:
        _check_and_train(arguments, outside.launched_ranks(), lead)


def _check_and_train(
    arguments: Sequence[str], launched: LaunchedRanks | None, train: Callable[[CheckedRun], RunResult]
) -> None:
    parser = Parser("ds-finetune train", __doc__, RUN_SECTIONS)
    parser.add_argument("--dry-run", action="store_true", help="check everything, show the plan, and stop")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # added by launchers
    faults = Faults()
    config, options = parser.read(arguments, faults)
    checked = check_run(config, make_console(sys.stderr), faults, launched, is_dry=options.dry_run)
    if options.dry_run:
        summary = checked.record.model_dump_json(include={"data", "schedule", "plan", "estimate"})
        print(summary if options.json else "No faults were found. Leave out --dry-run to train.")
    else:
        result = train(checked)
        print(json.dumps(asdict(result), default=str) if options.json else describe_result(result))
