"""What is refused or remarked on before the model loads."""

import io
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import constants

import ds_finetune
from ds_finetune import InputError, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.launching.checked import Invocation
from ds_finetune.launching.preflight import checked_run, opened_run
from ds_finetune.runs.console import make_console

QUIET = Invocation(make_console(io.StringIO()))


@contextmanager
def opened(model, story, **settings):
    config = RunConfig(model=model, train_file=story, **settings)
    with checked_run(config, Faults(), QUIET) as run, opened_run(run, QUIET) as folder:
        yield folder


def test_all_faults_come_at_once_and_nothing_is_created(cli, tiny_model):
    Path("pairs.jsonl").write_text('{"question": "A?", "answer": ["a"]}')
    Path("ds.json").write_text('{"gradient_cliping": 1}')
    outcome = cli(
        *("train", "--model", tiny_model, "--train-file", "pairs.jsonl", "--validation-file", "gone.txt"),
        *("--learning-rate", "-1", "--epochs", "many", "--max-step", "5", "--ds", "ds.json", "--block-size", "99"),
        *("--zero-stage", "0", "--offload", "optimizer", "--activation-checkpointing", "4"),
    )
    assert outcome.is_refusal(
        *("--learning-rate is '-1'", "--epochs is 'many'", "Did you mean --max-steps?", "gradient_cliping"),
        *("gone.txt does not exist", "pairs.jsonl, line 1", "64 positions", "ZeRO stage 0", "3 layers"),
    )
    assert outcome.err.count("error: ") == 9
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--precision", "fp8"], ["'fp32', 'fp16' or 'bf16'"]),
        (["--learning-rate", "nan"], ["finite"]),
        (["--activation-checkpointing", "some"], ["none, all or a number"]),
        (["--encoding", "klingon"], ["known encoding"]),
        (["--max-steps"], ["--max-steps", "expected one argument"]),
        (["--seed", 1, "other.txt"], ["'other.txt' belongs to no flag"]),
        (["--config", "gone.toml"], ["gone.toml"]),
        (["--text-field", "a", "--prompt-field", "b"], ["Keep one kind"]),
    ],
)
def test_bad_flags(dry_run, flags, words):
    assert dry_run(*flags).is_refusal(*words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--epochs", 2, "--max-steps", 3], "--epochs has no effect"),
        (["--micro-batch-size", 16], "never filled"),
        (["--gpus", 3, "--global-batch-size", 2], "without rows"),
        (["--warmup-steps", 500], "never reaches"),
        (["--validation-fraction", 0, "--eval-every", 2], "--eval-every has no effect"),
        (["--validation-fraction", 0.0001], "too small to split"),
    ],
)
def test_no_setting_is_ignored_in_silence(dry_run, flags, words):
    outcome = dry_run(*flags)
    assert outcome.code == 0
    assert words in outcome.err


def test_half_a_request_is_not_a_demonstration(cli, tiny_model, story):
    assert cli("train", "--model", tiny_model).is_refusal("--train-file")
    assert cli("train", "--train-file", story).is_refusal("--model")
    misspelt = cli("train", "--modle", "gpt2")
    assert misspelt.is_refusal("Did you mean --model?")
    assert "demonstration" not in misspelt.err


def test_flags_win_over_the_config_file_and_that_over_defaults(dry_run):
    Path("run.toml").write_text('max-steps = 7\nlearning_rate = 0.5\nlr_schedule = "cosine"\n')
    schedule = dry_run("--config", "run.toml", "--learning-rate", "0.25").json["schedule"]
    assert (schedule["num_steps"], schedule["peak_learning_rate"], schedule["decay"]) == (7, 0.25, "cosine")
    Path("run.toml").write_text("max_step = 7\nepochs = -1\n")
    assert dry_run("--config", "run.toml").is_refusal("Did you mean max_steps?", "run.toml: epochs is -1")


def test_the_help_lists_every_setting(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--help")
    shown = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in shown for name in RunConfig.model_fields)


@pytest.mark.parametrize(
    ("file_name", "content", "words"),
    [
        ("config.json", '{"model_type": "llama"}', ["'llama'", "only GPT-2"]),
        ("config.json", '{"model_type": "gpt2", "n_layer": "many"}', ["dimension"]),
        ("config.json", "{", ["config.json cannot be read"]),
        ("config.json", None, ["no config.json"]),
        ("tokenizer.json", None, ["no tokenizer"]),
        ("tokenizer.json", "{}", ["tokenizer cannot be read"]),
        ("model.safetensors", None, ["no weights"]),
    ],
)
def test_unusable_models(cli, tiny_model, story, file_name, content, words):
    path = Path(shutil.copytree(tiny_model, "model"), file_name)
    path.unlink() if content is None else path.write_text(content)
    assert cli("train", "--model", "model", "--train-file", story).is_refusal(*words)


