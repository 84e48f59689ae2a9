"""Tells what kind of file it is, by its content and its name, and hands it to that kind's reader."""

import re
from collections.abc import Iterator
from pathlib import Path

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import Document, ReadReport
from ds_finetune.data.encodings import TextFile, open_bytes
from ds_finetune.data.fields import documents_from_records
from ds_finetune.data.json_records import read_json
from ds_finetune.data.proteins import FASTA_START, protein_documents, read_fasta, read_tagged
from ds_finetune.data.tables import find_table, read_table
from ds_finetune.data.text import split_documents
from ds_finetune.errors import InputError

KINDS_BY_SUFFIX = {
    **dict.fromkeys(("", ".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fas", ".fsa", ".fna", ".pep", ".afa", ".a2m", ".a3m"), "fasta"),
    ".parquet": "parquet",
}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
PARQUET_BATCH_ROWS = 256
_UNREAD_STARTS = {
    b"PK\x03\x04": "is a zip archive, or an Excel or Word file.\nUnpack it, or save it as CSV or plain text.",
    b"\xd0\xcf\x11\xe0": "is an Excel or Word file.\nSave it as CSV or plain text.",
    b"%PDF-": "is a PDF.\nSave its text as a .txt file.",
    b"{\\rtf": "is rich text.\nSave it as plain text.",
    b"\x28\xb5\x2f\xfd": "is packed with zstd.\nUnpack it first.",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def kind_by_name(path: Path) -> str | None:
    name = path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name
    return KINDS_BY_SUFFIX.get(Path(name).suffix.lower())


def read_file(path: Path, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
    with open_bytes(path) as raw:
        start = raw.read(8)
    if problem := next((text for magic, text in _UNREAD_STARTS.items() if start.startswith(magic)), None):
        raise InputError(f"{path} {problem}")
    if start.startswith(b"PAR1\x15") or kind_by_name(path) == "parquet":
        report.unit = "row"
        yield from documents_from_records(_read_parquet(path), settings, report)
        return
    file = TextFile.examine(path, settings.encoding)
    if file.is_guessed:
        report.notes.append(f"is not UTF-8, so {file.encoding} was assumed. If that is wrong, pass --encoding.")
    yield from _read_text_file(file, settings, report)
    report.raise_if_errors()


def _read_text_file(file: TextFile, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
    head, named = next(file.parts(), ""), kind_by_name(file.path)
    if "\0" in head:
        raise InputError(f"{file.path} holds NUL bytes, so it is not text.\nSave it as UTF-8 text, or pass --encoding.")
    is_fasta = FASTA_START.match(head + "\n") or (report.expects_proteins and head.lstrip().startswith(">"))
    with file.open() as opened:
        if is_fasta or named == "fasta":
            report.kind = "proteins"
            yield from protein_documents(((line, text) for line, _, text in read_fasta(opened, report)), report)
        elif named == "json" or _JSON_START.match(head):
            yield from documents_from_records(read_json(opened, head, report), settings, report)
        elif table := find_table(head, settings, report, is_named_a_table=named == "table"):
            yield from documents_from_records(read_table(file, table, settings, report), settings, report)
        elif report.expects_proteins:
            report.kind = "proteins"
            yield from protein_documents(read_tagged(opened, head, report), report)
        else:
            yield from split_documents(file.parts())


def _read_parquet(path: Path) -> Iterator[tuple[int, object]]:
    import pyarrow  # late, because it takes a while
    from pyarrow import parquet

    try:
        with open_bytes(path) as raw:
            batches = parquet.ParquetFile(raw, buffer_size=1 << 20).iter_batches(PARQUET_BATCH_ROWS)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}\nCopy or download it again.") from None
