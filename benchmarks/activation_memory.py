"""The activations and loss of one 1,024-token row of the 774M shape in 16 bits, ours beside stock transformers'.

    python -m benchmarks.activation_memory

It traces allocations without dropout. On both sides, the weights' gradients are dropped or left out.
"""

import json
import sys

import torch
from transformers import GPT2LMHeadModel
from transformers.initialization import no_init_weights

from benchmarks.allocations import peak_as_on_cuda
from benchmarks.synthetic import gpt2_config
from ds_finetune.models.outline import DROPOUT_KEYS
from ds_finetune.models.tuning import Tuning
from ds_finetune.training.model import PackedLanguageModel
from ds_finetune.units import MIB

MOST_RATIOS = {"kept": 0.6, "recomputed": 0.4}


def peak_bytes(model: torch.nn.Module, loss_of) -> int:
    model.bfloat16().train().apply(lambda module: [weight.detach().zero_() for weight in module.parameters(False)])
    embedding = max(model.parameters(), key=torch.numel)
    # A layer's gradient goes at once, as under ZeRO-2. The head's is held, in 16 bits or in fp32.
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    left_out = {2 * embedding.numel(), 4 * embedding.numel()}
    return peak_as_on_cuda(lambda: loss_of(model).backward(), left_out).size_bytes


def compare(shape: str, num_tokens: int, *, recomputes: bool) -> dict:
    config = gpt2_config(shape, attn_implementation="sdpa", **dict.fromkeys(DROPOUT_KEYS, 0.0))
    ids, positions = torch.zeros(1, num_tokens, dtype=torch.long), torch.arange(num_tokens)
    with no_init_weights():
        model = GPT2LMHeadModel(config)
    model.lm_head.weight = model.transformer.wte.weight
    if recomputes:
        model.gradient_checkpointing_enable()
    stock_bytes = peak_bytes(model, lambda model: model(ids, labels=ids, use_cache=False).loss)
    model = PackedLanguageModel(config.to_dict(), Tuning(), 0.0, recomputes * config.n_layer)
    # With the mask of a packed row, which the stock model is spared.
    our_bytes = peak_bytes(model, lambda model: model(ids, positions[None], positions, ids[0], is_packed=True))
    return {"our_mib": our_bytes // MIB, "stock_mib": stock_bytes // MIB, "ratio": round(our_bytes / stock_bytes, 3)}


if __name__ == "__main__":
    results = {name: compare("774M", 1024, recomputes=name == "recomputed") for name in MOST_RATIOS}
    print(json.dumps(results, indent=2))
    sys.exit(any(results[name]["ratio"] > most for name, most in MOST_RATIOS.items()))
