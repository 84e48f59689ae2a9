"""Lays documents out as the model sees them, and writes their tokens as they come."""

import hashlib
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

from ds_finetune.data.documents import Document, Pair
from ds_finetune.models.vocabulary import Vocabulary

TOKEN_DTYPE = np.dtype("<i4")
# Offsets into the token file. Tokens from `first_target` up to `stop` are trained on.
DOCUMENT_DTYPE = np.dtype(
    [
        *(("start", "<i8"), ("first_target", "<i8"), ("stop", "<i8"), ("line", "<i8")),
        *(("hash", "<u8"), ("is_pair", "?"), ("is_protein", "?")),
    ]
)
BATCH_CHARACTERS = 1 << 19


def context_of(document: Document, vocabulary: Vocabulary, separator: str) -> list[str | int]:
    """What comes before the first target: texts to tokenise, and tokens."""
    if not isinstance(document, Pair):
        return [vocabulary.start_id]
    if (separator_id := vocabulary.special_id(separator)) is not None:
        return [document.prompt, separator_id]
    # Tokenised together, as they will be when someone prompts the model.
    return [document.prompt + separator]


def content_hash(text: str) -> int:
    """As the cache holds it for a document of this text."""
    return int.from_bytes(_hasher(text).digest())


def _hasher(text: str) -> "hashlib.blake2b":
    return hashlib.blake2b(text.encode(), digest_size=8)


class _Offset:
    """Queued between texts, to learn where in the token file it falls."""

    value = 0


class TokenWriter:
    """Queues texts, so that `tokenizers` can spread a batch over all cores while memory stays flat."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        separator: str,
        tokens: BinaryIO,
        index: BinaryIO,
        on_progress: Callable[[int], None],
    ) -> None:
        """`on_progress` is told the tokens written so far."""
        self._on_progress = on_progress
        self._vocabulary = vocabulary
        self._separator = separator
        self._tokens_file = tokens
        self._index_file = index
        self._queue: list[str | int | _Offset] = []
        self._queued_documents: list[tuple[_Offset, _Offset, _Offset, tuple[int, int, bool, bool]]] = []
        self._num_queued_characters = 0
        self._num_written_tokens = 0

    def write(self, documents: Iterable[Document]) -> None:
        for document in documents:
            start = self._mark()
            self._put(*context_of(document, self._vocabulary, self._separator))
            first_target = self._mark()
            is_pair = isinstance(document, Pair)
            hasher = _hasher(f"{document.prompt}\0" if isinstance(document, Pair) else "")
            for part in [document.response] if isinstance(document, Pair) else document.parts:
                hasher.update(part.encode())
                self._put(part)
            self._put(self._vocabulary.end_id)
            facts = (document.line, int.from_bytes(hasher.digest()), is_pair, getattr(document, "is_protein", False))
            self._queued_documents.append((start, first_target, self._mark(), facts))
        self._flush()

    def _mark(self) -> _Offset:
        self._queue.append(offset := _Offset())
        return offset

    def _put(self, *items: str | int) -> None:
        self._queue.extend(items)
        # Each item costs memory of its own, however short it is.
        self._num_queued_characters += sum(len(item) if isinstance(item, str) else 16 for item in items)
        if self._num_queued_characters >= BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        encoded = iter(self._vocabulary.encode([item for item in self._queue if isinstance(item, str)]))
        ids: list[int] = []
        for item in self._queue:
            if isinstance(item, _Offset):
                item.value = self._num_written_tokens + len(ids)
            else:
                ids.extend(next(encoded) if isinstance(item, str) else [item])
        entries = [
            (start.value, first_target.value, stop.value, *facts)
            for start, first_target, stop, facts in self._queued_documents
        ]
        self._tokens_file.write(np.array(ids, TOKEN_DTYPE).tobytes())
        self._index_file.write(np.array(entries, DOCUMENT_DTYPE).tobytes())
        self._num_written_tokens += len(ids)
        self._on_progress(self._num_written_tokens)
        self._queue, self._queued_documents, self._num_queued_characters = [], [], 0
