"""Show how a run is going: its state, progress, loss, checkpoints and latest sample, and what to do about it."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rich.live import Live

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults
from ds_finetune.runs.console import PLAIN_LINE_SECONDS, labelled_table, make_console, print_labelled
from ds_finetune.runs.folder import RunFolder
from ds_finetune.watching.history import History
from ds_finetune.watching.status import Status, status_of
from ds_finetune.watching.status_text import status_rows

POLL_SECONDS = 1.0


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune status", __doc__, (), "RUN [flags]")
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    parser.add_argument("--follow", action="store_true", help="go on until the run ends; with --json, a line each time")
    options = parser.parse(arguments, faults)
    faults.raise_if_any()
    console, views = make_console(sys.stdout), _views(RunFolder(options.run), follows=options.follow)
    with suppress(KeyboardInterrupt):  # the usual way to leave --follow
        if options.follow and console.is_terminal and not options.json:
            console.soft_wrap = False
            with Live(console=console, auto_refresh=False) as live:
                for history, status in views:
                    live.update(labelled_table(status_rows(history, status)), refresh=True)
            return
        for number, (history, status) in enumerate(_news(views)):
            if options.json:
                print(status.model_dump_json(), flush=True)
            else:
                print(end="\n" * bool(number), flush=True)
                print_labelled(console, status_rows(history, status))


def _views(folder: RunFolder, *, follows: bool) -> Iterator[tuple[History, Status]]:
    while True:
        started = time.monotonic()
        history = History.read(folder)
        status = status_of(history)
        yield history, status
        if status.has_ended or not follows:
            return
        # A long run's metrics take a while to read, and the run needs the cores.
        time.sleep(max(POLL_SECONDS, 20 * (time.monotonic() - started)))


def _news(views: Iterator[tuple[History, Status]]) -> Iterator[tuple[History, Status]]:
    """For a pipe: each change of state, and a new step now and then."""
    shown, shown_time = None, 0.0
    for history, status in views:
        is_due = time.monotonic() - shown_time >= PLAIN_LINE_SECONDS
        if shown is None or status.state != shown.state or (is_due and status.step != shown.step):
            shown, shown_time = status, time.monotonic()
            yield history, status
