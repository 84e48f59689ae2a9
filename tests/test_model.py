"""Packed rows, as the model takes them."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel

from benchmarks.synthetic import gpt2_config, write_random_model
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import SPAN_DTYPE
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.training.model import PackedLanguageModel


def packed_model(folder, num_checkpointed_layers=0):
    stock = GPT2LMHeadModel.from_pretrained(folder)
    model = PackedLanguageModel(stock.config.to_dict(), Tuning(), 0.0, num_checkpointed_layers)
    model.gpt2.load_state_dict(stock.state_dict())
    return model


def one_row(documents, block_size):
    spans = np.zeros(len(documents), SPAN_DTYPE)
    spans["corpus"], spans["stop"] = range(len(documents)), [len(document) - 1 for document in documents]
    rows = Rows([np.array(document) for document in documents], spans, block_size)
    assert len(rows) == 1
    batch = rows.micro_batch(np.arange(1))
    assert batch.is_packed == (len(documents) > 1)
    return {name: torch.from_numpy(array) for name, array in asdict(batch).items()} | {"is_packed": batch.is_packed}


@pytest.mark.parametrize("num_checkpointed_layers", [0, 3])
@pytest.mark.parametrize("is_training", [True, False])
def test_changing_one_document_does_not_move_the_next(tiny_model, is_training, num_checkpointed_layers):
    model = packed_model(tiny_model, num_checkpointed_layers).train(is_training)
    outputs = []
    model.gpt2.transformer.ln_f.register_forward_hook(lambda module, args, output: outputs.append(output[0]))
    with torch.set_grad_enabled(is_training):
        for first in ([256, 1, 2, 3, 4, 256], [256, 9, 9, 9, 9, 256]):
            model(**one_row([first, [256, 5, 6, 256]], 16))
    assert not torch.equal(outputs[0][:5], outputs[1][:5])
    assert torch.equal(outputs[0][5:8], outputs[1][5:8])


@pytest.mark.parametrize("num_documents", [1, 3])
@pytest.mark.parametrize("changes", [{}, {"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}])
def test_the_loss_is_stock_transformers_whatever_the_padding(tmp_path, changes, num_documents):
    tiny_model = write_random_model(tmp_path, "tiny", initializer_range=0.3, **changes)
    documents = [[256, 1, 2, 3, 4, 256], [256, 5, 6, 256], [7, 256]][:num_documents]
    stock = GPT2LMHeadModel.from_pretrained(tiny_model)
    ids = [torch.tensor([document]) for document in documents]
    expected = sum(stock(one, labels=one).loss.item() * (one.numel() - 1) for one in ids)
    for block_size in (9, 10, 64):
        assert packed_model(tiny_model)(**one_row(documents, block_size)).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("shape", "changes"), [("774M", {}), ("1.5B", {}), ("tiny", {"n_inner": 50, "tie_word_embeddings": False})]
)
def test_the_parameter_count_is_transformers(shape, changes):
    config = gpt2_config(shape, **changes)
    with torch.device("meta"):
        assert ModelShape.from_config(config.to_dict()).num_parameters == GPT2LMHeadModel(config).num_parameters()


@pytest.mark.parametrize("documents", [[[256, 1, 2, 256]], [[256, 1, 2, 256], [256, 5, 256]]])
def test_neither_pass_reads_a_value_and_so_neither_waits_for_a_gpu(documents):
    with torch.device("meta"):  # whose tensors have none
        model = PackedLanguageModel(gpt2_config("tiny").to_dict(), Tuning(), 0.1, 1).half().train()
    inputs = {
        name: value if name == "is_packed" else value.to("meta") for name, value in one_row(documents, 16).items()
    }
    model(**inputs).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
