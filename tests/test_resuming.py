"""Checkpoints, and what a resume makes of them. The runs share three launches of real ranks."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.one_launch import run_all
from benchmarks.synthetic import write_random_model
from ds_finetune import RunConfig
from ds_finetune.launching import resume_rules
from ds_finetune.runs.checkpoints import steps_to_drop
from ds_finetune.runs.folder import RunFolder
from tests.processes import column, cut_back, events, is_same_run

pytestmark = pytest.mark.slow
FIXTURE = Path(__file__).with_name("fixtures") / "format_1"
STOP_STEP, NUM_STEPS = 6, 10  # an epoch has 4 updates
SAME_PLANS = {
    "stage 0": {"zero_stage": 0},
    "stage 0, fp16": {"zero_stage": 0, "precision": "fp16"},
    "stage 1, bf16": {"zero_stage": 1, "offload": "optimizer", "precision": "bf16"},
    "stage 2": {"zero_stage": 2, "offload": "none", "micro_batch_size": 2},
    "stage 3": {"zero_stage": 3, "offload": "all"},
    "stage 3, fp16": {"zero_stage": 3, "offload": "none", "precision": "fp16"},
}


def damage(checkpoint):
    with next(checkpoint.path.glob("*.safetensors")).open("r+b") as file:
        file.seek(-64, 2)
        file.write(b"\x55" * 64)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, story):
    root, found = tmp_path_factory.mktemp("resuming"), {}
    # The scale grows every fourth update, so its counters matter as well as its value.
    (root / "scale.json").write_text('{"fp16": {"initial_scale_power": 8, "loss_scale_window": 4}}')

    def new(name, **changes):
        settings = {"model": tiny_model, "train_file": story, "max_steps": NUM_STEPS, "learning_rate": 1e-3, "gpus": 2}
        settings |= {"save_every": 2, "keep_checkpoints": 9, "eval_every": 5, "output_dir": root / name}
        return RunConfig(**settings | ({"ds": root / "scale.json"} if "fp16" in name else {}) | changes)

    def resumed(name, source, step=STOP_STEP, **changes):
        return RunConfig(output_dir=cut_back(found[source], root / name, step).path, **changes)

    def launch(*configs):
        found.update((folder.path.name, folder) for folder in run_all(configs))

    larger = write_random_model(root / "larger", "tiny", n_embd=128)
    launch(
        *(new(name, **plan) for name, plan in SAME_PLANS.items()),
        new("no dropout", zero_stage=3, dropout=0),
        new("constant", lr_schedule="constant", keep_checkpoints=2),
        new("constant, short", lr_schedule="constant", max_steps=4),
        new("by the clock", model=larger, max_steps=3, save_every=None, save_minutes=1e-9, validation_fraction=0),
    )
    launch(resumed("on 3 ranks", "no dropout", 4, gpus=3, zero_stage=2, offload="optimizer"))
    damaged = resumed("damaged", "stage 2")
    damage(RunFolder(damaged.output_dir).checkpoints.at(STOP_STEP))
    launch(
        *(resumed(f"{name}, resumed", name) for name in SAME_PLANS),
        resumed("back on 2 ranks", "on 3 ranks", 8, gpus=2, zero_stage=3),
        resumed("in another precision", "stage 3, fp16", precision="fp32"),
        resumed("slower", "constant, short", 2, learning_rate=1e-4),
        resumed("only the export", "stage 2", NUM_STEPS),
        RunConfig(output_dir=shutil.copytree(found["constant, short"].path, root / "longer"), max_steps=NUM_STEPS),
        RunConfig(output_dir=shutil.copytree(FIXTURE / "run", root / "fixture"), gpus=2),
        damaged,
    )
    return found


@pytest.fixture
def stopped(runs):
    return cut_back(runs["stage 2"], "stopped", STOP_STEP)


@pytest.mark.parametrize("name", SAME_PLANS)
def test_on_the_same_plan_a_resume_is_the_undisturbed_run_bit_for_bit(runs, name):
    resumed = runs[f"{name}, resumed"]
    assert resumed.read().start.step == STOP_STEP
    assert resumed.read().schedule.steps_per_epoch == 4
    assert resumed.read().plan == runs[name].read().plan
    assert is_same_run(resumed, runs[name])
    assert len(set(column(resumed, "loss_scale"))) > ("fp16" in name)
    assert not list(resumed.path.rglob("*.partial"))


@pytest.mark.parametrize(("name", "num_ranks", "stage"), [("on 3 ranks", 3, 2), ("back on 2 ranks", 2, 3)])
def test_on_another_plan_it_agrees_to_rounding(runs, name, num_ranks, stage):
    run, undisturbed = runs[name], runs["no dropout"]
    assert (run.read().plan.num_ranks, run.read().plan.zero_stage) == (num_ranks, stage)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(run, key) == pytest.approx(column(undisturbed, key), abs=1e-5)
    weights = [load_file(each.path / "model.safetensors") for each in (run, undisturbed)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_another_precision_takes_it_up(runs):
    run = runs["in another precision"]
    assert column(run, "loss_scale")[STOP_STEP:] == [1] * (NUM_STEPS - STOP_STEP)
    assert column(run, "eval_loss") == pytest.approx(column(runs["stage 3, fp16"], "eval_loss"), abs=1e-2)


def test_a_new_rate_is_used_from_the_first_update_on(runs):
    assert column(runs["slower"], "lr") == [1e-3, 1e-3, 1e-4, 1e-4]
    assert "--learning-rate: 0.001 -> 0.0001" in events("resume", runs["slower"])[0]["message"]


def test_a_finished_run_goes_on_with_more_steps_and_one_that_lost_only_its_export_writes_it(runs):
    assert column(runs["longer"], "loss") == column(runs["constant"], "loss")
    models = [(runs[name].path / "model.safetensors").read_bytes() for name in ("longer", "constant")]
    assert models[0] == models[1]
    assert is_same_run(runs["only the export"], runs["stage 2"])


def test_flipped_bytes_are_named_set_aside_and_passed_over(runs):
    run = runs["damaged"]
    assert "step-000006 is damaged" in events("warning", run)[0]["message"]
    assert (run.checkpoints.path / "damaged-step-000006").is_dir()
    assert run.read().start.step == 5  # the best by held-out loss
    assert is_same_run(run, runs["stage 2"])


def test_a_run_of_format_1_resumes(runs):
    assert runs["fixture"].read().start.step == 3
    assert column(runs["fixture"], "loss") == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), abs=1e-5)


def test_what_is_saved_and_kept(runs):
    assert [event["step"] for event in events("save", runs["constant"])] == [2, 4, 5, 6, 8, 10]
    assert [checkpoint.step for checkpoint in runs["constant"].checkpoints.all()] == [10, 8]
    assert steps_to_drop({1: 3.0, 2: 2.0, 3: None, 4: 2.5, 5: None}, num_kept=2) == {1, 3}
    run = runs["by the clock"]
    assert [checkpoint.step for checkpoint in run.checkpoints.all()] == [3, 2, 1]
    files = list(run.checkpoints.at(3).path.iterdir())
    assert sorted(path.suffix for path in files) == [".json", ".safetensors", ".safetensors"]
    assert sum(path.stat().st_size for path in files) <= 12.2 * run.read().model.shape.num_parameters
    names = [path.name for path in run.checkpoints.path.glob("*/*.safetensors")]
    assert len(set(names)) == len(names)


def test_every_setting_has_one_rule():
    rules = [resume_rules.REFUSED, resume_rules.JUDGED_BY_TOKENS, resume_rules.APPLIED, resume_rules.NOT_KEPT]
    assert sorted(name for rule in rules for name in rule) == sorted(RunConfig.model_fields)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "gpt2"], ["--model is gpt2", "ds-finetune export"]),
        (["--global-batch-size", 4, "--seed", 1], ["--global-batch-size is 4", "--seed is 1"]),
        (["--train-file", "other.txt"], ["The data has changed", "other.txt", "ds-finetune export"]),
        (["--max-steps", 3], ["--max-steps 6 or more"]),
    ],
)
def test_what_cannot_change_is_refused_with_a_way_on(cli, stopped, flags, words):
    Path("other.txt").write_text("Something else. " * 50)
    before = stopped.record_file.read_bytes()
    assert cli("resume", stopped.path, *flags).is_refusal(*words)
    assert stopped.record_file.read_bytes() == before


def test_the_data_may_move_or_be_saved_again_or_be_gone(cli, stopped, story):
    Path("moved.txt").write_bytes(story.read_bytes().replace(b"\n", b"\r\n"))
    assert "from step 6 of 10" in cli("resume", stopped.path, "--dry-run", "--train-file", "moved.txt").err
    assert "its own copy" in cli("resume", stopped.path, "--dry-run", "--train-file", "gone.txt").err


def test_a_stored_plan_that_no_longer_fits_gives_way(cli, stopped):
    plan = cli("resume", stopped.path, "--dry-run", "--json", "--gpu-memory", "1.2MiB").json["plan"]
    assert (plan["zero_stage"], plan["offload"], plan["micro_batch_size"]) != (2, "none", 2)


def test_an_adjusted_rate_survives_the_same_command_but_not_a_new_rate(cli, stopped, tiny_model, story):
    assert cli("adjust", stopped.path, "--learning-rate", "-1").is_refusal("greater than 0")
    assert cli("adjust", stopped.path, "--learning-rate", "1e-5").code == 0
    same = ["train", "--model", tiny_model, "--train-file", story, "--output-dir", stopped.path]
    for command, rate, expected in [(same, 1e-3, 1e-5), (same, 2e-3, 2e-3), (["resume", stopped.path], 1e-3, 1e-3)]:
        schedule = cli(*command, "--learning-rate", rate, "--dry-run", "--json").json["schedule"]
        assert schedule["peak_learning_rate"] == expected


def test_a_finished_run_is_left_alone(cli, runs):
    run = runs["stage 2"]
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("[!.]*") if path.is_file()}
    outcome = cli("resume", run.path, "--learning-rate", "1", "--json")
    assert outcome.json["num_steps"] == NUM_STEPS
    assert "no effect on a finished run: --learning-rate" in outcome.err
    assert cli("adjust", run.path, "--learning-rate", "1").is_refusal("has finished")
    assert "done" in cli("stop", run.path).out
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_if_all_are_damaged_that_is_an_error_every_time(cli, stopped):
    first, second, *rest = stopped.checkpoints.all()
    manifest = first.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"adam_step": 6', '"adam_step": 7'))
    next(second.path.glob("*.safetensors")).unlink()
    for checkpoint in rest:
        damage(checkpoint)
    for _ in range(2):
        assert cli("resume", stopped.path).is_refusal("Every checkpoint is damaged", "manifest.json does not match")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("run.json", {"format_version": 2}, "format_version 2"),
        ("checkpoints/step-000006/manifest.json", {"format_version": 2}, "format_version 2"),
        (
            "checkpoints/step-000006/manifest.json",
            {"files": {"../../model.safetensors": {"size_bytes": 1, "sha256": ""}}},
            "outside its folder",
        ),
    ],
)
def test_a_newer_format_or_a_path_outside_is_refused(cli, stopped, name, change, words):
    path = stopped.path / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cli("resume", stopped.path).is_refusal(words)
    assert name == "run.json" or cli("export", path.parent, "out").is_refusal(words)


def test_a_folder_that_is_no_run(cli):
    for command in ("resume", "stop"):
        assert cli(command, "nowhere").is_refusal("not a run folder")
    assert cli("export", ".", "out").is_refusal("not a checkpoint")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_a_checkpoint_exports_even_away_from_its_run(cli, runs, precision, dtype):
    run = runs["stage 3"]
    source = run.path if precision == "fp32" else shutil.copytree(run.checkpoints.at(NUM_STEPS).path, "alone")
    assert cli("export", source, "out", "--precision", precision, "--json").json["step"] == NUM_STEPS
    expected = {name: tensor.to(dtype) for name, tensor in load_file(run.path / "model.safetensors").items()}
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained("out").dtype == dtype
    assert AutoTokenizer.from_pretrained("out").pad_token
    assert cli("export", source, "out").is_refusal("already holds")
