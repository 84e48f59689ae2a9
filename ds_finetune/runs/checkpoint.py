"""One checkpoint: whole fp32 tensors by name in safetensors files, and a manifest. It does not know its plan."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from ds_finetune.errors import InputError
from ds_finetune.runs.files import refuse_newer_format
from ds_finetune.runs.record import ModelRecord

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
MOMENTS = ("exp_avg", "exp_avg_sq")
_PLAIN_FILE_NAME = re.compile(r"\w[\w.-]*")


def moment_name(moment: str, parameter_name: str) -> str:
    return f"adam.{moment}.{parameter_name}"


class Damaged(Exception):
    """Says how."""


class StoredFile(BaseModel):
    size_bytes: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    adam_step: int  # lower than `step` by the updates that were skipped
    loss_scaler: dict[str, float | int] | None
    eval_loss: float | None
    model: ModelRecord
    adds_separator_token: bool
    data_fingerprint: str
    files: dict[str, StoredFile]

    def as_text(self) -> str:
        content = self.model_dump(mode="json")
        return json.dumps(content | {"sha256": _digest(content)}, indent=1) + "\n"

    @classmethod
    def parse(cls, text: bytes, place: object) -> Self:
        """Raises InputError for one that must not be used, and Damaged for one that cannot be."""
        try:
            content = json.loads(text)
            refuse_newer_format(content, FORMAT_VERSION, place)
            manifest = cls.model_validate(content)
        except (ValidationError, ValueError):
            raise Damaged(f"{MANIFEST_NAME} cannot be read") from None
        if outside := [name for name in manifest.files if not _PLAIN_FILE_NAME.fullmatch(name)]:
            raise InputError(
                f"{place} names {outside[0]!r}, a path outside its folder.\n"
                "ds-finetune never writes that. Do not use this checkpoint; move it away."
            )
        if content.pop("sha256", None) != _digest(content):
            raise Damaged(f"{MANIFEST_NAME} does not match its checksum")
        return manifest


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def manifest(self) -> Manifest:
        try:
            return Manifest.parse((self.path / MANIFEST_NAME).read_bytes(), self.path / MANIFEST_NAME)
        except OSError as error:
            raise Damaged(f"{MANIFEST_NAME}: {error.strerror}") from None

    def verified(self) -> Manifest:
        """Reads every byte."""
        manifest = self.manifest()
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._verify_file, manifest.files, manifest.files.values()))
        return manifest

    def _verify_file(self, name: str, stored: StoredFile) -> None:
        try:
            with (self.path / name).open("rb") as file:
                if (size_bytes := (self.path / name).stat().st_size) != stored.size_bytes:
                    raise Damaged(f"{name} has {size_bytes:,} of {stored.size_bytes:,} bytes")
                if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
                    raise Damaged(f"{name} does not match its checksum")
        except OSError as error:
            raise Damaged(f"{name}: {error.strerror}") from None


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
