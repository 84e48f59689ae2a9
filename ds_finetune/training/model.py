"""The module that DeepSpeed trains: transformers' GPT-2, with our loss inside its forward pass."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.initialization import no_init_weights

from ds_finetune.models.outline import DROPOUT_KEYS
from ds_finetune.training.loss import summed_cross_entropy


class PackedLanguageModel(nn.Module):
    """Its weights are not initialised: they are streamed in once DeepSpeed has placed them."""

    def __init__(self, config: dict[str, Any], dropout: float | None, num_checkpointed_layers: int) -> None:
        super().__init__()
        dropouts = {} if dropout is None else dict.fromkeys(DROPOUT_KEYS, dropout)
        if config.get("activation_function", "gelu_new") == "gelu_new":
            # The same function in one kernel, which keeps one tensor for the backward pass instead of four.
            config = config | {"activation_function": "gelu_pytorch_tanh"}
        with no_init_weights():
            self.gpt2 = GPT2LMHeadModel(GPT2Config.from_dict(config | dropouts, attn_implementation="sdpa"))
        if config.get("tie_word_embeddings", True):
            self.gpt2.lm_head.weight = self.gpt2.transformer.wte.weight
        # The first layers, because by the time they are recomputed the others' activations are gone.
        for block in self.gpt2.transformer.h[:num_checkpointed_layers]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        target_positions: Tensor,
        target_ids: Tensor,
        gradient_scale: float = 1.0,
    ) -> Tensor:
        """The summed loss of the targets."""
        # transformers keeps packed documents apart only when there is neither a cache nor an attention mask.
        hidden = self.gpt2.transformer(input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
        hidden = hidden.flatten(0, 1).index_select(0, target_positions)
        # Read, not called: under ZeRO-3 each call is a collective, and ranks differ in their number of chunks.
        return summed_cross_entropy(hidden, self.gpt2.lm_head.weight, target_ids, gradient_scale)
