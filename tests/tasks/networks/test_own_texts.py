import csv
import json
import string
import unicodedata
from functools import partial

import pytest
import torch

from bisweep.errors import UsageError
from bisweep.tasks import Pack
from bisweep.tasks.networks import language, texts

RECORDS = [f"Café {number} opens\u2028at {number % 12} o'clock.\nIt closes later." for number in range(20)]
NAMES = ("a.txt", "b.txt", "corrupted")
TEXT = "\n\n".join(RECORDS)
LINES = "".join(json.dumps({"id": 1, "text": record}, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt", "target.txt"):
        (tmp_path / name).write_text(TEXT + name, encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "contents", "encoding"),
    [
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n", "utf-8"),
        ("mac.md", unicodedata.normalize("NFD", TEXT).encode(), "utf-8"),
        ("notepad.txt", TEXT.encode("utf-16"), "utf-16"),
        ("records.JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), "utf-8"),
    ],
    ids=["windows", "mac", "notepad", "records"],
)
def test_files_as_people_save_them_read_alike(tmp_path, name, contents, encoding):
    (tmp_path / name).write_bytes(contents)
    assert texts.read_file(tmp_path / name, "text", encoding) == TEXT


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("absent.txt", None, "cannot read"),
        ("blank.txt", b" \r\n", "is empty"),
        ("short.txt", b"Too little.", "too short"),
        ("wide.txt", "Plain words.".encode("utf-16-le"), "task.encoding"),
        ("old.txt", "Café.".encode("cp1252"), "task.encoding"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 .* not JSON"),
        ("other.jsonl", b'{"body": "a"}', "It has: body"),
        ("null.jsonl", b'{"text": null}', "has null under 'text'"),
        ("list.json", b'[{"text": "a"}]', "no JSON object"),
        ("target.txt", None, "named twice"),
    ],
)
def test_a_bad_source_is_refused_by_name(tiny, folder, name, contents, cause):
    if contents:
        (folder / name).write_bytes(contents)
    with pytest.raises(UsageError, match=cause) as refusal:
        tiny("reweighting-lm", sources=f"a.txt,{name}", target="target.txt").prepare()
    assert name in str(refusal.value)


def flags(*more):
    settings = ["sources=a.txt, b.txt,corrupted", "target=target.txt", "width=8", "context=4", "windows=8"]
    return ["--steps=2", "--json", *(f"--set=task.{setting}" for setting in (*settings, *more))]


@pytest.mark.slow
def test_a_comparison_writes_each_files_weight(folder, command, trained, unrendered):
    small = ["--methods=sama", "--trials=1", "--seeds=1", "--no-controls", "--out=mixture"]
    found = command("compare", "reweighting-lm", *small, *flags()).json["tasks"]["reweighting-lm"]
    metrics = found["winners"]["sama"]["metrics"]
    with (folder / "mixture/report/tables/weights.csv").open() as file:
        written = {row["source"]: float(row["sama mean"]) for row in csv.DictReader(file)}
    assert written == pytest.approx({name: metrics[f"weight_{name}"] for name in NAMES})
    assert sum(written.values()) == pytest.approx(1) and len(set(written.values())) == 3


@pytest.mark.slow
def test_a_run_weighs_the_files_for_a_hugging_face_model(folder, command):
    pytest.importorskip("peft", reason="install the `huggingface` extra")
    from transformers import AutoModelForCausalLM, ByT5Tokenizer, GPT2Config

    config = GPT2Config(vocab_size=384, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.tokenizer_class = "ByT5Tokenizer"
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    ByT5Tokenizer().save_pretrained("model")
    metrics = command("run", "reweighting-lm", "scalebio", *flags("model=model")).json["metrics"]
    assert len({metrics[f"weight_{name}"] for name in NAMES}) == 3
    refusal = command("run", "reweighting-lm", "scalebio", *flags("model=./absent"), expect=2)
    assert "cannot load './absent'" in refusal.stderr


def saved_model(kind, tokenizer=True, **sizes):
    """A tiny model of this kind in a folder, with a tokenizer of letters that starts each text with BOS."""
    pytest.importorskip("peft", reason="install the `huggingface` extra")
    from tokenizers import Tokenizer, models, processors
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes |= {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(kind)
    if tokenizer:
        vocabulary = {token: index for index, token in enumerate(["?", "<s>", *string.ascii_lowercase])}
        letters = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
        letters.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>").save_pretrained(kind)
    return {"sources": "a.txt,corrupted", "target": "target.txt", "model": kind}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sizes"), [("llama", {"intermediate_size": 8}), ("mamba", {})])
def test_every_window_begins_as_the_tokenizer_begins_a_text(kind, sizes, tiny, folder):
    task = tiny("reweighting-lm", **saved_model(kind, **sizes))
    task.prepare()
    learner = task.learner(Pack([task.configure("sama")]))
    learner.advance()
    for split in ("train", "val1", "val2", "test"):
        tokens = learner.dataset(split).tensors[0]
        assert tokens.shape[1] == 5 and (tokens[:, 0] == 1).all() and (tokens[:, 1:] != 1).all()
    with learner.modules(0) as (_, theta):
        torch.testing.assert_close(task.predictor(learner, 0).module(tokens), theta(tokens[:, [0, 2, 3, 4]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokenizer", "cause"), [("bert", True, "not a causal"), ("gpt2", False, "has no tokenizer")]
)
def test_a_model_that_will_not_do_is_refused(kind, tokenizer, cause, tiny, folder):
    with pytest.raises(UsageError, match=cause):
        tiny("reweighting-lm", **saved_model(kind, tokenizer)).prepare()


@pytest.mark.slow
def test_replaced_weights_are_noticed_and_lora_keeps_its_dropout(tiny, folder):
    task = tiny("reweighting-lm", **saved_model("gpt2"))
    before = task.inputs(test=False)
    saved_model("gpt2")
    after = task.inputs(test=False)
    assert [name for name in before if before[name] != after[name]] == ["the frozen weights"]
    kept = task.learner(Pack([task.configure("sama")])).cache.networks.kept_in_eval
    assert not any(isinstance(layer, torch.nn.Dropout) for layer in kept)


def test_the_hub_is_asked_only_for_what_is_not_cached():
    def load(local_files_only=False, cached=True):
        if local_files_only and not cached:
            raise OSError
        return "cache" if local_files_only else "hub"

    assert [language._cached_first(partial(load, cached=x)) for x in (True, False)] == ["cache", "hub"]


def test_files_of_one_name_keep_their_weights_apart():
    assert texts.short_names(["/a/x (1).txt", "/b/X (1).txt"]) == ["1_x__1_.txt", "2_X__1_.txt"]