def test_models_that_are_nowhere(cli, story, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("train", "--model", "./gone", "--train-file", story).is_refusal("no such folder")
    assert cli("train", "--model", "never/fetched", "--train-file", story).is_refusal("HF_HUB_OFFLINE")


def test_the_api_raises_the_same_errors(tiny_model):
    with pytest.raises(InputError, match=r"gone\.txt does not exist") as caught:
        ds_finetune.train(RunConfig(model=tiny_model, train_file="gone.txt"))
    assert caught.value.exit_code == 2


def test_a_folder_with_other_files_is_not_used_unasked(dry_run, tiny_model):
    Path("mine").mkdir()
    Path("mine/run.json").write_text('{"from": "another program"}')
    assert dry_run("--output-dir", "mine").is_refusal("mine already holds", "--overwrite-output-dir")
    assert dry_run("--output-dir", "mine/run.json/below").is_refusal("is a file")
    assert dry_run("--output-dir", "mine", "--overwrite-output-dir").code == 0
    assert dry_run("--output-dir", tiny_model, "--overwrite-output-dir").is_refusal("model to start from")


def test_a_folder_is_locked_while_in_use_and_free_again_if_the_run_left_no_model(tiny_model, story):
    with (
        opened(tiny_model, story, output_dir="out"),
        pytest.raises(InputError, match="Another run"),
        opened(tiny_model, story, output_dir="out"),
    ):
        pass
    with opened(tiny_model, story, output_dir="out") as folder:
        (folder.path / "model.safetensors").touch()
    with pytest.raises(InputError, match="already holds a model"), opened(tiny_model, story, output_dir="out"):
        pass


def test_overwriting_keeps_the_old_model_until_the_new_one_is_ready_and_other_files_for_good(tiny_model, story):
    old = Path(shutil.copytree(tiny_model, "out"))
    for name in ("notes.txt", "pytorch_model.bin"):
        (old / name).write_text("old")
    with opened(tiny_model, story, output_dir="out", overwrite_output_dir=True) as folder:
        assert (old / "model.safetensors").read_bytes() == (tiny_model / "model.safetensors").read_bytes()
        folder.staged_export.mkdir()
        (folder.staged_export / "model.safetensors").write_text("new")
        folder.publish_export()
    assert [(old / name).read_text() for name in ("model.safetensors", "notes.txt")] == ["new", "old"]
    assert not (old / "pytorch_model.bin").exists()


def test_each_run_gets_a_fresh_folder_and_a_versioned_record(tiny_model, story):
    with opened(tiny_model, story) as first, opened(tiny_model, story) as second:
        assert first.path != second.path
        assert first.path.parent == Path("runs")
    record = json.loads(first.record_file.read_text())
    assert record["format_version"] == 1
    assert record["versions"]["deepspeed"].startswith("0.20.")


def test_a_disk_too_small_for_the_model(dry_run, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    outcome = dry_run()
    assert outcome.code == 3
    assert "The disk is" in outcome.err
    assert "--output-dir" in outcome.err


def test_a_run_that_cannot_fit_is_refused_with_exit_3_unless_told_to_try(dry_run, tiny_model, story):
    outcome = dry_run("--host-memory", "100MiB")
    assert (outcome.code, outcome.out) == (3, "")
    assert all(words in outcome.err for words in ("The host is", "have 1 GiB of host memory", "--ignore-estimate"))
    assert not dry_run("--host-memory", "100MiB", "--ignore-estimate").json["estimate"]["fits"]
    with pytest.raises(ds_finetune.DoesNotFitError):
        ds_finetune.train(RunConfig(model=tiny_model, train_file=story, host_memory="100MiB"))


def test_another_machine_can_be_planned_for_but_not_trained_on(cli, dry_run, tiny_model, story):
    assert dry_run("--gpu", "t4").json["plan"]["precision"] == "fp16"
    assert cli("train", "--model", tiny_model, "--train-file", story, "--gpu", "t4").is_refusal("no GPU can be seen")


def test_run_clms_flags_are_ours_by_other_names(cli, protein_model):
    for name, sequence in (("training.txt", "MKIGV"), ("validation.txt", "MSNAS")):
        Path(name).write_text(f"<|endoftext|>\n{sequence}\n")
    from_protgpt2s_card = (
        f"--model_name_or_path {protein_model} --train_file training.txt --validation_file validation.txt "
        f"--tokenizer_name {protein_model} --do_train --do_eval --output_dir output --learning_rate 1e-06"
    ).split()
    outcome = cli("train", *from_protgpt2s_card, "--dry-run", "--json")
    assert outcome.json["schedule"]["peak_learning_rate"] == 1e-6
    assert "warning" not in outcome.err
    assert "Trained   \n          MKIGV" in outcome.err
    more = "--per_device_train_batch_size 2 --gradient_accumulation_steps=3 --gpus 2 --fp16 --bf16 False "
    more += "--num_train_epochs 10 --warmup_ratio 0.5 --lr_scheduler_type cosine --max_steps -1 --logging_steps 5"
    outcome = cli("train", *from_protgpt2s_card, *more.split(), "--dry-run", "--json")
    plan, schedule = outcome.json["plan"], outcome.json["schedule"]
    assert (plan["micro_batch_size"], plan["gradient_accumulation_steps"], plan["precision"]) == (2, 3, "fp16")
    assert (schedule["num_steps"], schedule["num_warmup_steps"], schedule["decay"]) == (10, 5, "cosine")
    assert "--logging_steps has no effect" in outcome.err
    assert cli("train", *from_protgpt2s_card, "--tokenizer_name", "gpt2").is_refusal("not the model's own")


@pytest.mark.parametrize("name", ["inputs/talks.txt", "checkpoints/mine.pt", "README.md"])
def test_even_overwriting_spares_what_is_neither_a_runs_nor_a_models(dry_run, name):
    Path("project", name).parent.mkdir(parents=True)
    Path("project", name).touch()
    assert dry_run("--output-dir", "project", "--overwrite-output-dir").is_refusal("which a run would replace")


def test_a_stop_or_a_rate_that_comes_while_a_start_is_prepared_is_kept(tiny_model, story):
    with opened(tiny_model, story) as folder:
        prepared = folder.read()
        folder.change(lambda record: record.asked_to_stop().adjusted(0.5))
        folder.begin(prepared)
    assert (folder.read().stop_reason, folder.read().schedule.peak_learning_rate) == ("`ds-finetune stop`", 0.5)
