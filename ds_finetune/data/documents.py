"""What every reader yields, and how it reports what it left out or changed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ds_finetune.errors import InputError
from ds_finetune.units import counted

# A record is held whole, so it is bounded. Plain text is not.
MAX_RECORD_CHARACTERS = 1 << 24
MAX_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Text:
    """A document that is trained on whole. It comes in parts, so that a long one is never all in memory."""

    parts: Iterable[str]
    line: int = 0
    is_protein: bool = False


@dataclass(frozen=True)
class Pair:
    """A document of which only the response is trained on."""

    prompt: str
    response: str
    line: int = 0


Document = Text | Pair


class BadRecord(Exception):
    """Says what is wrong with one record, and below that what to do."""


@dataclass
class ReadReport:
    """Filled in by a reader as it goes. `unit` is what its places are counted in."""

    source_name: str
    skips_bad_rows: bool = False
    expects_proteins: bool = False
    unit: str = "line"
    kind: str = "text"
    notes: list[str] = field(default_factory=list)
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    _first_lines: dict[tuple[str, str], int] = field(default_factory=dict)
    _errors: list[str] = field(default_factory=list)
    _num_bad: int = 0

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def place(self, line: int) -> str:
        return f"{self.source_name}, {self.unit} {line}"

    def count(self, verb: str, reason: str, line: int) -> None:
        self._counts[verb, reason] += 1
        self._first_lines.setdefault((verb, reason), line)

    def bad(self, error: BadRecord, line: int) -> None:
        if self.skips_bad_rows:
            self.count("skipped", "that could not be read", line)
            return
        self._num_bad += 1
        if self._num_bad <= MAX_ERRORS_SHOWN:
            self._errors.append(f"{self.place(line)}: {error}")

    def too_large(self, line: int) -> InputError:
        return InputError(
            f"{self.place(line)}: this record is longer than {MAX_RECORD_CHARACTERS:,} characters.\n"
            "Look for an unclosed quote or bracket. A longer text can go in a .txt file."
        )

    def raise_if_errors(self) -> None:
        more = [f"{self.source_name}: {self._num_bad:,} records are bad in all."] * (self._num_bad > MAX_ERRORS_SHOWN)
        if self._errors:
            raise InputError(*self._errors, *more)

    def warnings(self) -> list[str]:
        return self.notes + [
            f"{verb} {counted(number, 'record')} {reason} (the first at {self.unit} {self._first_lines[verb, reason]})."
            for (verb, reason), number in self._counts.items()
        ]
