"""Where documents come from: a file of a recognised kind, or a `datasets` set."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import Document, ReadReport
from ds_finetune.data.fields import documents_from_records
from ds_finetune.data.json_records import read_json
from ds_finetune.data.text import open_text, read_parts, split_documents
from ds_finetune.errors import InputError

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# These would decode as text, and the model would learn their commas and headers.
_AS_RECORDS = 'Save it as JSONL, one object a line, such as {"question": "...", "answer": "..."}.'
_AS_PROTEIN_TEXT = "Save the sequences as a .txt file, in lines of 60 with <|endoftext|> lines between them."
UNREAD_SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv", ".parquet", ".xlsx"), _AS_RECORDS),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fas", ".a2m", ".a3m"), _AS_PROTEIN_TEXT),
    **dict.fromkeys((".gz", ".zip", ".bz2", ".xz", ".zst"), "Unpack it first."),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".rtf"), "Save it as plain text."),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_FASTA_START = re.compile(r"\s*>.*\n[A-Za-z*.-]{25,}\s")


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def unit(self) -> str: ...

    def fingerprint(self) -> str:
        """Changes whenever the content does."""

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]: ...


@dataclass(frozen=True)
class FileSource:
    path: Path
    unit = "line"

    def __post_init__(self) -> None:
        try:
            if not self.path.is_file():
                what = "is not a regular file" if self.path.exists() else "does not exist"
                raise InputError(f"{self.path} {what}.\nGive the path of a text or JSONL file.")
            self.path.open("rb").close()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}.\nCheck its name and permissions.") from None
        if advice := UNREAD_SUFFIXES.get(self.path.suffix.lower()):
            raise InputError(f"{self.path}: {self.path.suffix} files cannot be read.\n{advice}")

    @property
    def name(self) -> str:
        return str(self.path)

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{digest} {self.path.suffix.lower() in JSON_SUFFIXES}"

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
        with open_text(self.path, settings.encoding) as file:
            head = file.read(4096)
            file.seek(0)
            if "\0" in head:
                raise InputError(
                    f"{self.path} holds NUL bytes, so it is not text in this encoding.\n"
                    "Save it as UTF-8 text. For UTF-16 without a byte-order mark, pass --encoding utf-16-le."
                )
            if _FASTA_START.match(head):
                raise InputError(f"{self.path} is a FASTA file, which cannot be read.\n{_AS_PROTEIN_TEXT}")
            if self.path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(head):
                yield from documents_from_records(read_json(file, head), settings, report)
                return
        yield from split_documents(self._parts(settings.encoding))

    def _parts(self, encoding: str | None) -> Iterator[str]:
        # Opened here, because a document's parts are read later, by whoever takes the document.
        with open_text(self.path, encoding) as file:
            yield from read_parts(file)


@dataclass(frozen=True)
class DatasetSource:
    name: str
    dataset: Any
    unit = "row"

    def fingerprint(self) -> str:
        return str(self.dataset._fingerprint)

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
        return documents_from_records(enumerate(self.dataset, start=1), settings, report)


def open_dataset(name: str) -> dict[str, Source]:
    """The set's splits by name. One of them is "train"."""
    import datasets  # late, because it takes seconds

    folder = Path(name).expanduser()
    is_saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    try:
        loaded = datasets.load_from_disk(str(folder)) if is_saved else datasets.load_dataset(name)
    except Exception as error:  # each of its many loaders raises its own classes
        raise InputError(
            f"--dataset {name} cannot be loaded: {error}\n"
            "Give a hub name, or a folder written by `save_to_disk`. For files, use --train-file."
        ) from None
    splits = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    if "train" not in splits:
        raise InputError(
            f'--dataset {name} has no "train" split, only {", ".join(splits)}.\n'
            "Save the split that you want with `save_to_disk`, and give that folder."
        )
    return {split: DatasetSource(f"{name} ({split})", dataset) for split, dataset in splits.items()}
