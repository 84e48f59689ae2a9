"""Bytes to text, and text to documents, in memory that does not grow with the file."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import TextIO

from ds_finetune.data.documents import Text
from ds_finetune.errors import InputError
from ds_finetune.models.vocabulary import END_OF_TEXT

PART_CHARACTERS = 1 << 15
MAX_WORD_CHARACTERS = 1 << 20

# UTF-32's marks begin with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# GPT-2's tokens never reach from a word into the white space after it, so a cut there changes no token.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)
_UNDECODABLE = "\udcff"
codecs.register_error("ds_finetune.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Opens a file with CR and CRLF read as LF. A byte-order mark outranks `encoding`: it cannot be wrong."""
    with path.open("rb") as raw:
        head = raw.read(4)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    encoding = marked or encoding or "utf-8"
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: this is not valid {encoding}.\n"
            "Save the file as UTF-8, or name its encoding, as in --encoding cp1252 for Western Windows."
        ) from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="ds_finetune.mark") as file:
        try:
            for part in read_parts(file):
                before, found, _ = part.partition(_UNDECODABLE)
                line += before.count("\n")
                if found:
                    break
        except UnicodeError:  # UTF-16 without its mark fails before any handler is asked
            pass
    return line


def read_parts(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.read(PART_CHARACTERS), "")


def split_documents(parts: Iterable[str], line: int = 0) -> Iterator[Text]:
    """Splits a text at the end-of-text marker, leaving out blank stretches. Use each before taking the next."""
    for _, numbered in groupby(_number_by_document(_recut(parts)), key=lambda item: item[0]):
        document_parts = (part for _, part in numbered)
        leading = []
        for part in document_parts:
            leading.append(part)
            if part.strip():
                yield Text(chain(leading, document_parts), line)
                break


def _number_by_document(parts: Iterable[str]) -> Iterator[tuple[int, str]]:
    number = 0
    for part in parts:
        for index, stretch in enumerate(part.split(END_OF_TEXT)):
            number += index > 0
            yield number, stretch


def _recut(parts: Iterable[str]) -> Iterator[str]:
    """Moves the cuts between parts to where they split neither a token nor a marker."""
    held = ""
    for part in parts:
        if held and (cut := _last_safe_cut(held)):
            yield held[:cut]
            held = held[cut:]
        held += part
    yield held


def _last_safe_cut(text: str) -> int:
    word_end = match.end() if (match := _UP_TO_LAST_WORD_END.match(text)) else 0
    marker_end = text.rfind(END_OF_TEXT) + len(END_OF_TEXT) if END_OF_TEXT in text else 0
    if word_end or marker_end or len(text) < MAX_WORD_CHARACTERS:
        return max(word_end, marker_end)
    # No white space for a very long time: the tokens at this cut may differ, but no text is lost.
    return len(text) - len(END_OF_TEXT)
