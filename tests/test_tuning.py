"""LoRA, frozen weights and samples during training, under every stage. The runs share two launches of two ranks."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.one_launch import run_all
from benchmarks.parity import BLOCK_SIZE, CLIP, DECAY, EPSILON, RATES, Problem
from benchmarks.reference import Reference
from ds_finetune import RunConfig
from ds_finetune.runs.files import read_lines
from tests.processes import column, cut_back, is_same_run

pytestmark = pytest.mark.slow
TUNINGS = {
    "lora": {"lora_rank": 3},
    "frozen": {"freeze_layers": 2, "freeze_embeddings": True},
}
PLANS = {
    "0": {"zero_stage": 0},
    "1": {"zero_stage": 1, "offload": "optimizer", "activation_checkpointing": 1},
    "2": {"zero_stage": 2, "offload": "none", "activation_checkpointing": "all"},
    "3": {"zero_stage": 3, "offload": "all", "activation_checkpointing": "all"},
    "3, fp16": {"zero_stage": 3, "offload": "none", "precision": "fp16"},
}
SAMPLING = {"sample_prompt": ["abc", "h"], "sample_every": 2}
EMBEDDING = "transformer.wte.weight"


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return Problem(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(scope="module")
def runs(problem):
    cases = {f"{name} {plan}": TUNINGS[name] | PLANS[plan] for name in TUNINGS for plan in PLANS}
    cases["layers"] = {"freeze_layers": 2, **PLANS["3"]}
    for plan in ("1", "3"):
        cases[f"silent {plan}"] = {"dropout": 0.2, **PLANS[plan]}
        cases[f"sampling {plan}"] = cases[f"silent {plan}"] | SAMPLING
    cases["lora 3"] |= SAMPLING
    configs = [problem.config(name, gpus=2, micro_batch_size=6, save_every=2, **each) for name, each in cases.items()]
    found = dict(zip(cases, run_all(configs), strict=True))
    resumed = {f"{name}, resumed": found[name] for name in ("lora 3", "frozen 2")}
    configs = [RunConfig(output_dir=cut_back(run, problem.folder / name, 2).path) for name, run in resumed.items()]
    return found | dict(zip(resumed, run_all(configs), strict=True))


def weights(path):
    return load_file(path / "model.safetensors")


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("tuning", TUNINGS)
def test_every_plan_learns_the_same_and_frozen_weights_come_out_unchanged(problem, runs, tuning, plan):
    run, tolerance = runs[f"{tuning} {plan}"], 3e-3 if "fp16" in plan else 1e-5
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(run, key) == pytest.approx(column(runs[f"{tuning} 0"], key), abs=tolerance)
    assert column(run, "loss")[0] == pytest.approx(problem.expected.losses[0], abs=tolerance)
    assert column(run, "loss")[-1] < column(run, "loss")[0]

    before, after = weights(problem.model), weights(run.path)
    assert not torch.allclose(after[EMBEDDING][-1], before[EMBEDDING].mean(0), atol=1e-4)  # the separator was learned
    changed = {name for name in before if not torch.equal(before[name], after[name][: len(before[name])])}
    if tuning == "lora":
        assert changed == {name for name in before if ".h." in name and before[name].dim() == 2}
    else:
        assert changed == {name for name in before if ".h.2." in name or "ln_f" in name}
    # The merged model is the one that was trained.
    merged = Reference(run.path, BLOCK_SIZE, add_separator=False)
    assert merged.mean_loss(problem.held_out).item() == pytest.approx(column(run, "eval_loss")[-1], abs=tolerance)


def test_frozen_layers_train_as_the_reference_does(problem, runs):
    reference = Reference(problem.model, BLOCK_SIZE, add_separator=True)
    reference.model.transformer.h[:2].requires_grad_(False)
    documents = [*problem.texts, *problem.pairs]
    expected = reference.train(documents, problem.held_out, RATES, decay=DECAY, clip=CLIP, epsilon=EPSILON)
    assert column(runs["layers"], "loss") == pytest.approx(expected.losses, abs=1e-5)
    assert column(runs["layers"], "grad_norm") == pytest.approx(expected.grad_norms, rel=1e-5)


def test_peft_makes_the_merged_model_of_the_adapter(problem, runs):
    path = runs["lora 2"].path
    merged, base = (AutoModelForCausalLM.from_pretrained(each) for each in (path, problem.model))
    base.resize_token_embeddings(merged.config.vocab_size)
    ids = torch.tensor([[5, 6, merged.config.vocab_size - 1, 7]])
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, path / "adapter")(ids).logits, merged(ids).logits)
    assert "LoRA adapters of rank 3" in (path / "README.md").read_text()


@pytest.mark.parametrize("name", ["lora 3", "frozen 2"])
def test_a_resume_is_exact_and_a_checkpoint_holds_only_what_is_trained(cli, runs, name):
    run = runs[name]
    assert is_same_run(runs[f"{name}, resumed"], run)
    assert read_lines(runs[f"{name}, resumed"].samples_file) == read_lines(run.samples_file)
    assert not any(EMBEDDING in load_file(path) for path in run.checkpoints.path.glob("*/*.safetensors"))
    assert cli("export", run.checkpoints.at(4).path, "out").code == 0
    torch.testing.assert_close(weights(Path("out")), weights(run.path), rtol=0, atol=1e-7)


def test_other_frozen_weights_are_refused(cli, problem, runs):
    other = Path(shutil.copytree(problem.model, "other"))
    shutil.copy(runs["layers"].path / "model.safetensors", other)
    assert cli("resume", cut_back(runs["lora 2"], "run", 2).path, "--model", other).is_refusal("not the ones")


@pytest.mark.parametrize("plan", ["1", "3"])
def test_samples_change_nothing_that_is_learned(runs, plan):
    assert is_same_run(runs[f"sampling {plan}"], runs[f"silent {plan}"])
    samples = read_lines(runs[f"sampling {plan}"].samples_file)
    assert [(sample["step"], sample["prompt"]) for sample in samples] == [
        (s, p) for s in (0, 2, 4) for p in ("abc", "h")
    ]
    assert samples[:2] == read_lines(runs["sampling 1"].samples_file)[:2]
    assert all(sample["text"] for sample in samples[:2])
