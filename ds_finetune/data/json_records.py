"""Records from JSON Lines, from one JSON array, or from indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ds_finetune.data.fields import Unreadable

# Numbers keep their spelling: an answer of 1.50 must not become 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_SPANS_LINES = re.compile(r"\s*(\[|\{ *\n)")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_json(file: TextIO, head: str) -> Iterator[tuple[int, object]]:
    """`head` is how the file begins."""
    return _read_whole(file) if _SPANS_LINES.match(head) else _read_lines(file)


def _read_lines(file: TextIO) -> Iterator[tuple[int, object]]:
    for line, text in enumerate(file, start=1):
        # Files joined with `cat` keep their byte-order marks in the middle.
        if text := text.lstrip("\ufeff").strip():
            try:
                yield line, _DECODER.decode(text)
            except (json.JSONDecodeError, RecursionError) as error:
                yield line, _unreadable(error)


def _read_whole(file: TextIO) -> Iterator[tuple[int, object]]:
    """Decodes item by item, so that each has its line. After a syntax error the rest cannot be found."""
    text = file.read()
    is_array = text.lstrip().startswith("[")
    position, line, counted_to = text.index("[") + 1 if is_array else 0, 1, 0
    while True:
        between = _BETWEEN_ITEMS.match(text, position)
        position = between.end() if between else position
        line += text.count("\n", counted_to, position)
        counted_to = position
        if text.startswith("]", position) if is_array else position == len(text):
            if text[position + 1 :].strip():
                yield line, Unreadable("more follows the end of the JSON array")
            return
        try:
            record, position = _DECODER.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            yield getattr(error, "lineno", line), _unreadable(error)
            return
        yield line, record


def _unreadable(error: json.JSONDecodeError | RecursionError) -> Unreadable:
    if isinstance(error, RecursionError):
        return Unreadable("this JSON is nested too deeply")
    return Unreadable(f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
