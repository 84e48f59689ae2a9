"""Writing files so that a kill or a power cut leaves the old content or the new, and reading them meanwhile."""

import json
import math
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds_finetune.errors import InputError

PARTIAL_SUFFIX = ".partial"


def replace_text(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Of a file or a folder. Some mounted file systems cannot sync a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*[OSError] * path.is_dir()):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def clear_partial(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"{error.filename or folder}: {error.strerror}.\nChoose another folder with --output-dir.")


def refuse_newer_format(content: object, known_version: int, place: object) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > known_version:
        raise InputError(
            f"{place} has format_version {version}, and this ds-finetune reads up to {known_version}.\n"
            "Upgrade ds-finetune."
        )


def append_line(path: Path, values: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    values = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(values) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return LineReader(path).new_lines()


class LineReader:
    """Follows a JSON Lines file that another process is appending to. A line that a crash tore is passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset_bytes = 0

    def new_lines(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            # A restart cuts the file back to its checkpoint.
            self._offset_bytes = file.seek(min(self._offset_bytes, os.fstat(file.fileno()).st_size))
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset_bytes += sum(map(len, lines))
        values = []
        for line in lines:
            with suppress(ValueError):
                values.append(json.loads(line))
        return values
