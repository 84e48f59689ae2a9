"""What the model sees of a file, through `ds-finetune prepare`."""

import csv
import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from ds_finetune import RunConfig
from ds_finetune.data import cache, encodings, json_records, text, tokenising
from ds_finetune.data.documents import ReadReport
from ds_finetune.data.preparation import DataSummary
from ds_finetune.data.sources import FileSource

END = "<|endoftext|>"
INPUTS = Path(__file__).with_name("fixtures") / "inputs"
CASES = [json.loads(line) for line in (INPUTS / "cases.jsonl").read_text().splitlines()]
TALK = "HOST: Welcome back.\n\nGUEST: The café was “closed” again.\n"


def by_digest(cache_folder):
    for folder in list(cache_folder.glob("*/")):
        shutil.copytree(folder, Path("inputs", cache.Corpus(folder).digest), dirs_exist_ok=True)
    return Path("inputs")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def prepare(cli, tiny_model):
    def run(name, content, *flags):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("prepare", "--model", tiny_model, "--train-file", name, *flags)

    return run


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (TALK.encode(), []),
        (TALK.replace("\n", "\r\n").encode("utf-8-sig"), []),
        (TALK.replace("\n", "\r").encode(), []),
        (TALK.encode("utf-16"), []),
        (TALK.encode("utf-32"), []),
        (TALK.encode("utf-16-le"), []),
        (gzip.compress(TALK.encode("utf-16-be")), []),
        (TALK.encode("cp1252"), ["--encoding", "cp1252"]),
    ],
)
def test_text_is_kept_as_it_is_however_it_was_saved(prepare, content, flags):
    assert prepare("talk.txt", content, "--dump", *flags).documents == [END + TALK + END]


def test_text_is_split_at_the_marker_and_blank_stretches_go(prepare):
    outcome = prepare("talks.txt", f"{END}One.{END}\n{END}\nTwo.\n{END}\n", "--dump")
    assert outcome.documents == [f"{END}One.{END}", f"{END}\nTwo.\n{END}"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "One."}\r\n\r\n{"text": "Two."}'),
        ("a.json", '[\n {"text": "One."},\n {"text": "Two."}\n]\n'),
        ("a.json", json.dumps({"text": f"One.{END}Two."}, indent=2)),
        ("a.txt", lines({"Content": "One."}, {"Content": f"Two.{END}"})),
        ("a.jsonl", lines({"id": "a long id", "text": "One."}, {"id": [3], "text": "Two."})),
    ],
)
def test_the_text_field_is_picked_by_name_and_never_by_position(prepare, name, content):
    assert prepare(name, content, "--dump").documents == [f"{END}One.{END}", f"{END}Two.{END}"]


def test_pairs_show_their_fields_and_their_trained_part(prepare):
    shown = prepare("pairs.jsonl", lines({"id": 7, "question": "Open?", "answer": "Yes."})).out
    assert 'prompt in "question", response in "answer"' in shown
    assert "1 document, 5 targets" in shown
    assert "Given     Open?<sep>\n" in shown
    assert f"Trained   Yes.{END}\n" in shown


def test_numbers_keep_their_spelling_and_line_ends_become_newlines(prepare):
    outcome = prepare("a.jsonl", '{"prompt": "Price\\r\\nplease?", "completion": 1.50}', "--dump")
    assert outcome.documents == [f"Price\nplease?<sep>1.50{END}"]


def test_chosen_fields_and_separator(prepare):
    flags = ["--prompt-field", "frage", "--response-field", "antwort", "--separator", "\nA: "]
    content = lines({"frage": "Wer?", "antwort": "Ich."})
    assert prepare("a.jsonl", content, *flags, "--dump").documents == [f"Wer?\nA: Ich.{END}"]
    assert not prepare("a.jsonl", content, *flags, "--json").json["adds_separator_token"]


def test_special_tokens_typed_in_a_pair_stay_text(prepare):
    summary = prepare("a.jsonl", lines({"prompt": "a", "response": f"<sep>{END}"}), "--json").json
    assert summary["training"]["num_targets"] == len(f"<sep>{END}") + 1


