"""Real signals, kills and failures, sent to real processes."""

import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.one_launch import ROOT
from benchmarks.synthetic import write_random_model
from ds_finetune.launching.torchrun import explain_silent_death
from ds_finetune.runs.locks import is_in_use
from ds_finetune.stopping import is_alive
from tests.processes import (
    NUM_STEPS,
    RUN,
    TIMEOUT_SECONDS,
    command,
    events,
    finish,
    is_same_run,
    learned,
    ranks_once_training,
    started,
    wait_for,
)

pytestmark = pytest.mark.slow
ENDLESS = ["--max-steps", 100_000]


@pytest.fixture
def data_flags(tiny_model, story):
    return ["--model", tiny_model, "--train-file", story]


def test_every_kind_of_stop_saves_exits_75_and_changes_nothing(cli, data_flags, undisturbed):
    same_command = command("ds-finetune", *data_flags, "--max-steps", NUM_STEPS)

    def to_every_process(process):
        for each in (process, *process.children(recursive=True)):
            each.send_signal(signal.SIGUSR1)

    stops = {
        "SIGTERM": lambda process: process.terminate(),
        "SIGINT": lambda process: process.send_signal(signal.SIGINT),
        "SIGUSR1": to_every_process,
        "`ds-finetune stop`": lambda _: cli("stop", RUN.path),
    }
    for reason, stop in stops.items():
        step = RUN.last_step()
        with started(same_command) as process:
            ranks_once_training(process, step + 2)
            family = process.children(recursive=True)
            assert cli("resume", RUN.path).is_refusal("Another run") if reason == "SIGTERM" else True
            stop(process)
            _, err = process.communicate(timeout=TIMEOUT_SECONDS)
        assert (process.returncode, RUN.read().state) == (75, "stopped"), err
        assert f"Stopped on {reason}. Step {RUN.last_step()} of" in err
        assert RUN.checkpoints.newest_step() == RUN.last_step() > step
        assert not any(map(is_alive, family))

    # With the supervisor killed, the ranks save by themselves, and the next command waits for that.
    with started(same_command) as process:
        ranks_once_training(process, RUN.last_step() + 2)
        family = process.children(recursive=True)
        process.kill()
        process.wait()  # or the block's end may find it alive, and kill its ranks too
    code, _, err = finish([same_command[0], "resume", RUN.path])
    assert code == 0, err
    assert not any(map(is_alive, family))
    assert events("resume")[-1]["step"] > events("resume")[-2]["step"]
    assert is_same_run(RUN, undisturbed)


def test_kills_and_a_stall_are_recovered_from(data_flags, undisturbed):
    flags = [*data_flags, "--max-steps", NUM_STEPS, "--save-every", 1, "--stall-minutes", 0.1]
    with started(command("ds-finetune", *flags)) as process:
        ranks = ranks_once_training(process)
        wait_for(lambda: list(RUN.checkpoints.path.glob(".*.partial/state-*")), process)
        for each in (process, *process.children(recursive=True)):
            each.kill()
        wait_for(lambda: not any(map(is_alive, ranks)))
    with started(command("ds-finetune", *flags)) as process:
        for count, number in enumerate((signal.SIGKILL, signal.SIGSTOP), start=1):
            ranks_once_training(process, RUN.last_step() + 2)[count % 2].send_signal(number)
            wait_for(lambda count=count: len(events("restart")) == count, process)
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, err
    assert "Rank 1 died of SIGKILL. Restarting from step" in err
    assert "no progress for 0.1 minutes. Restarting" in err
    assert is_same_run(RUN, undisturbed)
    assert not list(RUN.path.rglob("*.partial"))


def test_restarts_are_bounded(data_flags):
    with started(command("ds-finetune", *data_flags, *ENDLESS, "--max-restarts", 1, num_ranks=1)) as process:
        ranks_once_training(process)[0].kill()
        wait_for(lambda: events("restart"), process)
        ranks_once_training(process)[0].send_signal(signal.SIGSEGV)
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, RUN.read().state) == (1, "failed")
    assert err.count("error: Rank 0 died of SIGSEGV") == 1
    assert "restarted 1 time" in err


def test_a_kill_by_the_kernel_counts_as_a_lack_of_memory():
    Path("launcher.log").write_text("  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 7)  (SIGKILL)\n")
    assert explain_silent_death(Path("launcher.log"), was_oom_kill=True)[1] == "host_memory"
    assert explain_silent_death(Path("launcher.log"), was_oom_kill=False)[1] == "crash"


