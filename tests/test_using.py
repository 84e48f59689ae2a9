"""`generate` and `score`, on tiny models that one launch has trained."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.one_launch import run_all
from ds_finetune import RunConfig
from ds_finetune.config import SamplingSettings
from ds_finetune.inference.decoding import temperature_at
from tests.processes import column

pytestmark = pytest.mark.slow
ANSWERS = {"Sky?": "Blue.", "Grass?": "Green.", "Snow?": "White, mostly."}
FAMILY = ["MK" + "".join(random.Random(seed).choices(["LV", "DE", "HW"], k=5)) + "FF" for seed in range(60)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, protein_model, story):
    root = tmp_path_factory.mktemp("using")
    (root / "faq.csv").write_text("frage;antwort\n" + "".join(f"{q};{a}\n" for q, a in ANSWERS.items()))
    (root / "family.fasta").write_text("".join(f">p{n} of a family\n{each}\n" for n, each in enumerate(FAMILY)))
    cases = {
        "faq": {"train_file": root / "faq.csv", "validation_file": root / "faq.csv", "separator": "\nA: "}
        | {"prompt_field": "frage", "response_field": "antwort"},
        "family": {"model": protein_model, "train_file": root / "family.fasta", "validation_fraction": 0.1},
        "story": {"train_file": story, "validation_file": story, "max_steps": 2, "block_size": 50},
    }
    common = {"model": tiny_model, "max_steps": 80, "learning_rate": 0.01, "dropout": 0, "eval_every": 40}
    configs = [RunConfig(**common | changes, output_dir=root / name) for name, changes in cases.items()]
    return dict(zip(cases, run_all(configs), strict=True))


def test_a_question_gets_only_its_answer_from_a_run_a_checkpoint_or_an_export(cli, runs):
    run = runs["faq"]
    assert cli("export", shutil.copytree(run.checkpoints.at(80).path, "alone"), "exported").code == 0
    for model in (run.path, run.checkpoints.at(80).path, "exported"):
        assert cli("generate", model, "--prompt", "Snow?", "--temperature", 0).out == "White, mostly.\n"
    samples = cli("generate", run.path, "--prompt", "Sky?", "--prompt", "Grass?", "--top-k", 1, "--json").json[
        "samples"
    ]
    assert [(sample["text"], sample["finished"]) for sample in samples] == [("Blue.", True), ("Green.", True)]
    assert cli("generate", run.path).is_refusal("--prompt")
    assert "did not end" in cli("generate", run.path, "--prompt", "Snow?", "--max-new-tokens", 2).err
    assert '"...\\nA: "' in (run.path / "README.md").read_text()


def test_greedy_text_is_stock_transformers(cli, runs):
    path = runs["story"].path
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    ids = model.generate(**tokenizer("<|endoftext|>On day", return_tensors="pt"), max_new_tokens=20)
    flags = ["--prompt", "On day", "--max-new-tokens", 20, "--temperature", 0, "--repetition-penalty", 1, "--json"]
    assert cli("generate", path, *flags).json["samples"][0]["text"] == tokenizer.decode(ids[0][1:])


def test_a_seed_decides_the_samples_and_the_temperature_moves(cli, runs):
    def texts(*flags):
        samples = cli("generate", runs["story"].path, "--num-samples", 40, "--max-new-tokens", 8, "--json", *flags).json
        return [sample["text"] for sample in samples["samples"]]

    assert texts("--seed", 1) == texts("--seed", 1) != texts("--seed", 2)
    warming = texts("--temperature", 0, "--final-temperature", 2)
    assert (len(warming), len({text[:1] for text in warming})) == (40, 1)
    assert len(set(warming)) > 30
    settings = SamplingSettings(temperature=1, final_temperature=0.5)
    assert [temperature_at(settings, index, 3) for index in range(3)] == [1, 0.75, 0.5]


def test_designs_are_whole_valid_new_distinct_and_ranked_as_score_ranks_them(cli, runs):
    path, bounds = runs["family"].path, ["--min-residues", 14, "--max-residues", 14]
    outcome = cli("generate", path, *bounds, "--seed", 0, "--output", "designs.fasta", "--json")
    designs = outcome.json["samples"]
    sequences = [design["sequence"] for design in designs]
    assert len(set(sequences) - set(FAMILY)) == len(sequences) == 10
    assert all(len(sequence) == 14 and set(sequence) <= set("ACDEFGHIKLMNPQRSTVWY") for sequence in sequences)
    assert outcome.json["rejected"]["in the training data"] > 0
    records = cli("score", path, "designs.fasta", "--json").json["records"]
    assert [record["name"] for record in records] == [f"design_{rank}" for rank in range(1, 11)]
    assert [record["perplexity"] for record in records] == pytest.approx(sorted(each["perplexity"] for each in designs))
    begun = cli("generate", path, *bounds, "--prompt", "mkhw", "--num-samples", 2, "--seed", 0, "--json").json
    assert [design["sequence"][:4] for design in begun["samples"]] == ["MKHW", "MKHW"]


def test_a_shortfall_is_stated(cli, runs):
    outcome = cli("generate", runs["family"].path, "--candidates", 7, "--max-new-tokens", 4, "--json", "--seed", 0)
    assert (outcome.json["samples"], outcome.json["candidates"], outcome.json["shortfall"]) == ([], 7, 10)
    assert "10 short of the 10" in outcome.err
    assert "unfinished" in outcome.err


def test_score_is_the_held_out_loss_of_training(cli, runs, story):
    for name, file in (("faq", runs["faq"].path.parent / "faq.csv"), ("story", story)):
        result = cli("score", runs[name].path, file, "--json").json
        assert result["loss"] == pytest.approx(column(runs[name], "eval_loss")[-1], abs=1e-5)
        assert result["tokens"] == column(runs[name], "eval_tokens")[-1]
        assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    table = cli("score", runs["family"].path, runs["family"].path.parent / "family.fasta").out.splitlines()
    assert (len(table), table[1].split()[-1], table[-1].split()[-1]) == (62, "p0", "all")
    loss, per_residue, tokens = (
        column(runs["family"], key)[-1] for key in ("eval_loss", "eval_loss_per_residue", "eval_tokens")
    )
    assert per_residue == pytest.approx(loss * tokens / (14 * runs["family"].read().data.held_out.num_documents))


def test_a_model_without_the_separator_is_scored_as_training_would_start_it(cli, tiny_model):
    Path("a.jsonl").write_text(json.dumps({"prompt": "a", "response": "bc"}))
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    rows = model.resize_token_embeddings(258, mean_resizing=False).weight.data
    rows[-1] = rows[:-1].mean(0)
    a, b, c = AutoTokenizer.from_pretrained(tiny_model)("abc").input_ids
    expected = model(torch.tensor([[a, 257, b, c, 256]]), labels=torch.tensor([[-100, -100, b, c, 256]])).loss.item()
    assert cli("score", tiny_model, "a.jsonl", "--json").json["loss"] == pytest.approx(expected, abs=1e-5)
