"""The real ranks, with spies that note what cannot be seen from outside. Each run gets probe-RANK.json."""

import gc
import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Model

from benchmarks.one_launch import work_through
from ds_finetune.training import run
from ds_finetune.weights.pretrained import PretrainedWeights

seen = {}


def spy(owner, name, before):
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        before(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapper)


def live_tensor_bytes():
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def count(key):
    seen[key] = seen.get(key, 0) + 1


def note_whole_parameters(model):
    # The engine's model comes first, and the reloaded export second.
    seen.setdefault("whole_parameters_when_built", sum(parameter.numel() for parameter in model.parameters()))


if __name__ == "__main__":
    spy(GPT2MLP, "forward", lambda mlp, *_: count("training_layer_calls") if mlp.training else None)
    spy(GPT2Model, "post_init", note_whole_parameters)
    spy(PretrainedWeights, "read", lambda *_: count("tensors_read"))
    spy(run, "reload_checked", lambda *_: seen.update(bytes_at_reload=live_tensor_bytes() - bytes_before))
    spy(deepspeed, "initialize", lambda config, **_: seen.update(deepspeed_config=config))
    for path in sys.argv[1:]:
        seen.clear()
        gc.collect()
        bytes_before = live_tensor_bytes()
        work_through([path])
        Path(path, f"probe-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
