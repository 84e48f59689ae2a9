import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from ds_finetune.weights.loss import CHUNK_POSITIONS, ChangedRow, summed_cross_entropy

GPT2_VOCABULARY = 50257


def inputs(num_positions, vocab_size, dtype):
    torch.manual_seed(0)
    hidden, head = torch.randn(num_positions, 8), 0.3 * torch.randn(vocab_size, 8)
    return (
        hidden.to(dtype).requires_grad_(),
        head.to(dtype).requires_grad_(),
        torch.randint(vocab_size, (num_positions,)),
    )


def exact(hidden, head, target_ids):
    hidden, head = (tensor.detach().double().requires_grad_() for tensor in (hidden, head))
    loss = cross_entropy(hidden @ head.T, target_ids, reduction="sum")
    return loss, torch.autograd.grad(loss, (hidden, head))


def relative_error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("announced_scale", [0.25, 3.0])
@pytest.mark.parametrize("num_positions", [1, CHUNK_POSITIONS, 2 * CHUNK_POSITIONS + 5])
def test_loss_and_gradients_are_those_of_full_logits(num_positions, announced_scale):
    hidden, head, target_ids = inputs(num_positions, 301, torch.float32)
    expected_loss, expected_gradients = exact(hidden, head, target_ids)
    loss = summed_cross_entropy(hidden, head, target_ids, announced_scale)
    assert relative_error(loss, expected_loss) < 1e-6
    for found, expected in zip(torch.autograd.grad(0.25 * loss, (hidden, head)), expected_gradients, strict=True):
        assert relative_error(found, 0.25 * expected) < 1e-6
    with torch.no_grad():
        assert summed_cross_entropy(hidden, head, target_ids, 1.0) == loss


def test_filler_has_no_loss_but_still_gives_gradients():
    hidden, head, target_ids = inputs(0, 301, torch.float32)
    loss = summed_cross_entropy(hidden, head, target_ids, 1.0)
    loss.backward()
    assert loss == 0
    assert torch.equal(head.grad, torch.zeros_like(head))


def test_fp16_keeps_small_probabilities_with_the_full_vocabulary_and_a_large_divisor():
    hidden, head, target_ids = inputs(CHUNK_POSITIONS + 44, GPT2_VOCABULARY, torch.float16)
    scale = 2**16 / 16_384
    (summed_cross_entropy(hidden, head, target_ids, scale) * scale).backward()
    _, (expected_hidden, expected_head) = exact(hidden, head, target_ids)
    # These rows' gradients come from probabilities of about 2e-5 alone.
    never_target = ~torch.isin(torch.arange(GPT2_VOCABULARY), target_ids)
    assert relative_error(head.grad[never_target], scale * expected_head[never_target]) < 2e-3
    assert relative_error(hidden.grad, scale * expected_hidden) < 2e-3


def test_a_lower_scale_cures_an_fp16_overflow_of_the_heads_gradient():
    hidden = torch.full((2 * CHUNK_POSITIONS, 8), 300.0, dtype=torch.float16, requires_grad=True)
    head = torch.zeros(301, 8, dtype=torch.float16, requires_grad=True)

    def is_finite(scale):
        loss = summed_cross_entropy(hidden, head, torch.zeros(len(hidden), dtype=torch.long), scale)
        return torch.autograd.grad(loss * scale, head)[0].isfinite().all()

    assert not is_finite(1.0)
    assert is_finite(1 / 16)


def test_no_tensor_holds_more_than_one_chunk_of_logits():
    sizes = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel())
            return result

    hidden, head, target_ids = inputs(4 * CHUNK_POSITIONS, 1000, torch.float32)
    with Recording():
        summed_cross_entropy(hidden, head, target_ids, 1.0).backward()
    assert max(sizes) == CHUNK_POSITIONS * 1024  # padded


def test_a_changed_row_of_a_frozen_head_gets_autograds_gradients():
    torch.manual_seed(0)
    hidden, change = torch.randn(300, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    head, target_ids = torch.randn(20, 8), torch.randint(20, (300,))
    ours = summed_cross_entropy(hidden, head, target_ids, 1.0, ChangedRow(19, change))
    stock = torch.nn.functional.cross_entropy(
        hidden @ torch.cat([head[:19], head[19:] + change]).T, target_ids, reduction="sum"
    )
    found, expected = ((loss, *torch.autograd.grad(loss, (hidden, change))) for loss in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
