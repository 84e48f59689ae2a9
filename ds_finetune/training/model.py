"""The module that DeepSpeed trains: transformers' GPT-2, with our loss inside its forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_finetune.models.outline import DROPOUT_KEYS
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import LORA_SCALE, Tuning
from ds_finetune.weights.gpt2 import empty_gpt2, last_hidden_state
from ds_finetune.weights.loss import ChangedRow, chunk_logits, summed_cross_entropy


class PackedLanguageModel(nn.Module):
    """Its weights are not initialised: they are streamed in once DeepSpeed has placed them."""

    def __init__(
        self, config: dict[str, Any], tuning: Tuning, dropout: float | None, num_checkpointed_layers: int
    ) -> None:
        super().__init__()
        self.gpt2 = empty_gpt2(config | ({} if dropout is None else dict.fromkeys(DROPOUT_KEYS, dropout)))
        shape = ModelShape.from_config(config)
        trained = tuning.trained_shapes(shape)
        if tuning.lora_rank:
            _add_adapters(self.gpt2, tuning.lora_rank, [name for name in trained if ".lora_A." in name])
        self._new_token_id, self._is_tied = tuning.new_token_id, shape.tied_head
        if tuning.new_token_id is not None:
            self.new_token_change = nn.Parameter(torch.empty(shape.width))
        for name, parameter in self.parameters_by_name().items():
            parameter.requires_grad = name in trained
        # The first layers, because by the time they are recomputed the others' activations are gone.
        for block in self.gpt2.transformer.h[:num_checkpointed_layers]:
            # ZeRO-3 empties a frozen weight after each use, and the check would take that for a different tensor.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, determinism_check="none")

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """As files name them. A tied weight comes once."""
        return {
            name.removeprefix("gpt2.").replace(".base_layer", "").replace(".default", ""): parameter
            for name, parameter in self.named_parameters()
        }

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        target_positions: Tensor | None = None,
        target_ids: Tensor | None = None,
        gradient_scale: float = 1.0,
        cache: Any = None,
    ) -> Tensor:
        """The summed loss of the targets. Or, with a cache and no targets, the next token's logits."""
        # transformers keeps packed documents apart only when there is neither a cache nor an attention mask.
        if self._new_token_id is None:
            hidden, changed_row = last_hidden_state(self.gpt2, input_ids, cache, position_ids=position_ids), None
        else:
            embedded = self.gpt2.transformer.wte(input_ids)
            embedded = embedded + (input_ids == self._new_token_id)[..., None] * self.new_token_change
            hidden = last_hidden_state(self.gpt2, None, cache, position_ids=position_ids, inputs_embeds=embedded)
            del embedded
            changed_row = ChangedRow(self._new_token_id, self.new_token_change) if self._is_tied else None
        # Read, not called: under ZeRO-3 each call is a collective, and ranks differ in their number of chunks.
        head = self.gpt2.lm_head.weight
        if target_ids is None:
            return chunk_logits(hidden[:, -1], head, changed_row)
        hidden = hidden.flatten(0, 1).index_select(0, target_positions)
        return summed_cross_entropy(hidden, head, target_ids, gradient_scale, changed_row)


def _add_adapters(gpt2: nn.Module, rank: int, down_names: list[str]) -> None:
    import peft  # late, because it takes seconds

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules=[name.removesuffix(".lora_A.weight") for name in down_names],
        fan_in_fan_out=True,
        init_lora_weights=False,  # they are set with all the others
    )
    peft.inject_adapter_in_model(config, gpt2)
