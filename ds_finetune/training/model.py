"""The module that DeepSpeed trains: the layers of transformers' GPT-2, with our attention and our loss."""

import operator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_finetune.models.outline import DROPOUT_KEYS
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import LORA_SCALE, Tuning
from ds_finetune.weights.attention import Documents
from ds_finetune.weights.gpt2 import empty_gpt2, last_hidden_state
from ds_finetune.weights.loss import ChangedRow, chunk_logits, summed_cross_entropy

# ZeRO-3 empties a frozen weight after each use, and the check would take that for a different tensor.
_recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


class PackedLanguageModel(nn.Module):
    """Its weights are not initialised: they are streamed in once DeepSpeed has placed them."""

    def __init__(
        self,
        config: dict[str, Any],
        tuning: Tuning,
        dropout: float | None,
        num_checkpointed_layers: int,
        *,
        compiles: bool = False,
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
        self._num_checkpointed_layers = num_checkpointed_layers
        self._after_attention = torch.compile(_after_attention) if compiles else _after_attention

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
        is_packed: bool = True,
        gradient_scale: float = 1.0,
        cache: Any = None,
    ) -> Tensor:
        """The summed loss of the targets. Or, with a cache and no targets, the next token's logits."""
        if position_ids is None or target_positions is None or target_ids is None:
            hidden = last_hidden_state(self.gpt2, None, cache, inputs_embeds=self._embed(input_ids))
            return chunk_logits(hidden[:, -1], *self._head())
        hidden = self._last_states(input_ids, position_ids, is_packed).flatten(0, 1).index_select(0, target_positions)
        head, changed_row = self._head()
        return summed_cross_entropy(hidden, head, target_ids, gradient_scale, changed_row)

    def _embed(self, input_ids: Tensor) -> Tensor:
        embedded: Tensor = self.gpt2.transformer.wte(input_ids)
        if self._new_token_id is None:
            return embedded
        return embedded + (input_ids == self._new_token_id)[..., None] * self.new_token_change

    def _head(self) -> tuple[Tensor, ChangedRow | None]:
        """Read, not called: under ZeRO-3 each call is a collective, and ranks differ in their number of chunks."""
        if self._new_token_id is None or not self._is_tied:
            return self.gpt2.lm_head.weight, None
        return self.gpt2.lm_head.weight, ChangedRow(self._new_token_id, self.new_token_change)

    def _last_states(self, input_ids: Tensor, position_ids: Tensor, is_packed: bool) -> Tensor:
        """transformers' own pass would wait for the GPU to look at the ids, and copy the mask in each layer."""
        transformer = self.gpt2.transformer
        hidden: Tensor = transformer.drop(self._embed(input_ids) + transformer.wpe(position_ids))
        documents = Documents(position_ids, hidden.dtype, is_packed=is_packed)
        for number in range(len(transformer.h)):
            # The first layers, because by the time they are recomputed the others' activations are gone.
            layer = _recomputed if number < self._num_checkpointed_layers else operator.call
            hidden = layer(self._layer, number, hidden, documents)
        return cast(Tensor, transformer.ln_f(hidden))

    def _layer(self, number: int, hidden: Tensor, documents: Documents) -> Tensor:
        config, block = self.gpt2.config, self.gpt2.transformer.h[number]
        parts = block.attn.c_attn(block.ln_1(hidden)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (config.n_head, -1)).transpose(1, 2) for part in parts)
        scale = query.shape[-1] ** -0.5 if config.scale_attn_weights else 1.0
        scale /= number + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attended = documents.attend(query, key, value, scale, config.attn_pdrop if self.training else 0.0)
        return self._after_attention(block, hidden, attended.transpose(1, 2).flatten(2))


def _after_attention(block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    """All of a layer's kernels that a compiler can fuse are here."""
    hidden = hidden + block.attn.resid_dropout(block.attn.c_proj(attended))
    return cast(Tensor, hidden + block.mlp(block.ln_2(hidden)))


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
