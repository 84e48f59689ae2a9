"""The remote folder, through fsspec. It is laid out as the run folder is."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ds_finetune.errors import InputError
from ds_finetune.runs.checkpoint import MANIFEST_NAME, Damaged, Manifest
from ds_finetune.runs.checkpoints import FOLDER_NAME
from ds_finetune.runs.files import PARTIAL_SUFFIX
from ds_finetune.runs.folder import parse_record
from ds_finetune.runs.record import RunRecord

CHUNK_BYTES = 8 << 20
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CREDENTIALS_IN_URL = re.compile(r"://([^/]*:.*@|.*\?)")
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 6


def check_url(url: str, run_folder: Path | None) -> None:
    """Contacts nothing."""
    if _CREDENTIALS_IN_URL.search(url):
        raise InputError(
            "--remote holds a password or a query, which would end up in run.json and the logs.\n"
            "Give credentials as the storage's own tools take them, such as AWS_ACCESS_KEY_ID."
        )
    protocol = url.partition("://")[0] if "://" in url else "file"
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        advice = f"pip install 'ds-finetune[{EXTRAS[protocol]}]'" if protocol in EXTRAS else error
        raise InputError(f"--remote {url} needs a package that is not installed.\n{advice}") from None
    except ValueError:
        raise InputError(f"--remote {url} is no known kind of storage.\nGive s3://, gs:// or a folder.") from None
    if protocol == "file" and run_folder:
        remote, own = Path(url.removeprefix("file://")).expanduser().resolve(), run_folder.resolve()
        if remote.is_relative_to(own) or own.is_relative_to(remote):
            raise InputError(f"--remote {url} and the run folder lie one inside the other.\nChoose another disk.")


def without_secrets(error: Exception) -> str:
    text = (str(error).splitlines() or [type(error).__name__])[0]
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return re.sub(r"\?\S+=\S+", "", text)  # a signed URL


class Remote:
    """Its methods raise whatever the storage's library raises. Names are relative to the remote folder."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._storage, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")
        self._is_mounted = isinstance(self._storage, LocalFileSystem)

    def sizes(self) -> dict[str, int]:
        """Of every file, in bytes. It fails, rather than finds nothing, if the storage is out of reach."""
        self._storage.invalidate_cache()
        if self._is_mounted and not (parent := Path(self._root).parent).is_dir():
            raise OSError(f"{parent} does not exist, so it may not be mounted")
        try:
            self._storage.ls(self._root)
        except FileNotFoundError:
            return {}
        found = self._storage.find(self._root, detail=True)
        return {path.removeprefix(f"{self._root}/"): entry["size"] for path, entry in found.items() if path[-1] != "/"}

    def record(self) -> RunRecord:
        return parse_record(self.read("run.json"), f"{self.url}/run.json")

    def manifests(self, sizes: dict[str, int]) -> dict[int, Manifest]:
        """By step, for each checkpoint whose upload was finished."""
        manifests = {}
        for name in sizes:
            if re.fullmatch(f"checkpoints/{FOLDER_NAME.pattern}/{MANIFEST_NAME}", name):
                with suppress(Damaged):
                    manifest = Manifest.parse(self.read(name), f"{self.url}/{name}")
                    manifests[manifest.step] = manifest
        return manifests

    def read(self, name: str) -> bytes:
        return bytes(self._storage.cat_file(f"{self._root}/{name}"))

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._storage.open(f"{self._root}/{name}", "rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)

    def upload(self, source: BinaryIO, name: str, on_progress: Callable[[str, int], None]) -> None:
        """The file appears whole or not at all. `on_progress` is told its name and the bytes sent so far."""
        path = f"{self._root}/{name}"
        if self._is_mounted:
            self._storage.makedirs(path.rpartition("/")[0], exist_ok=True)
        target = self._storage.open(path + PARTIAL_SUFFIX * self._is_mounted, "wb")
        try:
            while chunk := source.read(CHUNK_BYTES):
                target.write(chunk)
                on_progress(name, source.tell())
            target.close()
        except BaseException:
            with suppress(Exception):
                target.close() if self._is_mounted else target.discard()
            if self._is_mounted:
                Path(path + PARTIAL_SUFFIX).unlink(missing_ok=True)
            else:
                target.closed = True  # or its collection would commit what was written
            raise
        if self._is_mounted:
            Path(path + PARTIAL_SUFFIX).replace(path)

    def remove(self, names: list[str]) -> None:
        """Manifests go first, so that what is left never looks like a checkpoint."""
        for name in sorted(names, key=lambda name: not name.endswith(MANIFEST_NAME)):
            self._storage.rm_file(f"{self._root}/{name}")
            if self._is_mounted and "/" in name:
                with suppress(OSError):  # not empty yet
                    Path(self._root, name).parent.rmdir()
