"""The generated script: as text, and on the real Slurm that scripts/with-slurm starts."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks.one_launch import ROOT
from ds_finetune.launching.slurm_request import parse_minutes
from ds_finetune.launching.threads import threads_per_rank
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from tests.processes import NUM_STEPS, column, events, wait_for

AWKWARD = 'it\'s "$HOME" $$ ${local_rank} `touch x` 100%j \\ é'
PROMPT = "-a 'b' $$ $(touch x)\r\n#SBATCH --hold\n\x1b\\"


@pytest.fixture
def slurm(cli, tiny_model, story):
    return lambda *flags: cli("slurm", "--model", tiny_model, "--train-file", story, *flags)


@pytest.fixture
def no_cluster(monkeypatch, tmp_path):
    """So that no test asks a real one."""
    monkeypatch.setenv("PATH", str(tmp_path))


def sbatch_options(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE))


@pytest.mark.usefixtures("no_cluster")
class TestTheScript:
    def test_its_requests_come_from_the_estimate(self, slurm, cli, tiny_model):
        described = ["--gpu", "v100-16gb", "--gpus", 2, "--nodes", 2]
        estimate = cli("estimate-memory", "--json", "--model", tiny_model, "--host-memory", "64GiB", *described).json
        short, long = (
            sbatch_options(slurm(*described, "--max-steps", steps, "--partition", "gpu", "--account", "lab").out)
            for steps in (10, 100_000)
        )
        assert (short["nodes"], short["gres"], short["partition"], short["account"]) == ("2", "gpu:2", "gpu", "lab")
        assert 1 < int(short["mem"].removesuffix("M")) * 2**20 / estimate["host"]["required_bytes"] < 1.5
        assert parse_minutes(short["time"]) < parse_minutes(long["time"])
        assert not Path("runs").exists()

    def test_further_options_are_passed_on_and_an_unchosen_card_is_pointed_out(self, slurm):
        outcome = slurm("--gpu", "t4", "--sbatch=--mem-per-cpu=4G", "--sbatch=--comment=a b")
        options = sbatch_options(outcome.out)
        assert (options.get("mem"), options["mem-per-cpu"], options["comment"]) == (None, "4G", '"a b"')
        assert "takes any card" in outcome.err
        assert "warning:" not in slurm("--gpu", "t4", "--sbatch=--gres=gpu:t4:1").err

    def test_a_long_run_is_cut_into_jobs(self, slurm):
        outcome = slurm("--max-steps", 10**9)
        assert sbatch_options(outcome.out)["time"] == "24:00:00"
        assert "such jobs" in outcome.err
        assert "asks for none" in outcome.err

    def test_text_stays_text(self, slurm):
        script = slurm("--output-dir", AWKWARD + "\n", f"--sample-prompt={PROMPT}", "--setup", "echo set up").out
        assert "hold" not in sbatch_options(script)
        assert script.replace("\n", "").isprintable()
        beginning = script.partition("\nstate()")[0] + '\nprintf "%s\\0" "${flags[@]}"'
        words = subprocess.check_output(["/bin/bash", "-c", beginning]).decode().split("\0")
        assert words[0].startswith("set up\n")
        assert f"--sample-prompt={PROMPT}" in words
        assert words[-2] == f"{Path.cwd() / AWKWARD}\n"

    def test_bad_requests_are_refused_together(self, slurm):
        flags = ["--overwrite-output-dir", "--partition", "a b", "--time", "soon", "--sbatch", "qos\n", "--epochs", 0]
        assert slurm(*flags).is_refusal("--overwrite-output-dir", "--partition", "--time", "--sbatch", "--epochs")
        assert slurm("--sbatch=-N2", "--sbatch=--time=5").is_refusal("our own --nodes", "our own --time")
        assert slurm("--time", 1).is_refusal("before it had trained")
        assert slurm("--submit").is_refusal("no sbatch")
        assert slurm("--gpu", "t4", "--host-memory", "100MiB").code == 3

    def test_the_example_is_what_is_generated(self, slurm):
        generated = slurm("--gpu", "v100-16gb", "--gpus", 4, "--nodes", 2).out
        example = (ROOT / "launch/slurm_example.sbatch").read_text()
        assert example.partition("\nstate()")[2] == generated.partition("\nstate()")[2] != ""


def test_slurms_ways_to_write_a_time():
    minutes = {"90": 90, "2:30": 3, "1:30:00": 90, "2-3": 3060, "1-0:30": 1470, "1-00:00:01": 1441, "infinite": None}
    assert {text: parse_minutes(text) for text in minutes} == minutes


@pytest.mark.usefixtures("distilgpt2")
@pytest.mark.slow
def test_after_prepare_a_hub_model_needs_no_connection(cli, story):
    assert cli("prepare", "--model", "distilgpt2", "--train-file", story).code == 0
    fetch = "from ds_finetune.models.base import Pretrained; assert Pretrained.open('distilgpt2').files.weight_files()"
    subprocess.run([sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)


def job_field(job_id, name):
    return re.search(rf"\b{name}=(\S*)", subprocess.check_output(["scontrol", "show", "job", job_id], text=True))[1]


def state_at_end(job_id):
    # A job that is being requeued passes through the state that its last start ended in.
    wait_for(lambda: not subprocess.check_output(["squeue", "--noheader", "--jobs", job_id]))
    return job_field(job_id, "JobState"), job_field(job_id, "Restarts")


@contextmanager
def held_in_training(job_id, run):
    """One rank is paused, so that the run cannot end before Slurm gets round to it."""
    wait_for(lambda: run.last_step() > 2 or job_field(job_id, "JobState") == "FAILED")
    assert run.last_step(), Path(f"slurm-{job_id}.out").read_text()
    (rank,) = (
        process
        for process in psutil.process_iter(["environ"])
        if {"SLURM_JOB_ID": job_id, "SLURM_CONF": os.environ["SLURM_CONF"], "RANK": "1"}.items()
        <= (process.info["environ"] or {}).items()
    )
    rank.suspend()
    try:
        yield
    finally:
        rank.resume()


@pytest.mark.slow
@pytest.mark.skipif("DS_FINETUNE_TEST_SLURM" not in os.environ, reason="needs root and Slurm: use scripts/with-slurm")
class TestOnARealSlurm:
    @pytest.fixture
    def submit(self, slurm):
        def submit(*flags):
            flags = ["--output-dir", AWKWARD, "--max-steps", NUM_STEPS, f"--sample-prompt={PROMPT}", *flags]
            job_id = slurm("--submit", "--json", "--sample-every", NUM_STEPS, *flags).json["job_id"]
            return job_id, RunFolder(Path(AWKWARD))

        yield submit
        subprocess.run(["scancel", "--me"], check=True)

    def check_finished(self, job_id, run, undisturbed):
        assert state_at_end(job_id) == ("COMPLETED", "1"), Path(f"slurm-{job_id}.out").read_text()
        assert run.read().state == "done"
        (resume,) = events("resume", run)
        assert f"Step {resume['step']} of {NUM_STEPS} is saved" in Path(f"slurm-{job_id}.out").read_text()
        assert column(run, "loss") == column(undisturbed, "loss")
        assert {sample["prompt"] for sample in read_lines(run.samples_file)} == {PROMPT}
        assert not Path("x").exists()

    def test_the_warning_of_the_time_limit_saves_and_requeues(self, submit, undisturbed):
        job_id, run = submit("--gpus", 2)
        with held_in_training(job_id, run):
            subprocess.run(["scontrol", "update", f"JobId={job_id}", "TimeLimit=1"], check=True)
            wait_for(lambda: run.read().stop_reason)
            subprocess.run(["scontrol", "update", f"JobId={job_id}", "TimeLimit=30"], check=True)
        self.check_finished(job_id, run, undisturbed)

    def test_a_job_of_two_nodes_that_is_pre_empted_saves_and_requeues(self, submit, undisturbed):
        # As many threads as the undisturbed run has, since their number decides the order of sums.
        job_id, run = submit("--nodes", 2, "--setup", f"export OMP_NUM_THREADS={threads_per_rank(2)}")
        with held_in_training(job_id, run):
            subprocess.run(["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true"], check=True)
            wait_for(lambda: job_field(job_id, "PreemptTime") != "None")
        self.check_finished(job_id, run, undisturbed)
        assert run.read().plan.num_nodes == 2

    def test_a_cancelled_job_is_not_requeued(self, submit):
        job_id, run = submit("--max-steps", 10**8)
        assert job_field(job_id, "TimeLimit") == "02:00:00"  # the partition's
        wait_for(lambda: run.last_step() > 2)
        subprocess.run(["scancel", job_id], check=True)
        assert state_at_end(job_id) == ("CANCELLED", "0")
        assert (run.read().state, run.checkpoints.newest_step()) == ("stopped", run.last_step())

    def test_a_failed_run_is_not_requeued(self, submit):
        job_id, run = submit("--learning-rate", 1e30, "--max-grad-norm", 0)
        assert state_at_end(job_id) == ("FAILED", "0")
        assert run.read().state == "failed"

    def test_slurms_refusal_is_passed_on(self, slurm):
        assert slurm("--submit", "--partition", "nowhere").is_refusal("Slurm refused", "nowhere")
