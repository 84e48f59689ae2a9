"""Records from CSV and TSV, as spreadsheets write them. Cells are never converted: 007 and 1,50 stay as they are."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import MAX_RECORD_CHARACTERS, BadRecord, ReadReport
from ds_finetune.data.encodings import TextFile
from ds_finetune.data.fields import find_fields
from ds_finetune.data.text import bounded_lines
from ds_finetune.errors import InputError

DELIMITERS = "\t,;|"
MOST_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Table:
    header_line: int
    names: list[str]
    delimiter: str
    has_spaces_after_delimiter: bool
    has_quoting: bool = True


def find_table(head: str, settings: DataSettings, report: ReadReport, *, is_named_a_table: bool) -> Table | None:
    """The header is the first line that names the fields we need. By content alone it must be the very first."""
    lines = [(number, text) for number, text in enumerate(head.split("\n"), start=1) if text.strip()]
    candidates = [
        Table(number, _cells(text, delimiter), delimiter, text.count(f"{delimiter} ") == text.count(delimiter) > 0)
        for number, text in lines[: MOST_LINES_ABOVE_HEADER if is_named_a_table else 1]
        for delimiter in DELIMITERS
    ]
    named = [
        table for table in candidates if find_fields(table.names, settings, expects_proteins=report.expects_proteins)
    ]
    if not is_named_a_table:
        second_line = lines[1][1] if lines[1:] else ""
        return next((table for table in named if len(table.names) > 1 and table.delimiter in second_line), None)
    # With no such line, the widest is taken, so that the error can list its names.
    first_named = [table for table in named if table.header_line == named[0].header_line]
    return max(first_named or candidates, key=lambda table: sum(map(bool, table.names)), default=None)


def read_table(
    file: TextFile, table: Table, settings: DataSettings, report: ReadReport
) -> Iterator[tuple[int, object]]:
    fields = find_fields(table.names, settings, expects_proteins=report.expects_proteins)
    if not fields:  # the names alone make the error, which lists them
        yield table.header_line, dict.fromkeys(filter(None, table.names))
    if twice := [name for name in fields.values() if table.names.count(name) > 1]:
        raise InputError(f'{report.place(table.header_line)}: two columns are called "{twice[0]}".\nRename one.')
    if table.header_line > 1:
        report.notes.append(f"took line {table.header_line} as the header, and left out what is above it.")
    # Many programs write TSV with no quoting at all, and a cell may then begin with a quotation mark.
    if table.delimiter == "\t" and any(isinstance(row, BadRecord) for _, row in _rows(file, table, report)):
        table = replace(table, has_quoting=False)
    for line, row in _rows(file, table, report):
        if isinstance(row, BadRecord):
            yield line, row
        elif [cell.strip().lstrip("\ufeff") for cell in row] == table.names:
            report.count("skipped", "that repeats the header", line)
        elif any(cell.strip() for cell in row[max(index for index, name in enumerate(table.names) if name) + 1 :]):
            yield (
                line,
                BadRecord(
                    f"this row has more cells than the header; a cell that holds {table.delimiter!r} needs quotes"
                ),
            )
        elif any(cell.strip() for cell in row):
            yield line, dict(zip(table.names, row, strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _rows(file: TextFile, table: Table, report: ReadReport) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """By the line where each begins."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with file.open() as opened:
        reader = csv.reader(
            (text for _, text in itertools.islice(bounded_lines(opened, report), table.header_line, None)),
            delimiter=table.delimiter,
            skipinitialspace=table.has_spaces_after_delimiter,
            quoting=csv.QUOTE_MINIMAL if table.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line = table.header_line + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise report.too_large(line) from None
                yield line, BadRecord(f"the quotes in this row do not match ({error})")
