"""Packs documents into rows of one length, and builds the arrays that the model is given."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds_finetune.data.spans import Counts, Spans, cut_to_rows, lengths, target_counts


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Counts  # (rows, block size)
    position_ids: Counts  # start again at 0 with each document, which is what keeps documents apart
    target_positions: Counts  # indices into the flattened rows; prompts and padding are not among them
    target_ids: Counts

    @property
    def is_packed(self) -> bool:
        """Whether any row holds more than one document."""
        return bool((self.position_ids[:, -1] < self.position_ids.shape[1] - 1).any())


class Rows:
    def __init__(self, tokens: Sequence[NDArray[np.int32]], spans: Spans, block_size: int) -> None:
        """`tokens` holds one array for each corpus that `spans` refers to."""
        pieces = cut_to_rows(spans, block_size)
        row_of_piece = best_fit_decreasing(lengths(pieces), block_size)
        self.block_size = block_size
        self.spans = spans
        self.targets_by_row = np.bincount(row_of_piece, target_counts(pieces)).astype(np.int64)
        self.inputs_by_row = np.bincount(row_of_piece, lengths(pieces)).astype(np.int64)
        self._tokens = tokens
        self._pieces = pieces[np.argsort(row_of_piece, kind="stable")]
        self._first_piece_of_row = np.concatenate([[0], np.cumsum(np.bincount(row_of_piece))])

    def __len__(self) -> int:
        return len(self.targets_by_row)

    @property
    def num_targets(self) -> int:
        return int(self.targets_by_row.sum())

    @property
    def padding_share(self) -> float:
        return 1 - int(lengths(self.spans).sum()) / (len(self) * self.block_size) if len(self) else 0.0

    def documents(self) -> Iterator[NDArray[np.int32]]:
        return (self._tokens[span["corpus"]][span["start"] : span["stop"] + 1] for span in self.spans)

    def micro_batch(self, row_numbers: Counts) -> MicroBatch:
        """With no rows it is filler: one row without targets, so that the rank still joins each collective."""
        shape = (max(len(row_numbers), 1), self.block_size)
        input_ids = np.zeros(shape, np.int64)
        next_ids = np.zeros(shape, np.int64)
        is_trained = np.zeros(shape, bool)
        position_ids = np.tile(np.arange(self.block_size, dtype=np.int64), (shape[0], 1))
        for row, number in enumerate(row_numbers):
            column = 0
            for piece in self._pieces[self._first_piece_of_row[number] : self._first_piece_of_row[number + 1]]:
                tokens = self._tokens[piece["corpus"]][piece["start"] : piece["stop"] + 1]
                end = column + len(tokens) - 1
                input_ids[row, column:end] = tokens[:-1]
                next_ids[row, column:end] = tokens[1:]
                is_trained[row, column + max(piece["first_trained"] - piece["start"], 0) : end] = True
                # Padding counts on from the last document, so a row with one document needs no mask.
                position_ids[row, column:] = np.arange(self.block_size - column)
                column = end
        return MicroBatch(input_ids, position_ids, np.flatnonzero(is_trained), next_ids[is_trained])


def best_fit_decreasing(sizes: Counts, capacity: int) -> Counts:
    """The row of each item. From the largest down, each goes where it leaves the least room."""
    row_of_item = np.zeros(len(sizes), np.int64)
    rows_by_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # sorted keys of rows_by_room that have rows
    num_rows = 0
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        index = bisect.bisect_left(rooms, size)
        if index == len(rooms):
            row, room = num_rows, capacity
            num_rows += 1
        else:
            room = rooms[index]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[index]
        row_of_item[item] = row
        if room := room - size:
            if not rows_by_room[room]:
                bisect.insort(rooms, room)
            rows_by_room[room].append(row)
    return row_of_item
