"""Which fields of a record hold the text, and their values as documents."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import Document, Pair, ReadReport
from ds_finetune.data.text import PART_CHARACTERS, split_documents
from ds_finetune.errors import InputError

TEXT_NAMES = ("text", "content")
PROMPT_NAMES = ("prompt", "question")
RESPONSE_NAMES = ("response", "completion", "answer")
MAX_ERRORS_SHOWN = 5

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a record that could not be parsed."""

    reason: str


class _BadRecord(Exception):
    pass


def documents_from_records(
    records: Iterable[tuple[int, object]], settings: DataSettings, report: ReadReport
) -> Iterator[Document]:
    """Takes (line, record) pairs. The first record decides the fields, and every bad record is counted."""
    fields: dict[str, str] = {}
    errors: list[str] = []
    num_bad = 0
    for line, record in records:
        try:
            if not isinstance(record, Mapping):
                reason = record.reason if isinstance(record, Unreadable) else "this is not a JSON object"
                raise _BadRecord(f"{reason}.\nFix the row, or pass --skip-bad-rows.")
            if not fields:
                fields = _choose_fields(list(record), settings, report.place(line))
                report.kind = ", ".join(f'{role} in "{name}"' for role, name in fields.items())
            values = [_text_of(record, role, name) for role, name in fields.items()]
        except _BadRecord as error:
            if settings.skip_bad_rows:
                report.skip("that could not be read", line)
            elif (num_bad := num_bad + 1) <= MAX_ERRORS_SHOWN:
                errors.append(f"{report.place(line)}: {error}")
            continue
        if not all(value.strip() for value in values):
            report.skip("with an empty field", line)
        elif not errors:
            yield from _documents(values, line)
    if num_bad > len(errors):
        errors.append(f"{report.source_name}: {num_bad:,} records are bad in all.")
    if errors:
        raise InputError(*errors)


def _documents(values: list[str], line: int) -> Iterable[Document]:
    if len(values) == 2:
        return [Pair(values[0], values[1], line)]
    text = values[0]
    parts = (text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS))
    return split_documents(parts, line)


def _choose_fields(names: list[str], settings: DataSettings, place: str) -> dict[str, str]:
    """Maps each role to its field, by name and never by position."""
    by_folded_name = {name.strip().casefold(): name for name in names}
    listed = ", ".join(f'"{name}"' for name in names) or "none"

    def find(role: str, given: str | None, usual_names: tuple[str, ...]) -> str | None:
        if given is None:
            return next((by_folded_name[name] for name in usual_names if name in by_folded_name), None)
        found = given if given in names else by_folded_name.get(given.casefold())
        if found is None:
            raise InputError(
                f'{place}: there is no field "{given}"; the fields are {listed}.\nGive one of them to --{role}-field.'
            )
        return found

    text = find("text", settings.text_field, TEXT_NAMES)
    prompt = find("prompt", settings.prompt_field, PROMPT_NAMES)
    response = find("response", settings.response_field, RESPONSE_NAMES)
    wants_pairs = settings.prompt_field is not None or settings.response_field is not None
    if prompt is not None and response is not None and settings.text_field is None:
        return {"prompt": prompt, "response": response}
    if text is not None and not wants_pairs:
        return {"text": text}
    raise InputError(
        f"{place}: cannot tell which fields to train on; the fields are {listed}.\n"
        "Name one with --text-field, or two with --prompt-field and --response-field."
    )


def _text_of(record: Mapping[str, object], role: str, name: str) -> str:
    advice = f"Fix the row, choose another field with --{role}-field, or pass --skip-bad-rows."
    if name not in record:
        raise _BadRecord(f'"{name}" is missing.\n{advice}')
    value = record[name]
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
        raise _BadRecord(f'"{name}" is {kind}, not text.\n{advice}')
    text = str(value)
    if _LONE_SURROGATE.search(text):
        raise _BadRecord(f'"{name}" holds half of a Unicode character, such as a cut emoji.\n{advice}')
    return text.replace("\r\n", "\n").replace("\r", "\n")
