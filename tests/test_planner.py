"""Properties of the planner, over random requests."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_finetune import InputError, RunConfig
from ds_finetune.models.known import KNOWN_MODELS
from ds_finetune.models.outline import Outline
from ds_finetune.planning.cards import CARDS
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.request import Choices, Request
from ds_finetune.planning.search import AS_FAST, estimate_plan, find_plan
from ds_finetune.units import GIB

few = settings(max_examples=40)


def request_for(model="gpt2-large", card="t4", gpu_gib=15, host_gib=64, ranks=1, ds_values=None, **given):
    hardware = Hardware(
        card=CARDS.get(card),
        gpu_bytes=gpu_gib * GIB if card else None,
        host_bytes=host_gib * GIB,
        ranks_per_node=min(ranks, 8),
        num_nodes=max(1, ranks // 8),
    )
    return Request.of(RunConfig(**given), DeepSpeedFile(ds_values or {}), hardware, Outline.find(model))


requests = st.builds(
    request_for,
    model=st.sampled_from([model.short_name for model in KNOWN_MODELS]),
    card=st.sampled_from([None, "1080ti", "t4", "3090"]),
    gpu_gib=st.integers(2, 24),
    host_gib=st.integers(4, 64),
    ranks=st.sampled_from([1, 2, 3, 4, 8, 64]),
    global_batch_size=st.integers(1, 100),
    block_size=st.integers(2, 1024),
    micro_batch_size=st.none() | st.integers(1, 8),
    zero_stage=st.none() | st.integers(0, 3),
)


@few
@given(requests, st.integers(0, 8), st.integers(0, 30))
def test_more_memory_never_loses_a_fit_or_speed(request, more_gpu_gib, more_host_gib):
    hardware = request.hardware
    gpu_bytes = hardware.gpu_bytes and hardware.gpu_bytes + more_gpu_gib * GIB
    larger = replace(hardware, gpu_bytes=gpu_bytes, host_bytes=hardware.host_bytes + more_host_gib * GIB)
    before, after = find_plan(request).best, find_plan(replace(request, hardware=larger)).best
    assert not before.fits or (after.fits and after.seconds <= AS_FAST * before.seconds)


@few
@given(requests, st.data())
def test_a_larger_micro_batch_or_block_never_needs_less(request, data):
    before = data.draw(st.sampled_from(find_plan(request).considered))
    larger_batch = before.plan.model_copy(update={"micro_batch_size": before.plan.micro_batch_size + 1})
    longer_rows = replace(request, block_size=request.block_size + data.draw(st.integers(1, 200)))
    for after in (estimate_plan(request, larger_batch), estimate_plan(longer_rows, before.plan)):
        assert after.gpu.required_bytes >= before.gpu.required_bytes
        assert after.host.required_bytes >= before.host.required_bytes


@few
@given(requests)
def test_the_terms_add_up_and_the_global_batch_and_the_pins_are_kept(request):
    config = request.config
    for estimate in find_plan(request).considered:
        for budget in estimate.budgets.values():
            assert sum(budget.terms.values()) == budget.required_bytes
            assert all(size > 0 for size in budget.terms.values())
        outside = sum(estimate.gpu.terms.get(name, 0) for name in ("cuda_context", "nccl", "safety_margin"))
        assert estimate.gpu.peak_allocated_bytes + outside == estimate.gpu.required_bytes
        plan = estimate.plan
        rows_a_round = plan.micro_batch_size * plan.num_ranks
        assert 0 <= plan.gradient_accumulation_steps * rows_a_round - config.global_batch_size < rows_a_round
        assert config.micro_batch_size in (None, plan.micro_batch_size)
        assert config.zero_stage in (None, plan.zero_stage)


@pytest.mark.parametrize("gpu_gib", [4, 6, 11])
def test_the_search_finds_what_trying_every_plan_finds(gpu_gib):
    request = request_for("gpt2-medium", gpu_gib=gpu_gib, ranks=2)
    choices, found = Choices.of(request), find_plan(request).best
    plans = [
        {"zero_stage": stage, "offload": offload, "pin_memory": offload != "none", "checkpointed_layers": layers}
        | {"micro_batch_size": size, "gradient_accumulation_steps": num_rounds}
        for stage, offload in choices.shardings
        for size, num_rounds in choices.batches
        for layers in choices.checkpointed_layers
    ]
    estimates = [estimate_plan(request, found.plan.model_copy(update=plan)) for plan in plans]
    assert found.fits
    assert found.seconds <= AS_FAST * min(estimate.seconds for estimate in estimates if estimate.fits)


def test_filler_is_avoided_where_memory_allows():
    plan = find_plan(request_for("gpt2", ranks=3, global_batch_size=8)).best.plan
    assert plan.gradient_accumulation_steps * plan.num_ranks <= 8


@pytest.mark.parametrize(
    ("card", "precision"), [(None, "fp32"), ("v100-16gb", "fp16"), ("t4", "fp16"), ("a10", "bf16")]
)
def test_precision_follows_the_card(card, precision):
    assert find_plan(request_for("gpt2", card)).best.plan.precision == precision


def test_bf16_is_refused_where_it_would_be_emulated():
    with pytest.raises(InputError, match=r"7\.5.*bf16.*\n.*fp16"):
        find_plan(request_for(precision="bf16"))


def test_pinning_is_given_up_only_to_fit_the_host_and_never_against_the_file():
    pinned = {"zero_optimization.offload_optimizer.pin_memory": True}
    assert find_plan(request_for("gpt2-xl", host_gib=64)).best.plan.pin_memory
    tight = find_plan(request_for("gpt2-xl", host_gib=30, zero_stage=2, global_batch_size=1)).best
    assert (tight.fits, tight.plan.pin_memory) == (True, False)
    assert not find_plan(request_for("gpt2-xl", host_gib=30, zero_stage=2, ds_values=pinned)).best.fits


def test_buckets_are_sized_to_the_model_and_the_users_own_are_counted():
    pins = {"zero_stage": 3, "offload": "optimizer", "micro_batch_size": 1, "activation_checkpointing": "all"}
    ours = request_for(**pins)
    lean = find_plan(ours).best
    zero = ours.deepspeed_config(lean.plan)["zero_optimization"]
    for key in ("reduce_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size"):
        assert ours.shape.width**2 < zero[key] < ours.shape.num_parameters / 10
    theirs = find_plan(request_for(**pins, ds_values={"zero_optimization.sub_group_size": 10**9})).best
    assert theirs.gpu.terms["copy_back"] == pytest.approx(4 * ours.shape.num_parameters, rel=0.01)


def test_on_a_cpu_the_last_of_the_ram_is_not_spent_on_speed():
    pins = {"card": None, "ranks": 2, "zero_stage": 3, "offload": "optimizer", "block_size": 64}
    tight, ample = (find_plan(request_for(host_gib=gib, **pins)).best for gib in (23, 64))
    assert (tight.fits, tight.host.capacity_bytes) == (True, 23 * GIB)
    assert (tight.plan.micro_batch_size, ample.plan.micro_batch_size) == (1, 4)
