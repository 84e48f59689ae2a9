"""Check the driver, the torch build against the card, the libraries, RAM and disk."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults, FinetuneError
from ds_finetune.launching.diagnosis import diagnose
from ds_finetune.runs.console import make_console, print_labelled


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    options = Parser("ds-finetune doctor", __doc__, ()).parse(arguments, faults)
    faults.raise_if_any()
    with make_console(sys.stderr).status("Checking"):
        checks = diagnose()
    is_ready = not any(check.problem for check in checks)
    if options.json:
        print(json.dumps({"ready": is_ready, "checks": [asdict(check) for check in checks]}))
    else:
        console = make_console(sys.stdout)
        print_labelled(
            console, [(check.name, "\nPROBLEM: ".join(filter(None, (check.found, check.problem)))) for check in checks]
        )
        console.print("Ready. `ds-finetune estimate-memory` says what fits." if is_ready else "Not ready to train.")
    if not is_ready:
        raise FinetuneError
