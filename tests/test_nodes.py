"""Several nodes: for real in network namespaces, and at 64 ranks by simulation."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ds_finetune
from ds_finetune.data.batches import Batches
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import SPAN_DTYPE
from ds_finetune.errors import Faults
from ds_finetune.planning import hardware
from ds_finetune.planning.gpus import Gpu
from ds_finetune.planning.nodes import LaunchedRanks, Node
from ds_finetune.runs.folder import RunFolder
from ds_finetune.units import GIB
from tests.hosts import two_hosts
from tests.processes import BIN, RUN, TIMEOUT_SECONDS, column, events, finish, started, wait_for

NUM_STEPS = 24
STALL_SECONDS = 30


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


@pytest.fixture
def flags(tiny_model, story):
    return ["--model", tiny_model, "--train-file", story, "--max-steps", NUM_STEPS, "--dropout", 0]


@pytest.fixture(scope="module")
def on_one_rank(tiny_model, story, tmp_path_factory):
    settings = {"model": tiny_model, "train_file": story, "max_steps": NUM_STEPS, "dropout": 0}
    result = ds_finetune.train(ds_finetune.RunConfig(**settings, output_dir=tmp_path_factory.mktemp("one")))
    return RunFolder(result.output_dir)


def check_same_losses(run, other):
    for name in ("loss", "eval_loss"):
        assert column(run, name) == pytest.approx(column(other, name), abs=1e-5)


def finish_all(commands):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(each)) for each in commands]
        return [(*process.communicate(timeout=TIMEOUT_SECONDS), process.returncode) for process in processes]


@pytest.mark.slow
def test_two_hosts_under_deepspeed_give_one_ranks_losses_on_a_plan_for_the_smaller(hosts, flags, on_one_rank):
    limits = (":", "export SLURM_MEM_PER_NODE=3000 XDG_CACHE_HOME=$PWD/unused")
    commands = [host.command("deepspeed", *flags, "--zero-stage", 3, before=limits[host.number]) for host in hosts]
    (_, first_err, first_code), (_, second_err, second_code) = finish_all(commands)
    assert (first_code, second_code) == (0, 0), first_err + second_err
    check_same_losses(RUN, on_one_rank)
    assert "4 CPU processes on 2 nodes" in first_err
    assert "Plan" not in second_err
    assert RUN.read().estimate.host.capacity_bytes == 3000 * 2**20
    assert not Path("unused/ds-finetune").exists()


@pytest.mark.slow
def test_when_a_host_is_lost_the_other_exits_in_time_and_goes_on_alone(hosts, flags, on_one_rank):
    flags = [*flags, "--zero-stage", 2, "--save-every", 2, "--stall-minutes", STALL_SECONDS / 60]
    with started(hosts[0].command("torchrun", *flags)) as lost, started(hosts[1].command("torchrun", *flags)) as left:
        wait_for(lambda: RUN.last_step() > 4, lost)
        family = [lost, *lost.children(recursive=True)]
        hosts[0].unplug()
        for process in family:
            process.kill()
        lost_at = time.monotonic()
        _, err = left.communicate(timeout=TIMEOUT_SECONDS)
    assert time.monotonic() - lost_at < STALL_SECONDS + 60  # as the manual states
    assert left.returncode != 0
    assert err.count("error: Another rank died or stalled") == 1, err
    assert (RUN.read().state, RUN.read().plan.num_ranks) == ("failed", 4)

    code, _, err = finish(["ip", "netns", "exec", hosts[1].namespace, BIN / "ds-finetune", "resume", RUN.path])
    assert code == 0, err
    assert 4 <= events("resume")[0]["step"] < NUM_STEPS
    check_same_losses(RUN, on_one_rank)


@pytest.mark.slow
def test_a_folder_that_the_nodes_do_not_share_is_caught_at_the_start(hosts, flags):
    RUN.path.mkdir()
    before = (":", f"mount -t tmpfs local {shlex.quote(str(RUN.path))}")
    (_, err, code), _ = finish_all(
        [h.command("torchrun", *flags, slots=(1, 2), before=before[h.number]) for h in hosts]
    )
    assert code != 0
    assert err.count("error: The node host1 does not share the run's folder") == 1, err
    assert not list(RUN.path.iterdir())


def test_the_plan_is_for_the_smallest_card_the_oldest_and_the_tightest_host(monkeypatch):
    new, old = Gpu("RTX 3090", "a", (8, 6), 24 * GIB, 10 * GIB), Gpu("Tesla T4", "b", (7, 5), 15 * GIB, 15 * GIB)
    monkeypatch.setattr(hardware, "detect_gpus", lambda: (new,))
    crowded = Node("crowded", 4, (old,) * 4, 2 * GIB, "free", 4)

    def find(other, faults):
        return hardware.find_hardware(ds_finetune.RunConfig(), faults, LaunchedRanks(1, 5, (other,)), to_run=True)

    found = find(crowded, faults := Faults())
    assert (found.num_ranks, found.num_nodes, found.gpu_bytes, faults.messages) == (5, 2, 10 * GIB, [])
    assert found.card.compute_capability == (7, 5)
    assert found.host_bytes / found.ranks_per_node == crowded.host_bytes / 4
    find(replace(crowded, gpus=()), faults)
    assert "4 GPUs are asked for on crowded, but 0 can be seen" in faults.messages[0]


@pytest.mark.parametrize("global_batch_size", [8, 64, 100, 512])
@pytest.mark.parametrize("model", ["gpt2-large", "gpt2-xl"])
def test_64_ranks_get_a_plan_under_which_each_target_is_used_once(cli, model, global_batch_size):
    described = ["--gpu", "v100-16gb", "--gpus", 8, "--nodes", 8, "--host-memory", "256GiB"]
    outcome = cli("estimate-memory", "--json", "--model", model, "--global-batch-size", global_batch_size, *described)
    plan = outcome.json["plan"]
    assert (outcome.json["fits"], plan["num_ranks"]) == (True, 64)
    assert ("without rows" in outcome.err) == (global_batch_size < 64)

    # Each token is its own number, so that the targets say where they came from.
    spans = np.zeros(1500, SPAN_DTYPE)
    spans["stop"] = np.cumsum(np.random.default_rng(0).integers(1, 20, len(spans)))
    spans["start"][1:] = spans["stop"][:-1]
    rows = Rows([np.arange(spans["stop"][-1] + 1, dtype=np.int32)], spans, 16)
    batches, num_shares, seen = Batches(rows, global_batch_size, 0), 64 * plan["gradient_accumulation_steps"], []
    for step in range(1, -(-len(rows) // global_batch_size) + 1):
        shares = [batches.at(step).share(index, num_shares) for index in range(num_shares)]
        assert all(1 <= len(share.input_ids) <= plan["micro_batch_size"] for share in shares)
        assert sum(len(share.target_ids) for share in shares) == batches.at(step).num_targets
        seen += [share.target_ids for share in shares]
    assert sorted(np.concatenate(seen)) == list(range(1, spans["stop"][-1] + 1))
