"""Which fields of a record hold the text, and their values as documents."""

import re
from collections.abc import Iterable, Iterator, Mapping

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import BadRecord, Document, Pair, ReadReport
from ds_finetune.data.encodings import PART_CHARACTERS
from ds_finetune.data.proteins import protein_documents
from ds_finetune.data.text import split_documents
from ds_finetune.errors import InputError
from ds_finetune.models.vocabulary import END_OF_TEXT

TEXT_NAMES = ("text", "content")
PROTEIN_NAMES = ("sequence", "seq")
PROMPT_NAMES = ("prompt", "question", "instruction", "input")
RESPONSE_NAMES = ("response", "completion", "answer", "output")
PASSAGE_NAMES = ("input", "context")

Fields = dict[str, str]  # a field's name by its role
Records = Iterable[tuple[int, object]]  # by line; a BadRecord stands in for one that could not be parsed

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def documents_from_records(records: Records, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
    """The first record decides the fields, and every bad record is counted."""
    fields: Fields = {}
    for line, record in records:
        try:
            if not isinstance(record, Mapping):
                reason = record if isinstance(record, BadRecord) else "this is not a JSON object"
                raise BadRecord(f"{reason}.\nFix the row, or pass --skip-bad-rows.")
            if not fields:
                fields = _chosen_fields(list(record), settings, report, line)
                report.kind = ", ".join(f'{role} in "{name}"' for role, name in fields.items())
            values = {role: _text_of(record, role, name) for role, name in fields.items()}
            if "prompt" in fields and not settings.prompt_field:
                values["prompt"] = _with_passages(values["prompt"], fields, record, report, line)
        except BadRecord as error:
            report.bad(error, line)
            continue
        if not all(value.strip() for value in values.values()):
            report.count("skipped", "with an empty field", line)
        elif not report.has_errors:
            yield from _documents(values, line, report)
    report.raise_if_errors()


def find_fields(names: Iterable[str], settings: DataSettings, *, expects_proteins: bool) -> Fields:
    """By name and never by position. Empty, if these names do not give what is needed."""
    names = list(names)
    by_plain_name = {_plain(name): name for name in reversed(names)}

    def find(given: str | None, usual_names: tuple[str, ...]) -> str | None:
        wanted = usual_names if given is None else (_plain(given),)
        return given if given in names else next((by_plain_name[n] for n in wanted if n in by_plain_name), None)

    text = find(settings.text_field, PROTEIN_NAMES * expects_proteins + TEXT_NAMES)
    prompt, response = find(settings.prompt_field, PROMPT_NAMES), find(settings.response_field, RESPONSE_NAMES)
    if prompt is not None and response is not None and prompt != response and settings.text_field is None:
        return {"prompt": prompt, "response": response}
    wants_pairs = settings.prompt_field is not None or settings.response_field is not None
    return {} if text is None or wants_pairs else {"text": text}


def _chosen_fields(names: list[str], settings: DataSettings, report: ReadReport, line: int) -> Fields:
    if fields := find_fields(names, settings, expects_proteins=report.expects_proteins):
        return fields
    listed = ", ".join(f'"{name}"' for name in names) or "none"
    given = {"text": settings.text_field, "prompt": settings.prompt_field, "response": settings.response_field}
    for role, name in given.items():
        if name is not None and _plain(name) not in map(_plain, names):
            raise InputError(
                f'{report.place(line)}: there is no field "{name}"; the fields are {listed}.\n'
                f"Give one of them to --{role}-field."
            )
    raise InputError(
        f"{report.place(line)}: cannot tell which fields to train on; the fields are {listed}.\n"
        "Name one with --text-field, or two with --prompt-field and --response-field."
    )


def _with_passages(prompt: str, fields: Fields, record: Mapping[str, object], report: ReadReport, line: int) -> str:
    """An instruction is followed by its input or context, which any record may leave out."""
    for name in (name for name in record if _plain(name) in PASSAGE_NAMES and name not in fields.values()):
        if _plain(fields["prompt"]) != "instruction":
            if record[name]:
                report.count("kept", f'without the "{name}" that goes with the prompt', line)
        elif (text := _text_of(record, "prompt", name)).strip():
            report.kind = report.kind.replace(f'"{fields["prompt"]}",', f'"{fields["prompt"]}" and "{name}",')
            prompt = f"{prompt}\n\n{text}"
    return prompt


def _documents(values: dict[str, str], line: int, report: ReadReport) -> Iterable[Document]:
    if "text" not in values:
        return [Pair(values["prompt"], values["response"], line)]
    text = values["text"]
    if report.expects_proteins:
        return protein_documents([(line, part) for part in text.split(END_OF_TEXT) if part.strip()], report)
    parts = (text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS))
    return split_documents(parts, line)


def _plain(name: str) -> str:
    return name.strip().strip("\ufeff\u200b").casefold()


def _text_of(record: Mapping[str, object], role: str, name: str) -> str:
    advice = f"Fix the row, choose another field with --{role}-field, or pass --skip-bad-rows."
    key = name if name in record else next((key for key in record if _plain(key) == _plain(name)), None)
    if key is None:
        raise BadRecord(f'"{name}" is missing.\n{advice}')
    value = record[key]
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list | bytes):
        kind = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else "bytes"
        raise BadRecord(f'"{name}" is {kind}, not text.\n{advice}')
    text = str(value)
    if _LONE_SURROGATE.search(text):
        raise BadRecord(f'"{name}" holds half of a Unicode character, such as a cut emoji.\n{advice}')
    return text.replace("\r\n", "\n").replace("\r", "\n")
