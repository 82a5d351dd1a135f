"""`--html` and `--markdown`, read back by parsers."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from oracles import Net, randomised, save
from test_calibration import MODEL, Residual

import prunecli

NAMES = ["<script>alert(1)</script>", "a|b", "[red]x](y)", "`c` *d* _e_ &amp; \\", '"><img src=x>', "@someone #1 $x$"]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def pages():
    rendered = MarkdownIt("commonmark").enable("table").render(Path("x.md").read_text())
    return Page(Path("x.html").read_text()), Page(rendered)


def test_names_stay_text(cli):
    save({f"{name}.weight": torch.randn(8, 16) for name in NAMES}, "<b>.pt")
    cli.json("sparsify", "<b>.pt", "-o", "<i>.pt")
    cli.json(
        "report", "<i>.pt", "--baseline", "<b>.pt", "--check", "1:4", "--html", "x.html", "--markdown", "x.md", code=1
    )
    for page in pages():
        assert all(name in page.text for name in (*NAMES, "<i>.pt", "FAIL"))
        assert not {tag for tag, _ in page.tags} & {"script", "img", "a", "em", "i", "code", "link"}


@pytest.mark.parametrize("baseline", [(), ("--baseline", "model.pt")])
def test_the_page_of_a_slimmed_sparse_model(cli, baseline):
    save(randomised(Residual()).state_dict())
    slim = cli.json("slim", "model.pt", *MODEL, "--keep", 0.7, "--round-to", 16)
    cli.json("sparsify", "model.slim.pt", "-o", "both.pt")
    report = cli.json("report", "both.pt", *baseline, "--html", "x.html", "--markdown", "x.md")
    html, markdown = pages()
    for page in (html, markdown):
        assert all(f"{totals['parameters']:,}" in page.text for totals in (slim["before"], report["totals"]))
    assert f"threshold {slim['threshold']:.3g}" in html.text and "16 of 32" in html.text
    assert sum(tag == "svg" for tag, _ in html.tags) == 4 and not any(
        {"src", "href"} & set(own) for _, own in html.tags
    )
    name = re.search(r"A corner of (\S+):", html.text)[1]
    corner = (torch.load("both.pt")[name][:16, :, 0, 0] != 0).flatten().tolist()
    assert [own["class"] == "after" for tag, own in html.tags if tag == "rect"][-len(corner) :] == corner


def test_one_page_gates_a_folder_and_overwrites_only_pages(cli, monkeypatch):
    save(Net().state_dict())
    prunecli.sparsify("model.pt")
    Path("broken.pt").write_text("nothing")
    Path("prunecli.yaml").write_text("report: {check: 2:4}")
    for _ in range(2):
        assert (
            cli("report", "model.sparse.pt", "model.pt", "broken.pt", "--html", "x.html", "--markdown", "x.md").code
            == 2
        )
    assert all(
        re.search("sparse.pt\\s*PASS.*model.pt\\s*FAIL.*broken.pt\\s*ERROR", page.text, re.DOTALL) for page in pages()
    )

    cli.fails("report", "--html", "model.pt", "model.sparse.pt", saying="not a page")
    cli.fails("report", "model.pt", "--markdown", "broken.pt", saying="not a page")
    cli.fails("report", "model.pt", "--markdown", "prunecli.yaml", saying="an input")
    cli.fails("report", "model.pt", "--html", "model.pt", saying="an input")
    Path("summary").write_text("Earlier.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    assert prunecli.report("model.sparse.pt", markdown="summary").passed
    assert Path("summary").read_text().startswith("Earlier.\n<!--") and torch.load("model.pt")
