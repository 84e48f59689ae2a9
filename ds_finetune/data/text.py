"""Text to lines and documents, in memory that does not grow with the file."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import TextIO

from ds_finetune.data.documents import MAX_RECORD_CHARACTERS, ReadReport, Text
from ds_finetune.models.vocabulary import END_OF_TEXT

MAX_WORD_CHARACTERS = 1 << 17

# GPT-2's tokens never reach from a word into the white space after it, so a cut there changes no token.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def bounded_lines(file: TextIO, report: ReadReport) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(text) > MAX_RECORD_CHARACTERS:
            raise report.too_large(line)
        yield line, text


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
