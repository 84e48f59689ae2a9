"""Each source is tokenised once, into files that all ranks map into memory."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from ds_finetune.config import DataSettings
from ds_finetune.data.documents import ReadReport
from ds_finetune.data.sources import Source
from ds_finetune.data.tokenising import DOCUMENT_DTYPE, TOKEN_DTYPE, TokenWriter
from ds_finetune.errors import InputError
from ds_finetune.models.vocabulary import Vocabulary

# Raise this whenever the same source and settings would give other files.
CACHE_VERSION = 1
READING_SETTINGS = {"text_field", "prompt_field", "response_field", "separator", "encoding", "skip_bad_rows"}

Show = Callable[[str], None]  # takes a line of progress


class Corpus:
    """One source's tokens and documents. The folder's name is a hash of all that decided them."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.folder = folder
        self.digest: str = summary["digest"]  # of the tokens and their layout, however they were read
        self.kind: str = summary["kind"]
        self.unit: str = summary["unit"]
        self.warnings: list[str] = summary["warnings"]
        self.tokens = np.memmap(folder / "tokens.bin", TOKEN_DTYPE, "r", shape=summary["num_tokens"])
        self.documents = np.memmap(folder / "index.bin", DOCUMENT_DTYPE, "r", shape=summary["num_documents"])

    @property
    def has_pairs(self) -> bool:
        return bool(self.documents["is_pair"].any())

    @property
    def has_proteins(self) -> bool:
        return bool(self.documents["is_protein"].any())


def cached_corpus(
    source: Source, vocabulary: Vocabulary, settings: DataSettings, show: Show = lambda _: None
) -> Corpus:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = (settings.cache_dir or user_cache / "ds-finetune").resolve()
    reading = settings.model_dump_json(include=READING_SETTINGS)
    key = f"{CACHE_VERSION} {source.fingerprint()} {vocabulary.fingerprint} {reading}"
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            try:
                return Corpus(folder)
            except (OSError, ValueError, KeyError):  # not made yet, or cut short
                _tokenise_into(folder, source, vocabulary, settings, show)
                return Corpus(folder)
    except OSError as error:
        raise InputError(
            f"The token cache in {root} cannot be written: {error.strerror}.\n"
            "Free some space there, or choose another folder with --cache-dir."
        ) from None


def _tokenise_into(folder: Path, source: Source, vocabulary: Vocabulary, settings: DataSettings, show: Show) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    report = ReadReport(source.name, settings.skip_bad_rows, vocabulary.is_for_proteins)
    try:
        with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
            writer = TokenWriter(
                vocabulary,
                settings.separator,
                tokens,
                index,
                lambda number: show(f"Tokenising {source.name}: {number:,} tokens"),
            )
            writer.write(source.documents(settings, report))
            summary: dict[str, object] = {
                "kind": report.kind,
                "unit": report.unit,
                "warnings": report.warnings(),
                "num_tokens": tokens.tell() // TOKEN_DTYPE.itemsize,
                "num_documents": index.tell() // DOCUMENT_DTYPE.itemsize,
            }
        if not summary["num_documents"]:
            skipped = "".join(f"\nIt {warning}" for warning in report.warnings())
            raise InputError(f"{source.name} holds nothing to train on.{skipped}\nCheck that it is the right file.")
        summary["digest"] = _digest(folder)
        # Written last: without it the folder counts as unfinished.
        (folder / "summary.json").write_text(json.dumps(summary))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _digest(folder: Path) -> str:
    """Stored runs are matched to their data by this, so it must never change."""
    with (folder / "tokens.bin").open("rb") as tokens:
        digest = hashlib.file_digest(tokens, "sha256")
    documents = np.memmap(folder / "index.bin", DOCUMENT_DTYPE, "r")
    for column in ("start", "first_target", "stop", "is_pair"):
        digest.update(documents[column].tobytes())
    return digest.hexdigest()[:32]


def is_sound(folder: Path) -> bool:
    try:
        return Corpus(folder).digest == _digest(folder)
    except (OSError, ValueError, KeyError):
        return False
