"""Splitting, packing and batching, on tokens that are their own offsets so that each can be traced."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ds_finetune.data.batches import Batches, steps_per_epoch
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import SPAN_DTYPE, lengths
from ds_finetune.data.split import split_off_held_out

TOKENS = [np.arange(10_000, dtype=np.int32)]
DOCUMENTS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 60)), min_size=1, max_size=30)


def spans_and_targets(documents):
    """Takes each document's numbers of given and trained tokens."""
    spans, targets, start = np.zeros(len(documents), SPAN_DTYPE), [], 0
    for span, (num_given, num_trained) in zip(spans, documents, strict=True):
        stop = start + num_given + num_trained
        span["start"], span["first_trained"], span["stop"] = start, start + num_given - 1, stop - 1
        targets += range(start + num_given, stop)
        span["hash"], start = start, stop
    return spans, targets


def all_targets(rows):
    return rows.micro_batch(np.arange(len(rows))).target_ids.tolist()


@given(DOCUMENTS, st.integers(4, 40), st.integers(1, 9), st.integers(1, 5), st.integers(0, 2))
def test_each_epoch_uses_every_target_exactly_once(documents, block_size, batch_size, num_shares, epoch):
    spans, targets = spans_and_targets(documents)
    rows = Rows(TOKENS, spans, block_size)
    num_steps = steps_per_epoch(len(rows), batch_size)
    batches = [Batches(rows, batch_size, seed=1).at(epoch * num_steps + step + 1) for step in range(num_steps)]
    seen = []
    for batch in batches:
        shares = [batch.share(index, num_shares) for index in range(num_shares)]
        assert sum(len(share.target_ids) for share in shares) == batch.num_targets > 0
        for share in shares:
            assert (share.input_ids.flat[share.target_positions] + 1 == share.target_ids).all()
            seen += share.target_ids.tolist()
    assert sorted(seen) == targets
    sizes = [len(batch.row_numbers) for batch in batches]
    assert min(sizes) + 1 >= max(sizes) <= batch_size


@given(DOCUMENTS, st.integers(4, 70))
def test_a_document_that_fits_is_whole_and_has_its_own_positions(documents, block_size):
    spans, _ = spans_and_targets(documents)
    rows = Rows(TOKENS, spans, block_size)
    batch = rows.micro_batch(np.arange(len(rows)))
    for span, length in zip(spans, lengths(spans), strict=True):
        if length <= block_size:
            last = batch.target_positions[batch.target_ids == span["stop"]].item()
            where = slice(last + 1 - length, last + 1)
            assert batch.input_ids.flat[where].tolist() == list(range(span["start"], span["stop"]))
            assert batch.position_ids.flat[where].tolist() == list(range(length))


@given(DOCUMENTS, st.floats(0, 0.99), st.integers(4, 40), st.integers(0, 5))
def test_the_split_loses_and_shares_no_target(documents, fraction, block_size, seed):
    spans, targets = spans_and_targets([(1, num_trained) for _, num_trained in documents])
    training, held_out = (
        Rows(TOKENS, part, block_size) for part in split_off_held_out(spans, fraction, block_size, seed)
    )
    assert training.num_targets > 0
    assert sorted(all_targets(training) + all_targets(held_out)) == targets


def test_a_single_long_text_gives_its_end():
    spans, targets = spans_and_targets([(1, 2000)])
    _, held_out = split_off_held_out(spans, None, 64, seed=0)
    assert sorted(all_targets(Rows(TOKENS, held_out, 64))) == targets[-100:]


def test_the_split_follows_the_seed_and_keeps_documents_whole():
    spans, _ = spans_and_targets([(1, 10)] * 200)
    first, again, other = (split_off_held_out(spans, None, 64, seed)[1] for seed in (1, 1, 2))
    assert lengths(first).tolist() == [10] * 10
    assert first.tolist() == again.tolist() != other.tolist()


def test_only_the_default_split_is_capped():
    spans = np.zeros(1, SPAN_DTYPE)
    spans["stop"] = 100_000_000
    assert lengths(split_off_held_out(spans, None, 1024, 0)[1]).sum() == 500_000
    assert lengths(split_off_held_out(spans, 0.05, 1024, 0)[1]).sum() == 5_000_000


def test_the_order_changes_with_the_epoch_and_the_seed():
    rows = Rows(TOKENS, spans_and_targets([(1, 400)])[0], 8)
    orders = [tuple(Batches(rows, 50, seed).at(step).row_numbers) for seed, step in [(0, 1), (0, 2), (1, 1), (0, 1)]]
    assert len(set(orders[:3])) == 3
    assert orders[3] == orders[0]


def test_real_questions_and_answers_leave_little_padding(cli, distilgpt2, outside_data):
    flags = ["--model", distilgpt2.files.name, "--train-file", outside_data / "gsm8k_test.jsonl", "--block-size", 512]
    assert cli("prepare", *flags, "--json").json["training"]["padding_share"] <= 0.03
