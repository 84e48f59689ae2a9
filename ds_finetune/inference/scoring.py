"""How well a model predicts documents, counted as in training."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ds_finetune.weights.gpt2 import last_hidden_state
from ds_finetune.weights.loss import summed_cross_entropy


@torch.no_grad()
def summed_loss(model: Any, tokens: NDArray[Any], num_given: int, block_size: int) -> float:
    """Of all but the first `num_given` tokens. A long document goes on in a fresh row."""
    ids = torch.from_numpy(np.array(tokens, np.int64)).to(model.device)
    total = 0.0
    for start in range(0, len(ids) - 1, block_size):
        row = ids[start : start + block_size + 1]
        first = max(0, num_given - 1 - start)
        hidden = last_hidden_state(model, row[None, :-1], None)[0]
        total += summed_cross_entropy(hidden[first:], model.lm_head.weight, row[1:][first:]).item()
    return total
