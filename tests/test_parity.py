"""Whole runs on real DeepSpeed ranks, against the fp64 reference."""

import functools
import itertools
import shutil

import pytest

from benchmarks.one_launch import run_all
from benchmarks.parity import CLIP, SHARDINGS, TOLERANCES, Problem
from ds_finetune.runs.files import read_lines

# benchmarks/parity.py runs the 16-bit precisions on 1 and 3 ranks as well.
PRECISIONS = {1: ["fp32"], 2: list(TOLERANCES), 3: ["fp32"]}
PLANS = [
    (num_ranks, *sharding, precision)
    for num_ranks, precisions in PRECISIONS.items()
    for precision, sharding in itertools.product(precisions, SHARDINGS)
]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("parity"))


@pytest.fixture(scope="module")
def run_of(problem):
    @functools.cache
    def runs_on(num_ranks):
        plans = [plan for plan in PLANS if plan[0] == num_ranks]
        return dict(zip(plans, run_all([problem.plan_config(*plan) for plan in plans]), strict=True))

    return lambda plan: runs_on(plan[0])[plan]


def test_the_problem_is_one_where_clipping_matters(problem):
    assert min(problem.expected.grad_norms) > CLIP


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_losses_norms_and_weights_are_the_references(problem, run_of, plan):
    errors, record = problem.errors(run_of(plan)), run_of(plan).read()
    assert errors.within(TOLERANCES[record.plan.precision]), errors
    assert record.plan.gradient_accumulation_steps == 4
    # More rows than micro-batches, so that none of the four is only filler.
    assert record.data.training.num_rows > 4 * record.plan.num_ranks
    assert not any(line.get("skipped") for line in read_lines(run_of(plan).metrics_file))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
def test_compiled_layers_are_the_references_too(problem, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (run,) = run_all([problem.compiled_config("fp32")])
    assert problem.errors(run).within(TOLERANCES["fp32"]), problem.errors(run)
    assert list(tmp_path.rglob("*.so"))
