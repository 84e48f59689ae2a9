"""Have a run finish its update, save and exit. It can be resumed."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults
from ds_finetune.runs.console import make_console
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.locks import is_in_use
from ds_finetune.runs.record import RunRecord

POLL_SECONDS = 0.2


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune stop", __doc__, (), "RUN [flags]")
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the save")
    options = parser.parse(arguments, faults)
    faults.raise_if_any()
    folder = RunFolder(options.run)
    was_in_use = is_in_use(folder.path)
    # Also where no lock can be seen, since not every shared file system shows another node's.
    was_running = (folder.read().state == "running" or was_in_use) and folder.change(RunRecord.asked_to_stop)
    with make_console(sys.stderr).status("Waiting for the run to save"):
        while was_running and not options.no_wait and is_in_use(folder.path):
            time.sleep(POLL_SECONDS)

    state, step = folder.read().state, folder.checkpoints.newest_step()
    saved = f"Step {step:,} is saved." if step else "It has no checkpoint."
    if options.json:
        print(json.dumps({"state": state, "checkpoint_step": step or None}))
    elif state != "running":
        print(f"The run is {state}. {saved}" if state != "failed" else f"The run has failed. {saved}")
    else:
        print(
            "The run will stop after its update."
            if was_in_use and options.no_wait
            else f"No process is running it. {saved}"
        )
