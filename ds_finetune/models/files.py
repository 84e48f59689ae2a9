"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ds_finetune.errors import InputError
from ds_finetune.models.known import known_model

# In order of preference. ProtGPT2 has only the pickle, which torch reads without running code.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ModelFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        known = known_model(name)
        self._hub_name = known.hub_name if known else name
        path = Path(name).expanduser()
        self.folder = path.resolve() if path.is_dir() else None
        if self.folder is None and (path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise InputError(
                f"--model {name}: there is no such folder.\n"
                "Give the folder that holds config.json, or a hub name such as gpt2-large."
            )

    def find(self, file_name: str) -> Path | None:
        """The file's local path, after downloading it if need be, or None if the model has no such file."""
        if self.folder is None:
            return self._download(file_name)
        path = self.folder / file_name
        return path if path.is_file() else None

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        path = self.find(file_name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read: {error}.\nCopy or download the model again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} is not a JSON object.\nCopy or download the model again.")
        return content

    def weight_files(self) -> tuple[Path, ...]:
        for file_name in WEIGHT_FILES:
            if path := self.find(file_name):
                return self._shards(file_name) if file_name.endswith(".json") else (path,)
        raise InputError(f"--model {self.name} has no weights.\nIt needs model.safetensors or pytorch_model.bin.")

    def _shards(self, index_name: str) -> tuple[Path, ...]:
        index = self.read_json(index_name) or {}
        shards = {name: self.find(name) for name in sorted(set(index.get("weight_map", {}).values()))}
        if missing := [name for name, path in shards.items() if path is None]:
            raise InputError(
                f"--model {self.name} lacks {', '.join(missing)}, which {index_name} names.\n"
                "Copy or download the model again."
            )
        return tuple(path for path in shards.values() if path)

    def _download(self, file_name: str) -> Path | None:
        # Imported late: a model in a folder needs no HTTP client.
        from huggingface_hub import constants, errors, hf_hub_download, logging

        logging.set_verbosity_error()
        try:
            return Path(hf_hub_download(self._hub_name, file_name))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # Without the hub, the cache is all there is; a file that is not in it counts as absent.
            if file_name != "config.json":
                return None
            reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub did not deliver it"
            raise InputError(
                f"--model {self.name} is not a folder, it has not been downloaded before, and {reason}.\n"
                "Check the name and your connection, or give a folder that holds the model."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"--model {self.name} is neither a folder nor a hub model that you can read.\n"
                "Check the name (gpt2-large, nferruz/ProtGPT2, ...). A private model needs `hf auth login`."
            ) from None
        except OSError as error:
            raise InputError(
                f"--model {self.name}: downloading {file_name} failed: {error}\n"
                "Check your connection and free disk space, then run the command again."
            ) from None


def digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
