"""Whole runs on real DeepSpeed ranks, against the fp64 reference."""

import itertools

import pytest

from benchmarks.one_launch import run_all
from benchmarks.parity import CLIP, SHARDINGS, TOLERANCES, Problem
from ds_finetune.runs.files import read_lines

PLANS = [(*sharding, precision) for precision, sharding in itertools.product(TOLERANCES, SHARDINGS)]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("parity"))


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def runs(problem, request):
    return dict(zip(PLANS, run_all([problem.plan_config(request.param, *plan) for plan in PLANS]), strict=True))


def test_the_problem_is_one_where_clipping_matters(problem):
    assert min(problem.expected.grad_norms) > CLIP


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_losses_norms_and_weights_are_the_references(problem, runs, plan):
    errors, record = problem.errors(runs[plan]), runs[plan].read()
    assert errors.within(TOLERANCES[record.plan.precision]), errors
    assert record.plan.gradient_accumulation_steps == 4
    # More rows than micro-batches, so that none of the four is only filler.
    assert record.data.training.num_rows > 4 * record.plan.num_ranks
    assert not any(line.get("skipped") for line in read_lines(runs[plan].metrics_file))
