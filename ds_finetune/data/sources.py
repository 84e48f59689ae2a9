"""Where documents come from: a file, a folder of files, or a `datasets` set."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import Document, ReadReport
from ds_finetune.data.fields import documents_from_records
from ds_finetune.data.formats import kind_by_name, read_file
from ds_finetune.errors import Faults, InputError
from ds_finetune.units import counted

MOST_NOTES_OF_A_FOLDER = 10


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def fingerprint(self) -> str:
        """Changes whenever the content does."""

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]: ...


def open_path(path: Path) -> Source:
    return FolderSource(path) if path.is_dir() else FileSource(path)


@dataclass(frozen=True)
class FileSource:
    path: Path

    def __post_init__(self) -> None:
        try:
            if not self.path.is_file():
                what = "is not a regular file" if self.path.exists() else "does not exist"
                raise InputError(f"{self.path} {what}.\nGive the path of a data file or a folder.")
            self.path.open("rb").close()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}.\nCheck its name and permissions.") from None

    @property
    def name(self) -> str:
        return str(self.path)

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {kind_by_name(self.path)}"

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
        return read_file(self.path, settings, report)


class FolderSource:
    """Every file below it whose name is of a known kind, in the order of their names. Hidden ones do not count."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        names = sorted(each.relative_to(path) for each in path.rglob("*") if each.is_file())
        visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        self._files = [FileSource(path / name) for name in visible if kind_by_name(name)]
        self._left_out = [str(name) for name in visible if not kind_by_name(name)]
        if not self._files:
            raise InputError(
                f"{path} holds no text, JSON, CSV, Parquet or FASTA file.\n"
                "Give other files by name, and a saved `datasets` set with --dataset."
            )

    def fingerprint(self) -> str:
        return str([[(file.path.relative_to(self._path), file.fingerprint()) for file in self._files], self._left_out])

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
        faults, kinds, notes = Faults(), [], []
        for file in self._files:
            own = ReadReport(file.name, report.skips_bad_rows, report.expects_proteins)
            with faults.collecting():
                is_empty = True
                for document in file.documents(settings, own):
                    is_empty = False
                    yield document
                kinds += [own.kind] * (not is_empty)
                own_notes = own.warnings() + ["holds no text."] * is_empty
                notes += [f"{file.path.relative_to(self._path)}: {note}" for note in own_notes]
        faults.raise_if_any()
        report.kind = f"{counted(len(kinds), 'file')}: {'; '.join(dict.fromkeys(kinds))}"
        if self._left_out:
            report.notes.append(
                f"left out {counted(len(self._left_out), 'file')} of no known kind, such as {self._left_out[0]}."
            )
        report.notes += notes[:MOST_NOTES_OF_A_FOLDER]
        if num_more := len(notes[MOST_NOTES_OF_A_FOLDER:]):
            report.notes.append(f"{counted(num_more, 'more remark')} like these.")


@dataclass(frozen=True)
class DatasetSource:
    name: str
    dataset: Any

    def fingerprint(self) -> str:
        return str(self.dataset._fingerprint)

    def documents(self, settings: DataSettings, report: ReadReport) -> Iterator[Document]:
        report.unit = "row"
        return documents_from_records(enumerate(self.dataset, start=1), settings, report)


def open_dataset(name: str, config_name: str | None) -> dict[str, Source]:
    """The set's splits by name. One of them is "train"."""
    import datasets  # late, because it takes seconds

    folder = Path(name).expanduser()
    is_saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    try:
        loaded = datasets.load_from_disk(str(folder)) if is_saved else datasets.load_dataset(name, config_name)
    except Exception as error:  # each of its many loaders raises its own classes
        raise InputError(
            f"--dataset {name} cannot be loaded: {error}\nGive a hub name, with --dataset-config if it has several "
            "parts, or a folder written by `save_to_disk`. For files, use --train-file."
        ) from None
    splits = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    if "train" not in splits:
        raise InputError(
            f'--dataset {name} has no "train" split, only {", ".join(splits)}.\n'
            "Save the split that you want with `save_to_disk`, and give that folder."
        )
    return {split: DatasetSource(f"{name} ({split})", dataset) for split, dataset in splits.items()}