def test_what_is_skipped_is_counted_again_when_the_cache_is_used(prepare):
    content = lines({"text": "One."}, {"text": None}, {"text": " "}, {"text": []}) + "{broken"
    for _ in range(2):
        outcome = prepare("a.jsonl", content, "--skip-bad-rows", "--dump")
        assert outcome.documents == [f"{END}One.{END}"]
        assert "2 records with an empty field (the first at line 2)" in outcome.err
        assert "2 records that could not be read (the first at line 4)" in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("empty.txt", "\ufeff \n", ["nothing to train on"]),
        ("talk.txt", TALK.encode("cp1252"), ["line 3", "--encoding"]),
        ("late.txt", b"line\n" * 50_000 + b"\xff", ["line 50001"]),
        ("binary.txt", b"\x00\x01\x02", ["NUL"]),
        ("cut.jsonl", '{"text": "One."}\n{"text": "Tw', ["line 2", "--skip-bad-rows"]),
        ("cut.json", '[{"text": "One."},\n{"text": "Two."},\n', ["line 3"]),
        ("list.jsonl", lines({"question": "A?", "answer": "a"}, {"question": "B?", "answer": []}), ["line 2", "list"]),
        ("gap.jsonl", lines({"text": "a"}, {"txet": "b"}), ["line 2", '"text" is missing']),
        ("many.jsonl", lines(*[{"text": []}] * 9), ["line 5", "9 records"]),
        ("fields.jsonl", lines({"frage": "Wer?", "antwort": "Ich."}), ["frage", "antwort", "--prompt-field"]),
        ("emoji.jsonl", '{"text": "\\ud83d"}', ["line 1", "half"]),
        ("deep.jsonl", '{"text": ' + "[" * 100_000, ["nested"]),
        ("table.csv", "Title\nfrage;antwort\na;b\n", ["line 2", "frage", "antwort", "--prompt-field"]),
        ("comma.csv", "question,answer\na,b\nPrice?,1,50\n", ["line 3", "more cells"]),
        ("quote.csv", 'question,answer\na,"b\nc,d\n', ["line 2", "quotes"]),
        ("twice.csv", "text,text\na,b\n", ["two columns"]),
        ("mixed.txt", "Café crème\n".encode() * 3 + "Café".encode("cp1252"), ["line 4"]),
        ("book.xlsx", b"PK\x03\x04....", ["save it as CSV"]),
        ("cut.txt.gz", gzip.compress(TALK.encode())[:-9], ["cannot be unpacked"]),
        ("bad.parquet", b"PAR1\x15....", ["Parquet"]),
        ("odd.fasta", ">a\nMKIGV\n>b\nMKI?GV\n", ["line 3", "'?' is not an amino acid"]),
        ("nested.json", '[{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}]", ["more than 100 deep"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_bad_files_are_refused_with_their_place(prepare, name, content, words):
    assert prepare(name, content, "--dump").is_refusal(name, *words)


def test_a_pair_too_long_for_a_row(prepare):
    content = lines(*({"prompt": "p" * p, "response": "r" * r} for p, r in [(3, 4), (5, 20), (12, 2)]))

    def run(*flags):
        return prepare("a.jsonl", content, "--validation-fraction", 0, "--json", *flags)

    assert run("--block-size", 8).is_refusal("2 of 3 pairs", "line 2", "--block-size 26", "--too-long")
    assert run("--block-size", 25).is_refusal("1 of 3 pairs")
    assert run("--block-size", 26).json["training"]["num_targets"] == 5 + 21 + 3
    dropped, truncated = (run("--block-size", 8, "--too-long", way) for way in ("drop", "truncate"))
    assert dropped.json["training"]["num_targets"] == 5
    assert "0 truncated, 2 dropped" in dropped.err
    assert truncated.json["training"]["num_targets"] == 5 + 3
    assert "1 truncated, 1 dropped" in truncated.err


def test_settings_without_effect_are_named(prepare):
    warnings = prepare("a.txt", "Plain text.", "--separator", ":", "--text-field", "body").err
    assert "--separator has no effect" in warnings
    assert "--text-field has no effect" in warnings


def test_tokens_are_made_once_and_again_only_for_other_content_or_a_damaged_cache(prepare, monkeypatch):
    writes = []
    write = tokenising.TokenWriter.write
    monkeypatch.setattr(tokenising.TokenWriter, "write", lambda *arguments: writes.append(write(*arguments)))
    flags = ["--cache-dir", "cache", "--dump"]
    prepare("a.txt", "First.", *flags)
    prepare("b.txt", "First.", *flags, "--block-size", 4)
    assert len(writes) == 1
    next(Path("cache").glob("*/tokens.bin")).write_bytes(b"cut!")
    assert prepare("a.txt", "First.", *flags).documents == [f"{END}First.{END}"]
    assert prepare("a.txt", "Other.", *flags).documents == [f"{END}Other.{END}"]
    assert len(writes) == 3


@given(st.lists(st.sampled_from(["a", "bc", " ", "\n", END, "<|", "|>"])), st.integers(1, 20))
def test_documents_do_not_depend_on_where_the_reads_end(pieces, size):
    whole = "".join(pieces)
    parts = (whole[start : start + size] for start in range(0, len(whole), size))
    documents = ["".join(document.parts) for document in text.split_documents(parts)]
    assert documents == [stretch for stretch in whole.split(END) if stretch.strip()]


def test_streamed_tokens_are_those_of_the_whole_text(distilgpt2, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(encodings, "PART_CHARACTERS", 7)
    monkeypatch.setattr(tokenising, "BATCH_CHARACTERS", 50)
    content = "It's  1,024   o'clock \n\n\n  in the\tcafé 🙂.\nWe've\u00a0 waited.  \n" * 20
    Path("a.txt").write_text(content)
    corpus = cache.cached_corpus(FileSource(Path("a.txt")), distilgpt2.vocabulary, RunConfig())
    assert corpus.tokens.tolist() == AutoTokenizer.from_pretrained(distilgpt2.files.name)(END + content + END).input_ids


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_files_as_people_save_them(cli, tiny_model, protein_model, case):
    model = protein_model if case["tokenizer"] == "protgpt2" else tiny_model
    outcome = cli("prepare", "--dump", "--model", model, "--train-file", INPUTS / case["file"], "--block-size", 64)
    if "error_names" in case or ("or_error_names" in case and outcome.code):
        assert outcome.is_refusal(*case.get("error_names") or case["or_error_names"])
    else:
        assert outcome.documents == case["documents"]
        assert all(word in outcome.err for word in case.get("warning_names", []))


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("cp1252", "Le café était déjà fermé, et l'élève s'en alla à l'hôtel près de la forêt.\n"),
        ("cp1251", "Сегодня мы говорим о погоде и о том, как прошло наше лето в деревне.\n"),  # noqa: RUF001
        ("shift_jis", "今日は天気がとても良いので、公園へ散歩に行きました。\n"),
    ],
)
def test_a_code_page_is_assumed_aloud_or_asked_for_and_never_misread(prepare, encoding, content):
    outcome = prepare("old.txt", (content * 5).encode(encoding), "--dump")
    if outcome.code:
        assert outcome.is_refusal("line 1", "--encoding")
    else:
        assert outcome.documents == [END + content * 5 + END]
        assert "was assumed" in outcome.err


