"""The CPU's attention with dropout, against autograd in fp64 with the very weights that it dropped."""

import pytest
import torch

from ds_finetune.weights.attention import TILE_QUERIES, Documents

RATE, SCALE, NUM_HEADS = 0.25, 0.3, 3
SIZE = 2 * TILE_QUERIES + 11
ROWS = {
    "one document": [[SIZE], [SIZE]],
    "packed": [[TILE_QUERIES, 1, 30, SIZE - TILE_QUERIES - 31], [SIZE - 5, 5]],
}


def attend(lengths, query, key, value, seed=0):
    position_ids = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    torch.manual_seed(seed)
    return Documents(position_ids, query.dtype, is_packed=len(lengths[0]) > 1).attend(query, key, value, SCALE, RATE)


def kept_weights(lengths, seed=0):
    """With equal scores and the identity for values, the output is the weights."""
    identity = torch.eye(SIZE).expand(len(lengths), NUM_HEADS, SIZE, SIZE)
    return attend(lengths, 0 * identity, identity, identity, seed) > 0


def visible(lengths):
    return torch.stack([torch.block_diag(*(torch.ones(n, n).tril() for n in row)) for row in lengths])[:, None].bool()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
def test_output_and_gradients(lengths, dtype, tolerance):
    torch.manual_seed(1)
    *inputs, direction = (torch.randn(2, NUM_HEADS, SIZE, 8).to(dtype).requires_grad_() for _ in range(4))
    found = attend(lengths, *inputs)
    query, key, value = exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    weights = (SCALE * query @ key.mT).masked_fill(~visible(lengths), -torch.inf).softmax(-1)
    expected = (weights * kept_weights(lengths) / (1 - RATE)) @ value
    torch.testing.assert_close(
        [tensor.double() for tensor in (found, *torch.autograd.grad(found, inputs, direction))],
        [expected, *torch.autograd.grad(expected, exact, direction.double())],
        atol=tolerance,
        rtol=tolerance,
    )


def test_weights_are_dropped_at_the_rate_and_independently():
    lengths = ROWS["one document"]
    kept, is_visible = kept_weights(lengths), visible(lengths)[0, 0]
    assert kept[..., is_visible].float().mean().item() == pytest.approx(1 - RATE, abs=0.01)
    # Another seed, another row and another head.
    for other in (kept_weights(lengths, seed=1), kept.roll(1, 0), kept.roll(1, 1)):
        assert (kept & other)[..., is_visible].float().mean().item() == pytest.approx((1 - RATE) ** 2, abs=0.01)
