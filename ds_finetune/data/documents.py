"""What every reader yields, and how it reports what it left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ds_finetune.units import counted


@dataclass(frozen=True)
class Text:
    """A document that is trained on whole. It comes in parts, so that a long one is never all in memory."""

    parts: Iterable[str]
    line: int = 0


@dataclass(frozen=True)
class Pair:
    """A document of which only the response is trained on."""

    prompt: str
    response: str
    line: int = 0


Document = Text | Pair


@dataclass
class ReadReport:
    """Filled in by a reader as it goes. `unit` is what its places are counted in."""

    source_name: str
    unit: str = "line"
    kind: str = "text"
    _num_skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: dict[str, str] = field(default_factory=dict)

    def place(self, line: int) -> str:
        return f"{self.source_name}, {self.unit} {line}"

    def skip(self, reason: str, line: int) -> None:
        self._num_skipped[reason] += 1
        self._first_skipped.setdefault(reason, f"{self.unit} {line}")

    def warnings(self) -> list[str]:
        return [
            f"skipped {counted(number, 'record')} {reason} (the first at {self._first_skipped[reason]})."
            for reason, number in self._num_skipped.items()
        ]