cells = st.text(st.sampled_from('ab 0,;"\t\n\\é[{'), min_size=1, max_size=12).filter(str.strip)


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", "jsonl", "array", "parquet"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
    st.integers(1, 40),
)
def test_pairs_come_through_every_format_unchanged(tmp_path_factory, pairs, kind, encoding, is_packed, part_size):
    records = [{"id": 7, "Question": prompt, "ANSWER": response} for prompt, response in pairs]
    path = tmp_path_factory.getbasetemp() / ("pairs.csv" if len(kind) == 1 else "pairs.data")
    if kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif len(kind) == 1:
        writer = csv.DictWriter(content := io.StringIO(), list(records[0]), delimiter=kind)
        writer.writeheader()
        writer.writerows(records)
        path.write_bytes(content.getvalue().encode(encoding))
    else:
        path.write_bytes((lines(*records) if kind == "jsonl" else json.dumps(records)).encode(encoding))
    if is_packed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    with mock.patch.object(json_records, "PART_CHARACTERS", part_size):
        documents = list(FileSource(path).documents(RunConfig(), ReadReport("pairs")))
    assert [(document.prompt, document.response) for document in documents] == pairs


def test_instructions_take_their_input_and_plain_tsv_keeps_its_quotes(prepare):
    records = [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"instruction": "Hi.", "output": "Hello."}]
    assert prepare("a.json", json.dumps(records), "--dump").documents == [
        f"Add.\n\n1 2<sep>3{END}",
        f"Hi.<sep>Hello.{END}",
    ]
    assert prepare("a.txt", 'prompt\tresponse\n"Yes" or no?\t007\n', "--dump").documents == [
        f'"Yes" or no?<sep>007{END}'
    ]
    assert prepare("a.txt", "> A quotation\nand a reply, at length.\n", "--json").json["kind"] == "text"


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"')]
)
def test_a_record_beyond_the_limit_is_refused(prepare, name, start):
    assert prepare(name, start + "a" * (2**24 + 9)).is_refusal("longer than 16,777,216")


