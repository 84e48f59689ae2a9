"""Lays documents out as the model sees them, and writes their tokens as they come."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from ds_finetune.data.documents import Document, Pair
from ds_finetune.models.vocabulary import Vocabulary

TOKEN_DTYPE = np.dtype("<i4")
# Offsets into the token file. Tokens from `first_target` up to `stop` are trained on.
DOCUMENT_DTYPE = np.dtype(
    [("start", "<i8"), ("first_target", "<i8"), ("stop", "<i8"), ("line", "<i8"), ("is_pair", "?")]
)
BATCH_CHARACTERS = 1 << 19


class _Offset:
    """Queued between texts, to learn where in the token file it falls."""

    value = 0


class TokenWriter:
    """Queues texts, so that `tokenizers` can spread a batch over all cores while memory stays flat."""

    def __init__(self, vocabulary: Vocabulary, separator: str, tokens: BinaryIO, index: BinaryIO) -> None:
        self._vocabulary = vocabulary
        self._separator = separator
        self._separator_id = vocabulary.special_id(separator)
        self._tokens_file = tokens
        self._index_file = index
        self._queue: list[str | int | _Offset] = []
        self._queued_documents: list[tuple[_Offset, _Offset, _Offset, int, bool]] = []
        self._num_queued_characters = 0
        self._num_written_tokens = 0

    def write(self, documents: Iterable[Document]) -> None:
        for document in documents:
            start = self._mark()
            self._put(*self._context(document))
            first_target = self._mark()
            for part in [document.response] if isinstance(document, Pair) else document.parts:
                self._put(part)
            self._put(self._vocabulary.end_id)
            entry = (start, first_target, self._mark(), document.line, isinstance(document, Pair))
            self._queued_documents.append(entry)
        self._flush()

    def _context(self, document: Document) -> list[str | int]:
        """What comes before the first target."""
        if not isinstance(document, Pair):
            return [self._vocabulary.start_id]
        if self._separator_id is not None:
            return [document.prompt, self._separator_id]
        # Tokenised together, as they will be when someone prompts the model.
        return [document.prompt + self._separator]

    def _mark(self) -> _Offset:
        self._queue.append(offset := _Offset())
        return offset

    def _put(self, *items: str | int) -> None:
        self._queue.extend(items)
        self._num_queued_characters += sum(len(item) for item in items if isinstance(item, str))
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
            (start.value, first_target.value, stop.value, line, is_pair)
            for start, first_target, stop, line, is_pair in self._queued_documents
        ]
        self._tokens_file.write(np.array(ids, TOKEN_DTYPE).tobytes())
        self._index_file.write(np.array(entries, DOCUMENT_DTYPE).tobytes())
        self._num_written_tokens += len(ids)
        self._queue, self._queued_documents, self._num_queued_characters = [], [], 0
