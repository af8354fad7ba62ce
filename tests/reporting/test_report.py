import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from PIL import Image

from redcube import (
    Dataset,
    RedcubeError,
    Run,
    adapt,
    evaluate,
    generate,
    import_data,
    report,
    train,
)
from redcube.reporting import data_chapter
from redcube.reporting.formatting import get_display_names

MARKUP = "<script>$\\frac{$ & 红"


class ParsedReport(HTMLParser):
    """A report parsed into an element tree. Parsing asserts that tags are properly nested."""

    def __init__(self, result):
        super().__init__()
        self.source = result.report.read_text(encoding="utf-8")
        self.builder = TreeBuilder()
        self.feed(self.source)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def find_section(self, title):
        (match,) = (s for s in self.root.iter("section") if s.findtext("h2").startswith(title))
        return match


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def get_table_cells(table):
    """Return the cell elements of `table`, keyed by (row name, column name)."""
    header, *rows = table.iter("tr")
    return {
        (get_text(row[0]), get_text(column)): cell
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
    }


def edit_manifest(directory, update):
    manifest = json.loads((directory / "manifest.json").read_text())
    update(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("work")
    generate("clevr-ref", out=workspace / "ref", images=40, size="48x32")
    train(workspace / "ref", out=workspace / "base", steps=2)
    unlabeled = f"{workspace / 'ref'}:test"
    adapt(workspace / "base", unlabeled=unlabeled, out=workspace / "crosscheck", steps=2)
    return workspace


@pytest.fixture(scope="module")
def page(workspace):
    return ParsedReport(
        report(workspace / "base", Run(workspace / "crosscheck"), workspace / "ref")
    )


@pytest.fixture(scope="module")
def table_data(tmp_path_factory):
    """Imported data with no scenes, no programs, no labels in `test`, and markup in its strings."""
    source = tmp_path_factory.mktemp("table")
    rows = []
    for index, split in enumerate(["train", "train", "val", "test"]):
        Image.fromarray(np.full((32, 48, 3), 60 * index, np.uint8)).save(source / f"{index}.png")
        row = {"image": f"{index}.png", "question": f"Is it {MARKUP}?", "split": split}
        rows.append(json.dumps(row | ({} if split == "test" else {"answer": "<i>$x"})))
    (source / "table.jsonl").write_text("\n".join(rows))
    return import_data(source / "table.jsonl", out=tmp_path_factory.mktemp("own") / "<b>data").data


def test_summary_matches_evaluate(workspace, page):
    table_cells = get_table_cells(page.find_section("The gap"))
    for name in ("base", "crosscheck"):
        score_a, score_b = (
            evaluate(workspace / name, data=workspace / "ref", split=s) for s in ("val", "unseen")
        )
        for column, score in {
            "A (val)": score_a,
            "B (unseen)": score_b,
            "B, held-out": score_b.held_out,
        }.items():
            percentages = map(float, re.findall(r"[\d.]+", get_text(table_cells[name, column])))
            expected = [100 * fraction for fraction in (score.accuracy, *score.interval)]
            assert list(percentages) == pytest.approx(expected, abs=0.051)
        gap = float(table_cells[name, "Gap"].text.replace("−", "-"))
        assert gap == pytest.approx(100 * (score_a.accuracy - score_b.accuracy), abs=0.051)


def test_heatmap_shows_accuracies_and_marks_held_out_cells(workspace, page):
    table_cells = get_table_cells(page.find_section("By colour and shape").find(".//table"))
    scores = evaluate(workspace / "base", data=workspace / "ref", split="unseen")
    assert {pair: cell.text.strip() for pair, cell in table_cells.items() if cell.text != "–"} == {
        (color, shape): f"{score.accuracy:.1%}"
        for color, row in scores.by_object.items()
        for shape, score in row.items()
    }
    marked = {pair for pair, cell in table_cells.items() if cell.get("class") == "held-out"}
    assert marked == {(c["color"], c["shape"]) for c in Dataset(workspace / "ref").held_out}


def test_the_data_chapter_counts_objects_and_answers(workspace, page):
    split = Dataset(workspace / "ref")["train"]
    objects = Counter(
        (scene_object.attributes["color"], scene_object.attributes["shape"])
        for example in split
        for scene_object in example.scene.objects
    )
    table_cells = get_table_cells(page.find_section("Objects by").find(".//table"))
    assert Counter({pair: int(cell.text) for pair, cell in table_cells.items()}) == objects
    questions = [question for example in split for question in example.questions]
    question_type = next(q for q in questions if q.answer == "cube").program.question_type
    fraction = np.mean(
        [q.answer == "cube" for q in questions if q.program.question_type == question_type]
    )
    (panel,) = (
        f for f in page.find_section("Answers by").iter("figure") if f[0].text == question_type
    )
    assert get_table_cells(panel)["cube", "train"].text == f"{fraction:.1%}"


def test_a_large_split_is_sampled(workspace, monkeypatch):
    monkeypatch.setattr(data_chapter, "MAX_SAMPLED_EXAMPLES", 5)
    statistics = data_chapter.SplitStatistics.from_split(Dataset(workspace / "ref")["train"])
    assert statistics.example_count == 5
    assert 2 * 5 <= statistics.objects.total() <= 3 * 5


@pytest.mark.parametrize(
    ("estimate", "expected"), [(None, "none"), (0.0, "0.0%"), (0.625, "62.5%")]
)
def test_stored_accuracy_estimate_is_displayed(workspace, tmp_path, estimate, expected):
    run = tmp_path / "run"
    shutil.copytree(workspace / "crosscheck", run, ignore=shutil.ignore_patterns("snapshots"))
    edit_manifest(run, lambda manifest: manifest["result"].update(estimated_accuracy=estimate))
    section = ParsedReport(report(run, data=workspace / "ref")).find_section("Estimate")
    assert get_table_cells(section)["run", "Estimated without labels"].text == expected


def test_adapted_run_has_diagnostic_sections(page):
    captions = page.find_section("Can a checkpoint").iter("figcaption")
    assert [get_text(caption).split(":")[0] for caption in captions] == [
        "Validation",
        "Coverage",
        "Agreement",
    ]
    headings = page.find_section("Is a confident").iter("h3")
    assert list(map(get_text, headings)) == ["base and the start of crosscheck"]


def test_page_is_self_contained_and_has_no_absolute_path(workspace, page):
    assert (workspace / "crosscheck" / "report.html").is_file()
    links = [e.get(key) for e in page.root.iter() for key in ("src", "href") if e.get(key)]
    assert links and all(link.startswith(("data:image/png;", "#")) for link in links)
    assert not re.search(r"<script|url\(|@import", page.source)
    assert str(workspace.parent) not in page.source


@pytest.mark.parametrize("step", [0, 2])
def test_moved_run_without_snapshots_reports_selection_of_step_zero(workspace, tmp_path, step):
    run = tmp_path / "moved"
    shutil.copytree(workspace / "crosscheck", run, ignore=shutil.ignore_patterns("snapshots"))
    edit_manifest(run, lambda manifest: manifest["result"].update(selected_step=step))
    page = ParsedReport(report(run, data=workspace / "ref", split="test"))
    assert ("moved kept its starting model" in page.source) == (step == 0)
    assert ("moved", "B (test)") in get_table_cells(page.find_section("The gap"))
    assert "snapshots are gone" in get_text(page.find_section("Can a checkpoint"))


def test_sparse_data_omits_sections_and_markup_is_escaped(table_data, tmp_path):
    run = train(table_data, out=tmp_path / MARKUP, model="blind", steps=1).run
    page = ParsedReport(report(run, table_data))
    assert list(get_table_cells(page.find_section("Accuracy"))) == [(MARKUP, "A (val)")]
    for title in ("By question type", "By colour", "Is a confident", "Objects by"):
        assert "Left out" in get_text(page.find_section(title))
    assert page.root.find(".//script") is None
    for expected_text in (f"Is it {MARKUP}?", "<i>$x", "Data: <b>data"):
        assert expected_text in get_text(page.root)
    with pytest.raises(RedcubeError, match="no question with both an image and an answer"):
        report(run, split="test")


def test_run_without_evaluation_split_has_learning_curves(workspace, tmp_path):
    data = shutil.copytree(workspace / "ref", tmp_path / "train only")
    edit_manifest(
        data, lambda manifest: manifest.update(splits={"train": manifest["splits"]["train"]})
    )
    page = ParsedReport(report(workspace / "crosscheck", data=data, out=tmp_path / "page.html"))
    for title in ("Accuracy", "Is a confident", "Can a checkpoint"):
        assert "Left out" in get_text(page.find_section(title))
    assert page.find_section("Learning curves").find(".//img") is not None


def test_runs_on_different_data_are_not_compared(workspace, table_data, tmp_path):
    runs = [
        train(data, out=tmp_path / name, model="blind", steps=1).run
        for name, data in (("first", workspace / "ref"), ("second", table_data))
    ]
    page = ParsedReport(report(*runs))
    assert list(map(get_text, page.root.iter("h1"))) == ["Results on “ref”", "Results on “<b>data”"]
    assert "a blind model does not look" in page.source


def test_a_data_report_does_not_load_torch(table_data):
    code = "import sys, redcube; redcube.report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, table_data], check=True)
    assert (table_data / "report.html").is_file()


def test_only_an_existing_report_is_overwritten(workspace, table_data, tmp_path):
    output_path = tmp_path / "page.html"
    report(table_data, out=output_path)
    assert "Data: ref" in ParsedReport(report(workspace / "ref", out=output_path)).source
    output_path.write_text("<!doctype html>mine")
    for existing_path in (output_path, tmp_path):
        with pytest.raises(RedcubeError, match="already holds something else"):
            report(table_data, out=existing_path)
    with pytest.raises(RedcubeError, match="Cannot write"):
        report(table_data, out=output_path / "below.html")
    assert output_path.read_text() == "<!doctype html>mine"


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "at least one"),
        (["absent"], {}, "no run or data directory"),
        (["ref/train"], {}, "neither a redcube run"),
        (["ref"], {"split": "test"}, "no run is named"),
        (["base"], {"split": "tset"}, "Choose from: train, val, test, unseen"),
    ],
)
def test_invalid_arguments_raise_specific_errors(workspace, names, options, message):
    with pytest.raises(RedcubeError, match=message):
        report(*(workspace / name for name in names), **options)


def test_duplicate_directory_names_are_disambiguated(tmp_path):
    directories = [tmp_path / name for name in ("base", "a/run", "x/b/run", "y/b/run")]
    assert get_display_names(directories) == ["base", "a/run", "b/run (3)", "b/run (4)"]
