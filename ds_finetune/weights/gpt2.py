"""transformers' GPT-2, with weights that are yet to be filled in."""

from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel
from transformers.initialization import no_init_weights


def empty_gpt2(config: dict[str, Any]) -> Any:
    if config.get("activation_function", "gelu_new") == "gelu_new":
        # The same function in one kernel, which keeps one tensor for the backward pass instead of four.
        config = config | {"activation_function": "gelu_pytorch_tanh"}
    with no_init_weights():
        model = GPT2LMHeadModel(GPT2Config.from_dict(config, attn_implementation="sdpa"))
    if config.get("tie_word_embeddings", True):
        model.lm_head.weight = model.transformer.wte.weight
    return model


def last_hidden_state(model: Any, input_ids: Any, cache: Any, **inputs: Any) -> Any:
    # By position, since transformers has renamed the cache's argument.
    return model.transformer(input_ids, cache, use_cache=cache is not None, **inputs).last_hidden_state
