"""Which rows an update learns from. That depends on the data, the seed and the step, never on the plan."""

import math
from dataclasses import dataclass

import numpy as np

from ds_finetune.data.packing import MicroBatch, Rows
from ds_finetune.data.spans import Counts


@dataclass(frozen=True)
class Batch:
    """Rows over all ranks."""

    rows: Rows
    row_numbers: Counts

    @property
    def num_targets(self) -> int:
        return int(self.rows.targets_by_row[self.row_numbers].sum())

    @property
    def num_inputs(self) -> int:
        """The prompts' tokens too, but no padding."""
        return int(self.rows.inputs_by_row[self.row_numbers].sum())

    def share(self, index: int, num_shares: int) -> MicroBatch:
        return self.rows.micro_batch(self.row_numbers[index::num_shares])


def steps_per_epoch(num_rows: int, global_batch_size: int) -> int:
    return math.ceil(num_rows / global_batch_size)


class Batches:
    def __init__(self, rows: Rows, global_batch_size: int, seed: int) -> None:
        self._rows = rows
        self._seed = seed
        self._steps_per_epoch = steps_per_epoch(len(rows), global_batch_size)
        self._epoch = -1
        self._order = np.arange(0)

    def at(self, step: int) -> Batch:
        """Steps count from 1. An epoch's rows are spread evenly, so its last update is not a small one."""
        epoch, index = divmod(step - 1, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch + 1]).permutation(len(self._rows))
        return Batch(self._rows, self._order[index :: self._steps_per_epoch])
