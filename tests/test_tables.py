"""Tables, conversations and arrays as people save them, scored against the model's own outputs."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from oracles import SIGNAL_NET, SignalNet, holds, randomised, save
from texts import VOCABULARY, save_bert, save_llama, save_tokenizer, sentences, write_table
from torch import nn
from torchmetrics.functional.text import chrf_score

import prunecli


def loss_on(source, data, **options):
    return prunecli.report(source, val=data, **options).metrics["loss"]


def test_a_table_scores_alike_however_it_was_saved():
    model, encode = save_bert(id2label={0: "Bad", 1: "Good"})
    texts, labels = [*sentences(7), 'a , "b" ; c', '" d'], [0, 1, 1] * 3
    wanted = pytest.approx(model(**encode(texts), labels=torch.tensor(labels)).loss.item(), rel=1e-4)
    names = [("bad", " GOOD")[label] for label in labels]
    write_table("glue.CSV", idx=range(9), Sentence=texts, Label=labels)
    write_table("european.csv", ";", **{" Text ": texts, "Class": names, "": [""] * 9})
    write_table("other.csv", words_said=texts, verdict=map(float, labels))
    rows = Path("european.csv").read_bytes().replace(b"\r\n", b"\r\n;;\r\n\r\n", 1)
    Path("titled.csv").write_bytes(b"\xef\xbb\xbfsep=;\r\nReviews of 2024;;\r\n;;\r\n" + rows + b";;\r\n")
    Path("bare.tsv").write_text("label\tsentence\n" + "".join(map("{}\t{}\n".format, labels, texts)))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "target": labels}), "rows.parquet")
    Path("rows.jsonl").write_text(
        "\n".join(json.dumps({"TEXT": t, "label": n}) for t, n in zip(texts, names, strict=True))
    )
    for name in ("glue.CSV", "european.csv", "titled.csv", "bare.tsv", "rows.parquet", "rows.jsonl"):
        assert loss_on("model", name) == wanted, name
    assert loss_on("model", "other.csv", columns="text=Words Said,label=verdict") == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\na,0\n\nb,\n", "row 4 has no label"),
        (b"text,label\na,0\nb,fine\n", "row 3: the label 'fine'"),
        (b"text,label\na,0\nb, c,1\nd,1\n", "row 3 has 3 cells"),
        (b'label,text\n0,"a\n1,b\n', "line 2: a cell's quotes"),
        (b"text,label\ncaf\xe9,0\n", "not UTF-8"),
        ("text,label\na,0\n".encode("utf-16"), "not UTF-8"),
        (b"words,label\na,0\n", "--columns text=NAME"),
        (b"text,class,score\na,0,1\n", "class and score"),
        (b"text,label\n", "no rows"),
        (b"text\na\n", "Add --baseline"),
    ],
)
def test_a_bad_table_is_named(cli, content, message):
    save_bert()
    Path("rows.csv").write_bytes(content)
    cli.fails("report", "model", "--val", "rows.csv", saying=message)


def test_scored_pairs_get_spearman():
    model, encode = save_bert(num_labels=1)
    first, second, scores = sentences(20), sentences(20, 1), np.linspace(0, 5, 20).round(2)
    write_table("pairs.csv", ";", sentence1=first, sentence2=second, score=[str(s).replace(".", ",") for s in scores])
    wanted = scipy.stats.spearmanr(model(**encode(first, second)).logits.detach()[:, 0], scores).statistic
    metrics = prunecli.report("model", val="pairs.csv").metrics
    assert list(metrics) == ["spearman", "mse"] and metrics["spearman"] == pytest.approx(100 * wanted, abs=0.01)


def test_a_words_tag_goes_to_its_first_token():
    model, encode = save_bert("ForTokenClassification", id2label={0: "O", 1: "B-X", 2: "I-X"})
    Path("tags.jsonl").write_text(json.dumps({"tokens": ["baa", "c", "da"], "ner_tags": ["B-X", "O", 2]}))
    write_table("tags.csv", words=["baa c da"], tags=["['B-X', 'O', 'I-X']"])
    labels = torch.tensor([[-100, 1, -100, -100, 0, 2, -100, -100]])
    for name in ("tags.jsonl", "tags.csv"):
        metrics = prunecli.report("model", val=name).metrics
        assert metrics["loss"] == pytest.approx(model(**encode(["baa c da"]), labels=labels).loss.item(), rel=1e-4)
    assert next(iter(metrics)) == "f1"


def test_conversations_go_through_the_chat_template(cli):
    template = "<s>{% for m in messages %} {{ m.role }} {{ m.content }} </s>{% endfor %}"
    model, _ = save_llama(chat_template=template)
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    shared = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]
    tokens = torch.tensor([[VOCABULARY.index(word) for word in "<s> user a b </s> assistant c </s>".split()]])
    for row in ({"messages": turns}, {"conversations": shared}, {"prompt": "a b", "completion": "c"}):
        Path("chat.jsonl").write_text(json.dumps(row))
        assert loss_on("model", "chat.jsonl") == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-4)
    save_llama("plain")
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}))
    cli.fails("report", "plain", "--val", "chat.jsonl", saying="no chat template")


def save_t5():
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(VOCABULARY)}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=2, dropout_rate=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained("model")
    return save_tokenizer("model")


def test_an_encoder_decoder_learns_from_targets_and_then_from_its_teacher(cli):
    tokenizer, sources = save_t5(), sentences(16)
    targets = [f"{text[0]} h g {text[0]}" for text in sources]
    write_table("pairs.tsv", "\t", source=sources, target=targets)
    flags = ("--train", "pairs.tsv", "--val", "pairs.tsv", "-b", 16)
    report = cli.json("finetune", "model", *flags[:2], "--steps", 60, "--lr", 0.01, "-b", 16)
    tuned = transformers.T5ForConditionalGeneration.from_pretrained(report["output"])
    written = tuned.generate(**tokenizer(sources, padding=True, return_tensors="pt"), max_new_tokens=28)
    wanted = 100 * chrf_score(
        tokenizer.batch_decode(written, skip_special_tokens=True), [[t] for t in targets], n_word_order=0
    )
    assert cli.json("report", "model.tuned", *flags[2:])["metrics"] == {"chrf": pytest.approx(wanted.item())}
    assert wanted > 40
    Path("lines.txt").write_text("\n".join(sources))
    cli.json("sparsify", "model.tuned", "--pattern", "1:4", "-o", "sparse")
    flags = ("--train", "lines.txt", "--val", "lines.txt", "--teacher", "model.tuned", "--lr", 0.01, "--steps", 12)
    report = cli.json("finetune", "sparse", *flags)
    assert report["metrics"]["kl"] < report["metrics_before"]["kl"] / 2


def test_a_table_of_numbers(cli):
    model, x, y = randomised(SignalNet(classes=3)), torch.randn(12, 1, 60), torch.arange(12) % 3
    options = {"model": SIGNAL_NET, "model_arg": {"classes": 3}, "input_shape": "1,1,60"}
    save(model.state_dict())
    columns = {f"t{index}": column for index, column in enumerate(x[:, 0].T.tolist())}
    write_table("named.csv", **{"": range(12)}, **columns, Class=[("ant", "bee", "cat")[label] for label in y])
    write_table(
        "commas.csv", ";", y=y.tolist(), **{n: [str(v).replace(".", ",") for v in c] for n, c in columns.items()}
    )
    np.savetxt("bare.csv", np.c_[x[:, 0], y], delimiter=",")
    pyarrow.parquet.write_table(pyarrow.table({"signal": x[:, 0].tolist(), "label": y.tolist()}), "lists.parquet")
    wanted = pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-4)
    for name in ("named.csv", "commas.csv", "lists.parquet"):
        assert loss_on("model.pt", name, **options) == wanted
    assert loss_on("model.pt", "bare.csv", columns={"label": 61}, **options) == wanted
    with pytest.raises(prunecli.InputError, match="--columns label=61"):
        loss_on("model.pt", "bare.csv", **options)
    write_table("turned.csv", label=y.tolist(), **dict(reversed(columns.items())))
    assert (
        prunecli.finetune("model.pt", train="commas.csv", val="turned.csv", dry_run=True, **options).metrics_before[
            "loss"
        ]
        == wanted
    )
    write_table("gap.csv", **columns | {"t7": [1, "1,234", *[1] * 10]}, label=y.tolist())
    with pytest.raises(prunecli.InputError, match="row 3: `t7` is '1,234'"):
        loss_on("model.pt", "gap.csv", **options)


def test_arrays_under_their_usual_names_and_layouts():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(48, 3))
    x, y = torch.randn(9, 3, 5, 6), torch.arange(9) % 3
    np.savez("upper.npz", X=x, Y=y)
    np.savez("keras.npz", x_train=x[:2], y_train=y[:2], x_test=x.permute(0, 2, 3, 1), y_test=y[:, None])
    np.savez("bare.npz", x, y)
    np.savez("own.npz", pictures=x, kinds=y)
    np.save("X_val.npy", x)
    np.save("y_val.npy", y)
    for name, value in {
        "pair.PT": (x, y),
        "dict.pt": {"images": x, "labels": y},
        "rows.pt": list(zip(x, y.tolist(), strict=True)),
    }.items():
        torch.save(value, name)
    wanted = pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-4)
    for name in ("upper.npz", "keras.npz", "bare.npz", "X_val.npy", "pair.PT", "dict.pt", "rows.pt"):
        assert loss_on(model, name) == wanted, name
    assert loss_on(model, "own.npz", columns="x=pictures,label=kinds") == wanted
    torch.save(torch.utils.data.TensorDataset(x, y), "object.pt")
    with pytest.raises(prunecli.InputError, match="more than tensors"):
        loss_on(model, "object.pt")


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.mix, self.out = nn.Conv2d(3, 16, 1), nn.Conv2d(32, 16, 1), nn.Conv2d(16, 2, 1)

    def forward(self, before, after):
        return self.out(self.mix(torch.cat([self.encode(before), self.encode(after)], 1).relu()).relu())


def test_several_inputs_go_by_name_or_by_position():
    model, (before, after), y = Siamese(), torch.randn(2, 24, 3, 4, 4), torch.randint(2, (24, 4, 4))
    np.savez("named.npz", after=after, before=before, mask=y)
    np.savez("bare.npz", before, after, y)
    for name in ("named.npz", "bare.npz"):
        assert loss_on(model, name) == pytest.approx(F.cross_entropy(model(before, after), y).item(), rel=1e-4)
    prunecli.slim(model, keep=0.5, calibration="named.npz", effort="fast")  # the data gives the input shapes
    assert model.encode.out_channels + model.mix.out_channels == 16
    np.savez("one.npz", x=before, y=y)
    with pytest.raises(prunecli.InputError, match="no `after`"):
        loss_on(model, "one.npz")


def test_samples_of_different_lengths_are_padded():
    model, encode = save_bert("ForTokenClassification")
    samples = [
        {"input_ids": (ids := encode([text])["input_ids"][0].tolist()), "labels": [i % 2 for i in ids]}
        for text in sentences(9)
    ]
    losses = [model(**{k: torch.tensor([v]) for k, v in own.items()}).loss.item() for own in samples]
    wanted = pytest.approx(np.average(losses, weights=[len(own["labels"]) for own in samples]), rel=1e-4)
    torch.save(samples, "samples.pt")
    assert loss_on("model", samples) == wanted and loss_on("model", "samples.pt") == wanted
    prunecli.sparsify(model, calibration=samples, effort="fast")
    assert holds(model.bert.encoder.layer[0].output.dense.weight)


def test_without_labels_a_classifier_is_held_against_the_dense_one(cli):
    dense, encode = save_bert(num_labels=30)
    Path("lines.txt").write_text("\n".join(texts := sentences(50)))
    report = cli.json("sparsify", "model", "--val", "lines.txt")
    sparse = type(dense).from_pretrained("model.sparse")
    wanted, actual = (model(**encode(texts)).logits.detach().log_softmax(1) for model in (dense, sparse))
    agreement = 2 * (wanted.argmax(1) == actual.argmax(1)).sum().item()
    kl = F.kl_div(actual, wanted, reduction="batchmean", log_target=True).item()
    assert report["metrics"] == {"agreement": agreement, "kl": pytest.approx(kl, rel=1e-3)} and agreement < 100
    gate = ("report", "model.sparse", "--baseline", "model", "--val", "lines.txt", "--max-drop")
    assert f"Lost {100 - agreement} points of agreement" in cli(*gate, 100 - agreement).out
    cli.json(*gate, 99 - agreement, code=1)
    cli.fails("finetune", "model.sparse", "--train", "lines.txt", saying="--teacher")
    flags = ("--train", "lines.txt", "--val", "lines.txt", "--teacher", "model", "--lr", 0.003)
    assert cli.json("finetune", "model.sparse", *flags)["metrics"]["kl"] < kl / 2


@pytest.mark.parametrize("vocabulary", [100, 3000])
def test_a_language_model_is_held_against_the_dense_one_too(vocabulary):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=vocabulary, **sizes)).eval()
    torch.save(tokens := torch.randint(vocabulary, (4, 20)), "tokens.pt")
    wanted = model(tokens).logits[:, :-1].log_softmax(2).detach()
    metrics = prunecli.sparsify(model, val="tokens.pt").metrics
    actual = model(tokens).logits[:, :-1].log_softmax(2).detach()
    assert metrics["perplexity"] == pytest.approx(math.exp(model(tokens, labels=tokens).loss.item()), rel=1e-4)
    assert metrics["agreement"] == pytest.approx(100 * (actual.argmax(2) == wanted.argmax(2)).float().mean().item())
    assert metrics["kl"] == pytest.approx((wanted.exp() * (wanted - actual)).sum(2).mean().item(), rel=0.02)


def test_a_regression_keeps_a_share_of_its_variance():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)), torch.randn(70, 16)
    np.save("x.npy", x)
    wanted = model(x).detach()
    metrics = prunecli.sparsify(model, val="x.npy").metrics
    assert metrics == {
        "r2": pytest.approx(100 - 100 * (F.mse_loss(model(x), wanted) / wanted.var(correction=0)).item(), rel=1e-4)
    }
