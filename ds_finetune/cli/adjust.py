"""Change a run's learning rate. It holds from the next update on, and through every resume."""

import json
from collections.abc import Sequence
from pathlib import Path

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults, InputError
from ds_finetune.runs.folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune adjust", __doc__, (), "RUN --learning-rate X")
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    parser.add_setting("learning_rate", required=True, help="the new peak rate, which the schedule goes on to scale")
    config, options = parser.read(arguments, faults)
    faults.raise_if_any()
    folder = RunFolder(options.run)
    before = folder.read()
    if before.is_exported:
        raise InputError(
            f"The run in {folder.path} has finished.\n"
            "To train on, give `ds-finetune resume` more --max-steps and the --learning-rate."
        )

    folder.change(lambda record: record.adjusted(config.learning_rate))
    schedule, step = folder.read().schedule, folder.last_step()
    change = f"The peak rate goes from {before.schedule.peak_learning_rate:g} to {config.learning_rate:g}"
    if before.state != "running":  # or the ranks record it, at the step where it takes effect
        folder.note("adjust", step, f"{change}.")
    next_rate = schedule.learning_rate_at(min(step + 1, schedule.num_steps))
    if options.json:
        print(json.dumps({"peak_learning_rate": config.learning_rate, "next_learning_rate": next_rate}))
    else:
        print(f"{change}. On the {schedule.decay} schedule, the next update takes about {next_rate:.3g}.")
