"""Many whole runs in one launch of two real ranks, and what each must show."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

from benchmarks.one_launch import ROOT, run_all
from benchmarks.parity import TOLERANCES, Problem
from benchmarks.synthetic import END_ID, byte_tokenizer, write_random_model
from ds_finetune import TrainingError
from ds_finetune.runs.files import read_lines
from ds_finetune.weights.export import reload_checked
from tests.processes import column

ZERO2, ZERO3 = (ROOT / "ds_configs" / name for name in ("zero2.json", "zero3.json"))
ANSWERS = {"Sky?": "Blue.", "Grass?": "Green.", "Snow?": "White, mostly."}


def write_model_variants(source, folder):
    weights = load_file(source / "model.safetensors")

    def copy(name):
        target = shutil.copytree(source, folder / name)
        (target / "model.safetensors").unlink()
        return target

    # As ProtGPT2 and the first GPT-2 files are: a pickle, mask buffers, a stored head and no tokenizer config.
    old = copy("old")
    (old / "tokenizer.json").unlink()
    byte_tokenizer().model.save(str(old))
    (old / "vocab.json").write_text(json.dumps(byte_tokenizer().get_vocab()))
    stored = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    torch.save(
        stored | {"h.0.attn.bias": torch.ones(4), "lm_head.weight": stored["wte.weight"]}, old / "pytorch_model.bin"
    )
    GPT2LMHeadModel.from_pretrained(source).save_pretrained(copy("sharded"), max_shard_size="40KB")
    write_random_model(folder / "untied", "tiny", tie_word_embeddings=False)
    last_gain = "transformer.ln_f.weight"
    save_file(weights | {last_gain: weights[last_gain] * torch.nan}, copy("nan") / "model.safetensors")


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def runs(problem, story):
    folder = problem.folder
    write_model_variants(problem.model, folder)

    def file(name, content):
        (folder / name).write_text(content)
        return folder / name

    def fp16(name, **values):
        return {"ds": file(f"{name}.json", json.dumps({"fp16": {"enabled": True, **values}}))}

    def only(path):
        return {"train_file": path, "validation_file": None, "validation_fraction": 0, "eval_every": None}

    answers = "\n".join(json.dumps({"question": q, "answer": a}) for q, a in ANSWERS.items())
    unequal = only(file("unequal.txt", "a<|endoftext|>" + "b" * 29)) | {"block_size": 30, "global_batch_size": 2}
    epochs = only(story) | {"max_steps": None, "epochs": 2, "global_batch_size": 25, "block_size": 48}
    untrained = {"learning_rate": 1e-30, "max_steps": 1, "warmup_steps": 0, "weight_decay": 0} | only(story)
    dropout = {"dropout": 0.3, "max_steps": 1, "micro_batch_size": 6}
    cases = {
        "zero2": {"ds": ZERO2},
        "zero3": {"ds": ZERO3},
        "answers": only(file("answers.jsonl", answers))
        | {"ds": ZERO3, "max_steps": 60, "learning_rate": 0.02, "adam_epsilon": 1e-8},
        "unequal on two ranks": unequal,
        "unequal in one row": unequal | {"block_size": 32},
        "five rows": only(file("five.txt", "x" * 150)) | {"ds": ZERO3, "micro_batch_size": 2, "global_batch_size": 5},
        "epochs": epochs | {"ds": ZERO3, "micro_batch_size": 5},
        "epochs on another plan": epochs | {"zero_stage": 1, "micro_batch_size": 13},
        "dropout": dropout | {"ds": ZERO3},
        "dropout, recomputed": dropout | {"ds": ZERO3, "activation_checkpointing": 2},
        "overflow": fp16("overflow", initial_scale_power=26),
        "growth": fp16("growth", initial_scale_power=8, loss_scale_window=1) | {"zero_stage": 3},
        "always overflows": fp16("static", loss_scale=2**30),
        "nan": {"model": folder / "nan", "max_steps": 50},
        "nan, plain": {"model": folder / "nan", "max_steps": 1, "zero_stage": 0},
        "diverges": {"learning_rate": 1e6, "precision": "fp16", "max_steps": 50},
        "diverges later": only(story)
        | {"learning_rate": 3e4, "warmup_steps": 10_000, "precision": "fp16", "max_steps": 50, "save_every": 1},
        "old": untrained | {"model": folder / "old", "ds": ZERO3, "precision": "bf16"},
        "sharded": untrained | {"model": folder / "sharded", "precision": "fp16"},
        "untied": untrained | {"model": folder / "untied", "ds": ZERO3},
    }
    configs = [problem.config(f"run of {name}", gpus=2, **changes) for name, changes in cases.items()]
    return dict(zip(cases, run_all(configs, "tests.probed_ranks"), strict=True))


def probe(run, rank=0):
    return json.loads((run.path / f"probe-{rank}.json").read_text())


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_the_shipped_files_train_as_the_reference_does(problem, runs, name):
    assert problem.errors(runs[name]).within(TOLERANCES["fp32"])
    zero = probe(runs[name])["deepspeed_config"]["zero_optimization"]
    assert (zero["stage"], zero["offload_optimizer"]["device"]) == (int(name[-1]), "cpu")


def test_metrics_have_each_update_once_and_the_held_out_loss_at_0_intervals_and_the_end(runs):
    lines = read_lines(runs["zero3"].metrics_file)
    assert [(line["step"], "eval_loss" in line) for line in lines] == [
        *[(0, True), (1, False), (2, False), (2, True), (3, False), (4, False), (4, True)]
    ]
    assert column(runs["zero3"], "lr") == pytest.approx([1.5e-3, 3e-3, 3e-3, 1.5e-3])
    assert min(column(runs["zero3"], "seconds")) > 0


def test_each_update_says_how_hard_the_machine_worked(runs):
    for line in read_lines(runs["zero3"].metrics_file)[1:3]:
        assert line["tokens_per_second"] == line["tokens"] / line["seconds"]
        assert 0 < line["data_wait_seconds"] < line["seconds"]
        assert 0 < line["mfu"] < 1
        assert 2**29 < line["host_memory_bytes"] <= runs["zero3"].read().measured.host_bytes * 1.05
        assert (line["gpu_utilization"], line["gpu_memory_bytes"], line["loss_scale"]) == (None, None, 1)


def test_stock_transformers_loads_the_export_with_its_added_token(runs):
    path = runs["zero3"].path
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "lm_head.weight" not in load_file(path / "model.safetensors")
    assert len(model.lm_head.weight) == len(tokenizer) == END_ID + 2
    assert tokenizer("<sep>").input_ids == [END_ID + 1]
    assert tokenizer(["a", "ab"], padding=True).attention_mask == [[1, 0], [1, 1]]
    assert model.config.resid_pdrop == 0.1  # --dropout is for the run alone
    assert runs["zero3"].read().state == "done"


def test_the_export_has_normal_file_modes(runs):
    os.umask(umask := os.umask(0))
    for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "run.json"):
        assert stat.S_IMODE((runs["zero3"].path / name).stat().st_mode) == 0o666 & ~umask


def test_the_model_learns_to_answer_and_to_stop(runs):
    path = runs["answers"].path
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    for question, answer in ANSWERS.items():
        ids = model.generate(**tokenizer(f"{question}<sep>", return_tensors="pt"), max_new_tokens=30)
        assert tokenizer.decode(ids[0]) == f"{question}<sep>{answer}<|endoftext|>"


def test_rows_of_2_and_30_targets_weigh_the_same_apart_as_together_beside_a_rank_of_filler(runs):
    apart, together = runs["unequal on two ranks"], runs["unequal in one row"]
    assert [run.read().data.training.num_rows for run in (apart, together)] == [2, 1]
    for key in ("tokens", "loss", "grad_norm"):
        assert column(apart, key) == pytest.approx(column(together, key), rel=1e-5)


def test_five_rows_on_two_ranks_in_micro_batches_of_two_finish(runs):
    record = runs["five rows"].read()
    assert (record.state, record.data.training.num_rows, record.plan.gradient_accumulation_steps) == ("done", 5, 2)
    assert column(runs["five rows"], "tokens") == [151] * 4


def test_an_epochs_tokens_add_up_to_every_byte_and_the_end_token(runs, story):
    tokens = column(runs["epochs"], "tokens")
    assert len(tokens) == 4
    assert sum(tokens[:2]) == sum(tokens[2:]) == story.stat().st_size + 1


def test_the_plan_does_not_change_which_rows_an_update_takes(runs):
    for key in ("tokens", "loss", "grad_norm"):
        assert column(runs["epochs"], key) == pytest.approx(column(runs["epochs on another plan"], key), rel=1e-5)


def test_dropout_is_on_in_updates_only_and_checkpointed_layers_run_twice_with_the_same_masks(runs):
    plain, dropout, recomputed = (runs[name] for name in ("zero3", "dropout", "dropout, recomputed"))
    assert column(dropout, "eval_loss")[0] == pytest.approx(column(plain, "eval_loss")[0], abs=1e-6)
    assert column(dropout, "grad_norm")[0] != pytest.approx(column(plain, "grad_norm")[0], rel=1e-3)
    assert column(recomputed, "grad_norm") == pytest.approx(column(dropout, "grad_norm"), rel=1e-6)
    num_micro_steps, num_layers = 2, 3
    assert probe(dropout)["training_layer_calls"] == num_micro_steps * num_layers
    assert probe(recomputed)["training_layer_calls"] == num_micro_steps * (num_layers + 2)


def test_an_update_that_overflows_is_tried_again_and_nothing_is_lost(problem, runs):
    run = runs["overflow"]
    assert column(run, "loss_scale")[0] == 2 ** (26 - column(run, "retries")[0]) < 2**26
    assert problem.errors(run).within(TOLERANCES["fp16"])


def test_an_update_on_which_the_scale_grows_is_not_halved(problem, runs):
    assert column(runs["growth"], "loss_scale")[-1] > 2**8
    assert problem.errors(runs["growth"]).within(TOLERANCES["fp16"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("always overflows", ["gradient is not finite", "4 skipped updates", "--precision bf16"]),
        ("nan", ["loss is not finite", "step 5", "weights are sound"]),
        ("nan, plain", ["loss is not finite", "1 skipped update"]),
        ("diverges", ["not finite", "Lower --learning-rate"]),
    ],
)
def test_a_run_that_cannot_learn_fails_with_advice_and_leaves_no_model(runs, name, words):
    record = runs[name].read()
    assert record.state == "failed"
    assert all(word in record.error for word in words), record.error
    assert column(runs[name], "skipped")[-1]
    assert column(runs[name], "grad_norm")[-1] is None
    assert not list(runs[name].path.glob("*.safetensors"))


def test_weights_that_have_diverged_do_not_push_the_last_good_checkpoint_out(runs):
    run = runs["diverges later"]
    assert run.read().state == "failed"
    (diverged,) = run.checkpoints.path.glob("diverged-step-*")
    first_bad_step = next(line["step"] for line in read_lines(run.metrics_file) if line.get("loss", 0) is None)
    assert diverged.name.endswith(f"{first_bad_step - 1:06}")
    assert run.checkpoints.survey().step == first_bad_step - 2


@pytest.mark.parametrize(("name", "source"), [("old", "model"), ("sharded", "model"), ("untied", "untied")])
def test_weights_in_any_layout_come_through_unrounded(problem, runs, name, source):
    expected, found = (load_file(path / "model.safetensors") for path in (problem.folder / source, runs[name].path))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-20)


def test_under_zero_3_no_rank_builds_the_whole_model_and_only_one_reads_it(runs):
    first, second = (probe(runs["zero3"], rank) for rank in (0, 1))
    assert first["whole_parameters_when_built"] == second["whole_parameters_when_built"] == 0
    assert probe(runs["zero2"])["whole_parameters_when_built"] == runs["zero2"].read().model.shape.num_parameters
    assert first["tensors_read"] > 0
    assert "tensors_read" not in second


def test_the_engines_memory_is_freed_before_the_export_is_reloaded(runs):
    left = {name: probe(run)["bytes_at_reload"] for name, run in runs.items() if run.read().state == "done"}
    assert max(left.values()) < 1000, left


def test_the_check_notices_an_export_that_differs_from_what_was_trained(runs):
    with pytest.raises(TrainingError, match="not the ones that were trained"):
        reload_checked(runs["zero3"].path, checksums={})
    copy = Path(shutil.copytree(runs["zero3"].path, "copy"))
    weights = load_file(copy / "model.safetensors")
    del weights["transformer.wpe.weight"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(TrainingError, match=r"missing keys.*wpe"):
        reload_checked(copy, checksums={})
