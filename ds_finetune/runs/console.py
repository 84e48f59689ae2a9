"""Text for people. Names and samples come from users, so nothing in them is read as markup."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LABEL_COLUMNS = 10
PLAIN_LINE_SECONDS = 10.0


class _PatientConsole(Console):
    """A closed terminal or pipe must not end the run that it was showing."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.quiet = True
            del self._buffer[:]


def make_console(file: TextIO) -> Console:
    return _PatientConsole(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def labelled_table(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid()
    table.add_column(style="bold", width=LABEL_COLUMNS)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, printable(value))
    return table


def print_labelled(console: Console, rows: Iterable[tuple[str, str]]) -> None:
    """On a terminal long values wrap under themselves. In a pipe each stays on one line, for grep."""
    if console.is_terminal:
        console.print(labelled_table(rows), soft_wrap=False)
        return
    for label, value in rows:
        console.print(label.ljust(LABEL_COLUMNS) + printable(value).replace("\n", "\n" + " " * LABEL_COLUMNS))


def print_warnings(console: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        console.print(f"warning: {printable(warning)}", style="yellow")


@contextmanager
def showing_status(console: Console, text: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the latest progress. A pipe gets it as a line now and then."""
    last_line_time = time.monotonic()

    def show(progress: str) -> None:
        nonlocal last_line_time
        if console.is_terminal:
            status.update(Text(printable(progress)))
        elif time.monotonic() - last_line_time >= PLAIN_LINE_SECONDS:
            console.print(printable(progress))
            last_line_time = time.monotonic()

    with console.status(Text(text)) as status:
        yield show
