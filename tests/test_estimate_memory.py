"""The command, and its agreement with real allocations and published runs."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import GPT2LMHeadModel

from benchmarks import contest, published_memory
from benchmarks.allocations import peak_as_on_cuda
from benchmarks.one_launch import ROOT
from benchmarks.synthetic import gpt2_config
from ds_finetune.units import GIB


@pytest.fixture
def estimate(cli):
    return lambda flags, *more: cli("estimate-memory", *shlex.split(flags), *more)


@pytest.mark.parametrize(
    "flags",
    [
        "--model nferruz/ProtGPT2 --gpu v100-16gb --gpus 4 --host-memory 32GiB",
        "--model gpt2-large --gpu 1080ti --host-memory 32GiB",
        "--model openai-community/gpt2-xl --gpu 2080ti --gpus 2 --host-memory 48GiB",
        "--model gpt2-xl --gpu-memory 6GiB --host-memory 40GiB",
    ],
)
def test_the_machines_that_our_users_have_get_a_plan(estimate, flags):
    answer = estimate(flags, "--block-size", 1024, "--json").json
    assert answer["fits"]
    assert answer["plan"]["precision"] == "fp16"
    assert (answer["plan"]["offload"] == "none") == ("ProtGPT2" in flags)
    assert answer["gpu"]["peak_allocated_bytes"] < answer["gpu"]["required_bytes"] <= answer["gpu"]["capacity_bytes"]
    assert answer["disk"]["checkpoint_bytes"] > 8 * GIB


def test_a_refusal_says_what_is_short_and_its_advice_works(estimate):
    flags = "--model gpt2-xl --gpu t4"
    refusal = estimate(flags, "--host-memory", "8GiB", "--json")
    answer = json.loads(refusal.out)
    assert (refusal.code, answer["fits"]) == (3, False)
    assert answer["gpu"]["required_bytes"] <= answer["gpu"]["capacity_bytes"]
    (needed_gib,) = [int(remedy.split()[1]) for remedy in answer["remedies"] if "host memory" in remedy]
    assert estimate(flags, "--host-memory", f"{needed_gib}GiB").code == 0
    assert estimate(flags, "--host-memory", f"{needed_gib - 1}GiB").code == 3
    shown = estimate(flags, "--host-memory", "8GiB").out
    assert shown.startswith("No: ")
    assert all(words in shown for words in ("The host is", "GiB short", "such as gpt2-medium"))


def test_a_pin_that_does_not_fit_is_named(estimate):
    outcome = estimate("--model gpt2-xl --gpu 2080ti --host-memory 64GiB --offload none --precision fp16")
    assert outcome.code == 3
    assert "let the planner choose --offload" in outcome.out


def test_the_answer_for_people_fits_80_columns_and_its_command_gives_the_same_plan(cli, estimate, tiny_model, story):
    data = Path("my $talks.txt")
    data.write_text(story.read_text())
    machine = ["--gpu", "t4", "--host-memory", "16GiB"]
    flags = ["--model", tiny_model, "--train-file", data, "--global-batch-size", 4, *machine]
    shown = estimate("", *flags).out
    assert shown.startswith("Yes: ")
    assert all(words in shown for words in ("█", "safety margin", "CUDA context", "for 24 updates", "Others"))
    command = shlex.split(shown[shown.index("ds-finetune train") :].replace("\\\n", ""))
    assert cli(*command[1:], *machine, "--dry-run", "--json").json["plan"] == estimate("--json", *flags).json["plan"]
    assert max(map(len, estimate("--model gpt2-xl --gpu 2080ti --host-memory 64G").out.splitlines())) <= 80


def test_with_no_model_both_large_ones_are_shown(estimate):
    outcome = estimate("--gpu t4 --host-memory 24GiB")
    assert outcome.code == 0
    assert "Yes: gpt2-large" in outcome.out
    assert "No: gpt2-xl" in outcome.out


def test_the_written_config_pins_the_same_plan(estimate):
    flags = "--model gpt2-xl --gpu-memory 6GiB --host-memory 40GiB --json"
    planned = estimate(flags, "--write-config", "ds.json").json
    assert estimate(flags, "--ds", "ds.json").json == planned
    assert estimate(flags, "--ds", "ds.json", "--write-config", "ds.json").is_refusal("would replace")


def test_any_config_is_read_and_protgpt2_has_its_own_block(estimate, outside_data):
    Path("mine.json").write_text('{"model_type": "gpt2", "n_layer": 2, "n_positions": 100}')
    assert estimate("--model mine.json --json").json["block_size"] == 100
    for model in ("protgpt2", outside_data / "protgpt2-tokenizer"):
        assert estimate("--gpu a100 --host-memory 64GiB --json --model", model).json["block_size"] == 512


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu 2080tti", "Did you mean 2080ti?"),
        ("--gpu-memory 11", "such as 11GiB"),
        ("--model gpt2 --block-size 2000", "1024 positions"),
        ("--model gpt2 --attention eager", "--trainer transformers"),
        ("--measure", "No model"),
        ("--model gpt2 --gpu t4 --measure", "no GPU can be seen"),
        ("--model gpt2 --trainer transformers --zero-stage none --offload optimizer", "Without DeepSpeed"),
    ],
)
def test_bad_questions(estimate, flags, words):
    assert estimate(flags).is_refusal(words)


def test_it_needs_neither_torch_nor_the_hub():
    program = (
        "import sys; from ds_finetune.cli.main import main; main(['estimate-memory', '--model', 'nferruz/ProtGPT2']);"
        "print({'torch', 'transformers', 'huggingface_hub', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


def test_a_stock_job_has_deepspeeds_buckets_unless_its_file_says_auto(estimate):
    flags = "--trainer transformers --model gpt2 --gpu a100 --host-memory 64G --precision fp16 --json"
    assert estimate(flags, "--zero-stage", 3).json["gpu"]["terms"]["reduce_bucket"] == 2 * 5e8
    assert estimate(flags, "--ds", ROOT / "ds_configs/zero3.json").json["gpu"]["terms"]["reduce_bucket"] == 2 * 768**2
    crash = estimate("--trainer transformers --model protgpt2 --gpu v100 --zero-stage none --precision amp-fp16")
    assert crash.code == 3
    assert "amp-fp16, no DeepSpeed" in crash.out


@pytest.mark.parametrize(("attention", "block_size"), [("sdpa", 16), ("sdpa", 512), ("eager", 512)])
def test_the_stock_terms_are_those_of_the_installed_model(estimate, attention, block_size):
    config = gpt2_config("small", attn_implementation=attention)
    config.to_json_file("small.json")

    def two_updates():
        model = GPT2LMHeadModel(config).bfloat16().train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.zeros(2, block_size, dtype=torch.long)
        for _ in range(2):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    flags = f"--trainer transformers --model small.json --gpu a100 --precision bf16 --attention {attention} --json"
    gpu = estimate(flags, "--micro-batch-size", 2, "--block-size", block_size).json["gpu"]
    predicted_bytes = gpu["peak_allocated_bytes"] - gpu["terms"]["cublas_workspace"]
    assert predicted_bytes == pytest.approx(peak_as_on_cuda(two_updates).size_bytes, rel=0.02)


def test_published_runs():
    comparisons = [published_memory.compare(row) for row in published_memory.ROWS]
    for quality, (_, error) in published_memory.median_errors(comparisons, lambda row: row["quality"]).items():
        assert error <= published_memory.MEDIAN_LIMITS[quality]
    # That run computed its own loss, in 16 bits.
    assert [each.row["id"] for each in comparisons if not each.has_right_outcome] == ["colossal-xl-z3"]


@pytest.mark.slow
def test_predictions_match_the_real_engines_allocations():
    command = [sys.executable, "-m", "benchmarks.traced_memory", "--quick", "--verbose"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr + finished.stdout
    assert json.loads(finished.stdout)["num_settings"] == 8


@pytest.mark.slow
def test_measuring_runs_real_updates(estimate, tiny_model):
    measured = estimate("--measure --gpus 2 --json --model", tiny_model).json["measured"]
    assert measured["peaks"]["host_bytes"] > GIB / 2
    assert measured["update_seconds"] > 0


def test_a_limit_on_the_rounding_of_pinned_buffers_is_counted(estimate, monkeypatch):
    flags = "--model gpt2-xl --gpu t4 --host-memory 64GiB --zero-stage 2 --offload optimizer --json"
    assert estimate(flags).json["host"]["terms"]["pinned_rounding"] > GIB
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,pinned_max_round_threshold_mb:64")
    assert estimate(flags).json["host"]["terms"]["pinned_rounding"] < GIB / 64


def test_compiling_has_its_term_and_its_limits(estimate, dry_run, monkeypatch):
    flags = "--model gpt2-xl --host-memory 64GiB --compile --json"
    assert estimate(flags, "--gpu", "t4").json["host"]["terms"]["compiler"] > 0
    assert estimate(flags, "--gpu", "1080ti", "--zero-stage", 3).is_refusal("compute capability 7.0", "stage 3")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert dry_run("--compile").is_refusal("--compile needs g++")


def test_the_baseline_gets_its_fastest_plan_that_fits():
    def speed_of(plan):
        if plan.offload == "none" or plan.micro_batch_size > (4 if plan.recomputes else 1):
            raise contest.RanOutOfMemory
        return plan.micro_batch_size * (0.75 if plan.recomputes else 1)

    plan = contest.best_stock_plan(8, speed_of)
    assert (plan.zero_stage, plan.offload, plan.micro_batch_size, plan.recomputes) == (1, "optimizer", 4, True)
