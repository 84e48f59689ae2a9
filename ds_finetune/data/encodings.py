"""Bytes to text, as people's editors and spreadsheets save it."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TextIO

from ds_finetune.errors import InputError

PART_CHARACTERS = 1 << 15
SAMPLE_BYTES = 1 << 16
LEAST_CONFIDENCE = 0.7
LEAST_TELLING_BYTES = 8  # with fewer, a confident guess is still only a guess

_UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
# UTF-32's marks begin with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODABLE = "\udcff"
codecs.register_error("ds_finetune.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))
_AROUND_NON_ASCII = re.compile(rb"[\x20-\x7e]{0,40}[\x80-\xff][^\n]{0,200}")
_DECODED_NON_ASCII = re.compile("[\x80-\udcfe\udd00-\U0010ffff]")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Unpacked, if it is compressed."""
    with path.open("rb") as raw:
        head = raw.read(8)
    opener: Callable[..., Any] = next((each for magic, each in _UNPACKERS.items() if head.startswith(magic)), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{path} cannot be unpacked: {error}.\nCopy or download it again.") from None


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    is_guessed: bool = False

    @classmethod
    def examine(cls, path: Path, given_encoding: str | None) -> Self:
        """Makes sure that all of it decodes. A byte-order mark outranks `given_encoding`: it cannot be wrong."""
        with open_bytes(path) as raw:
            head = raw.read(4096)
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
        stated = marked or given_encoding
        unmarked = None if stated else _unmarked_utf_16(head)
        file = cls(path, stated or unmarked or "utf-8", is_guessed=bool(unmarked))
        if not (line := file._first_undecodable_line()):
            return file
        guess, is_sure = ("cp1252", False) if stated or unmarked else file._guess_code_page()
        if is_sure and not (guessed := cls(path, guess, is_guessed=True))._first_undecodable_line():
            return guessed
        raise InputError(
            f"{path}, line {line}: this is not valid {file.encoding}.\n"
            f"Save the file as UTF-8, or name its encoding, as in --encoding {guess}."
        )

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[TextIO]:
        """CR and CRLF are read as LF."""
        with open_bytes(self.path) as raw, io.TextIOWrapper(raw, self.encoding, errors) as file:
            yield file

    def parts(self, errors: str = "strict") -> Iterator[str]:
        with self.open(errors) as file:
            yield from iter(lambda: file.read(PART_CHARACTERS), "")

    def _first_undecodable_line(self) -> int | None:
        line = 1
        try:
            for part in self.parts("ds_finetune.mark"):
                before, found, _ = part.partition(_UNDECODABLE)
                line += before.count("\n")
                if found:
                    return line
        except UnicodeError:  # UTF-16 without its mark fails before any handler is asked
            return line
        return None

    def _guess_code_page(self) -> tuple[str, bool]:
        """Returns the likeliest, and whether it is likely enough to assume."""
        import chardet  # late, because few files need it

        sample = b""
        with open_bytes(self.path) as raw:
            while len(sample) < SAMPLE_BYTES and (chunk := raw.read(SAMPLE_BYTES)):
                sample += b"" if chunk.isascii() else b"\n".join(_AROUND_NON_ASCII.findall(chunk)) + b"\n"
        found = chardet.detect(sample)
        guess = codecs.lookup(found["encoding"] or "cp1252").name
        # Editors that say Latin-1 write Windows' superset of it.
        guess = "cp1252" if guess in ("iso8859-1", "utf-8", "ascii") else guess
        # UTF-8 with a few bad bytes is damaged, or two files in one. No code page reads that right.
        as_utf_8 = sample.decode("utf-8", "ds_finetune.mark")
        is_mostly_utf_8 = 4 * len(_DECODED_NON_ASCII.findall(as_utf_8)) >= as_utf_8.count(_UNDECODABLE)
        has_evidence = as_utf_8.count(_UNDECODABLE) >= LEAST_TELLING_BYTES and not is_mostly_utf_8
        return guess, has_evidence and found["confidence"] >= LEAST_CONFIDENCE


def _unmarked_utf_16(head: bytes) -> str | None:
    """Latin text has a zero in every other byte."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(1, 0.3 * len(head)) and 10 * min(even, odd) < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