def test_a_folder_is_read_in_order_and_says_what_it_left_out(cli, tiny_model):
    Path("talks/2024").mkdir(parents=True)
    for name, content in {"b.txt": "B", "2024/a.txt": "A", "c.mp3": "?", ".hidden": "?", "empty.txt": ""}.items():
        Path("talks", name).write_text(content)
    outcome = cli("prepare", "--dump", "--model", tiny_model, "--train-file", "talks", "talks/b.txt")
    assert outcome.documents == [f"{END}{text}{END}" for text in "ABB"]
    assert all(words in outcome.err for words in ("such as c.mp3", "empty.txt: holds no text", "1 duplicate"))


def test_identical_proteins_are_never_on_both_sides(cli, protein_model, tiny_model):
    sequences = [f"MK{a}{b}LIVE" * 3 for a in "DEFHIK" for b in "LMPQRS"]
    Path("a.fa").write_text("".join(f">{copy}\n{sequence}\n" for copy in "ab" for sequence in sequences))
    Path("b.csv").write_text(f"name,Sequence\nold,{sequences[0].lower()}\nnew,MKWWW*\n")
    flags = ["prepare", "--model", protein_model, "--train-file", "a.fa"]
    for seed in range(5):
        outcome = cli(*flags, "--json", "--seed", seed, "--validation-fraction", 0.3, "--cache-dir", "cache")
        dataset = DataSummary(**outcome.json).load(
            by_digest(Path("cache")), RunConfig(seed=seed, validation_fraction=0.3)
        )
        training, held_out = (
            {bytes(tokens) for tokens in rows.documents()} for rows in (dataset.training, dataset.held_out)
        )
        assert (len(held_out), held_out & training) == (11, set())
        assert "36 duplicate" in outcome.err
    outcome = cli(*flags, "--validation-file", "b.csv", "--json")
    assert (outcome.json["held_out"]["num_documents"], outcome.json["held_out"]["num_residues"]) == (1, 5)
    assert "made for text" in cli("prepare", "--model", tiny_model, "--train-file", "a.fa").err


def test_a_real_alignment_is_prepared_with_its_counts(cli, outside_data):
    outcome = cli(
        "prepare", "--model", outside_data / "protgpt2-tokenizer", "--train-file", outside_data / "dhfr.a2m", "--json"
    )
    assert outcome.json["training"]["num_documents"] + outcome.json["held_out"]["num_documents"] == 3629
    assert all(words in outcome.err for words in ("of gaps", "non-standard", "duplicate"))


def test_a_saved_dataset_with_its_own_validation_split(cli, tiny_model):
    from datasets import Dataset, DatasetDict

    splits = {"train": ["One.", "Two."], "validation": ["Three."]}
    DatasetDict({name: Dataset.from_dict({"text": texts}) for name, texts in splits.items()}).save_to_disk("set")
    summary = cli("prepare", "--model", tiny_model, "--dataset", "set", "--json").json
    assert (summary["training"]["num_targets"], summary["held_out"]["num_targets"]) == (10, 7)


def test_protgpt2s_tokenizer_needs_no_tokenizer_config(cli, outside_data):
    Path("a.txt").write_text(f"{END}\nMKIGVFIPIGNNG\n{END}")
    summary = cli(
        "prepare",
        "--model",
        outside_data / "protgpt2-tokenizer",
        "--train-file",
        "a.txt",
        "--json",
        "--cache-dir",
        "cache",
    ).json
    assert summary["block_size"] == 512
    (folder,) = Path("cache").glob("*/")
    tokens = cache.Corpus(folder).tokens
    assert tokens.tolist() == [0, 199, 7683, 354, 16568, 1873, 199, 0]


def test_checking_a_run_imports_no_heavy_library(tiny_model, story):
    script = (
        "import sys; from ds_finetune.cli.main import main; code = main(sys.argv[1:]);"
        "sys.exit(code or ' '.join({'torch', 'transformers', 'deepspeed', 'datasets'} & set(sys.modules)) or 0)"
    )
    flags = ["train", "--dry-run", "--model", tiny_model, "--train-file", story]
    finished = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_a_passage_is_joined_or_its_loss_is_named(prepare):
    dolly = prepare("a.jsonl", lines({"instruction": "Sum up.", "context": "A tale.", "response": "Sad."}), "--dump")
    assert dolly.documents == [f"Sum up.\n\nA tale.<sep>Sad.{END}"]
    outcome = prepare(
        "a.jsonl", lines({"question": "Who?", "context": "A tale.", "answer": "Me."}), "--separator", r"\n"
    )
    assert 'without the "context"' in outcome.err
    assert "backslash" in outcome.err