def test_a_rate_is_adjusted_a_failed_save_is_survived_and_a_second_ctrl_c_quits(cli, data_flags):
    flags = [*data_flags, *ENDLESS, "--lr-schedule", "constant", "--save-every", 3]
    with started(command("ds-finetune", *flags)) as process:
        ranks = ranks_once_training(process, 4)
        assert cli("adjust", RUN.path, "--learning-rate", "1e-6").code == 0
        latest_step = RUN.last_step() + 2  # one update may be under way
        (adjusted,) = wait_for(lambda: events("adjust"), process)
        # The second rank can no longer write its share.
        ranks[1].rlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        wait_for(lambda: len(events("warning")) > 1, process)
        ranks[1].suspend()
        process.send_signal(signal.SIGINT)
        wait_for(lambda: events("stop"), process)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 75
    assert not any(map(is_alive, ranks))
    assert "was not saved: File too large" in err
    assert RUN.checkpoints.survey().step == events("save")[-1]["step"] < events("warning")[0]["step"]
    assert adjusted["step"] <= latest_step
    assert all(
        line["lr"] == (1e-6 if line["step"] >= adjusted["step"] else 5e-5) for line in learned(RUN) if "lr" in line
    )


def test_a_terminal_that_hangs_up_stops_the_run(data_flags):
    screen, terminal = pty.openpty()
    # The tests themselves may be running under nohup.
    with_terminal = "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); os.login_tty(0); "
    with_terminal += "os.execv(sys.argv[1], sys.argv[1:])"
    arguments = [sys.executable, "-c", with_terminal, *command("ds-finetune", *data_flags, *ENDLESS, num_ranks=1)]
    with started(arguments, stdin=terminal) as process:
        os.close(terminal)
        ranks_once_training(process)
        os.close(screen)
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert (RUN.read().stop_reason, RUN.checkpoints.newest_step()) == ("SIGHUP", RUN.last_step())


def test_a_detached_run_goes_on_until_its_time_is_up(data_flags):
    code, out, err = finish(
        command("ds-finetune", *data_flags, *ENDLESS, "--max-minutes", 0.4, "--detach", num_ranks=1)
    )
    assert code == 0, err
    assert "in the background" in out
    assert is_in_use(RUN.path)
    wait_for(lambda: not is_in_use(RUN.path))
    assert (RUN.read().state, RUN.read().stop_reason) == ("stopped", "--max-minutes")
    assert RUN.checkpoints.newest_step() == RUN.last_step()


@pytest.mark.parametrize(("door", "reason"), [("deepspeed", "the death of its launcher"), ("torchrun", "SIGTERM")])
def test_terminating_an_outside_launcher_saves_and_leaves_no_rank(door, reason, data_flags):
    with started(command(door, *data_flags, *ENDLESS, "--ds", ROOT / "ds_configs/zero3.json")) as process:
        ranks_once_training(process)
        family = process.children(recursive=True)
        process.terminate()
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    wait_for(lambda: not any(map(is_alive, family)))
    assert (RUN.read().state, RUN.read().stop_reason) == ("stopped", reason)
    assert RUN.checkpoints.newest_step() == RUN.last_step()
    assert err.count("Stopped on") == 1


def test_under_an_outside_launcher_a_killed_rank_is_explained_once(data_flags):
    with started(command("deepspeed", *data_flags, *ENDLESS)) as process:
        ranks_once_training(process)[1].kill()
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert err.count("error: ") == err.count("Another rank died") == 1
    assert RUN.read().state == "failed"


@pytest.mark.parametrize("door", ["ds-finetune", "torchrun"])
def test_a_real_allocation_failure_leads_to_a_leaner_plan(door, story):
    # The MLP's activations of 8 such rows take 2.5 GiB.
    model = write_random_model(Path("long"), "tiny", n_positions=1024, n_inner=16384, n_layer=2)
    Path("long.txt").write_text(story.read_text() * 5)
    flags = ["--model", model, "--train-file", "long.txt", "--max-steps", 1, "--micro-batch-size", 8]
    flags += ["--activation-checkpointing", "none", "--validation-fraction", 0, "--global-batch-size", 8]
    limited = ["/bin/sh", "-c", 'ulimit -d 1800000; exec "$@"', "sh", *command(door, *flags, num_ranks=1)]
    code, _, err = finish(limited, stdin=subprocess.DEVNULL)
    assert "The host ran out of memory." in err
    if door == "torchrun":
        assert "Run it again with: --zero-stage" in err
        assert RUN.read().state == "failed"
    else:
        assert code == 0, err
        assert "on a leaner plan with the same global batch" in err
        plan = RUN.read().plan
        assert plan.micro_batch_size < 8 <= plan.micro_batch_size * plan.gradient_accumulation_steps
