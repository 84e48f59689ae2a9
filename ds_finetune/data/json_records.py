"""Records from JSON Lines, from one JSON array, or from indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ds_finetune.data.documents import MAX_RECORD_CHARACTERS, BadRecord, ReadReport
from ds_finetune.data.encodings import PART_CHARACTERS
from ds_finetune.data.fields import Records
from ds_finetune.data.text import bounded_lines
from ds_finetune.errors import InputError

MAX_NESTING = 100

# Numbers keep their spelling: an answer of 1.50 must not become 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_SPANS_LINES = re.compile(r"\s*(\[|\{ *\n)")
_BETWEEN_ITEMS = re.compile(r"[^\s,\ufeff]|\Z")
_TOO_DEEP = f"this JSON is nested more than {MAX_NESTING} deep"


def read_json(file: TextIO, head: str, report: ReadReport) -> Records:
    """`head` is how the file begins."""
    return _read_items(file, report) if _SPANS_LINES.match(head) else _read_lines(file, report)


def _read_lines(file: TextIO, report: ReadReport) -> Iterator[tuple[int, object]]:
    for line, text in bounded_lines(file, report):
        # Files joined with `cat` keep their byte-order marks in the middle.
        if text := text.lstrip("\ufeff").strip():
            try:
                yield line, _unless_too_deep(_DECODER.decode(text))
            except (json.JSONDecodeError, RecursionError) as error:
                yield line, _unreadable(error)


def _read_items(file: TextIO, report: ReadReport) -> Iterator[tuple[int, object]]:
    """Holds one item at a time. After a syntax error the next cannot be found, so that cannot be skipped."""
    text, position, line, is_in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_ITEMS.search(text, position).start()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        if text.startswith("]" if is_in_array else "[", position):
            is_in_array, position = not is_in_array, position + 1
            continue
        try:
            record, end = _DECODER.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            is_cut_short = isinstance(error, json.JSONDecodeError) and (
                error.pos > len(text) - 10 or error.msg.startswith("Unterminated")
            )
            if is_cut_short and len(text) - position > MAX_RECORD_CHARACTERS:
                raise report.too_large(line) from None
            if is_cut_short and (more := file.read(max(PART_CHARACTERS, len(text) - position))):
                text, position = text[position:] + more, 0
                continue
            if position == len(text) and not is_in_array:
                return
            line += text.count("\n", position, getattr(error, "pos", position))
            raise InputError(
                f"{report.place(line)}: {_unreadable(error, has_column=False)}.\nFix the file there."
            ) from None
        yield line, _unless_too_deep(record)
        line, position = line + text.count("\n", position, end), end


def _unless_too_deep(record: object) -> object:
    level = [record]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return record
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return BadRecord(_TOO_DEEP)


def _unreadable(error: json.JSONDecodeError | RecursionError, *, has_column: bool = True) -> BadRecord:
    if isinstance(error, RecursionError):
        return BadRecord(_TOO_DEEP)
    column = f" at column {error.colno}" * has_column
    return BadRecord(f"this is not valid JSON ({error.msg.removesuffix(' at')}{column})")
