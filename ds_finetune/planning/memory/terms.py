"""Memory as named terms, at the moments when it can peak."""

from collections.abc import Iterable
from dataclasses import dataclass, field

Terms = dict[str, int]  # bytes by name

FP32_BYTES = 4
FP64_BYTES = 8
BYTES_BY_PRECISION = {"fp32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Moment:
    """The tensors that one rank holds at one point of the run."""

    name: str
    device: Terms = field(default_factory=dict)
    host: Terms = field(default_factory=dict)


def added(*parts: Terms) -> Terms:
    result: Terms = {}
    for part in parts:
        for name, size_bytes in part.items():
            if size_bytes:
                result[name] = result.get(name, 0) + size_bytes
    return result


def total(terms: Terms) -> int:
    return sum(terms.values())


def largest(alternatives: Iterable[Terms]) -> Terms:
    """Of things that are held one after another."""
    return max(alternatives, key=total)


def rounded_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
