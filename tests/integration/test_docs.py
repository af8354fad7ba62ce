import csv
import dataclasses
import inspect
import re
import runpy
import shlex
import shutil
import typing
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import redcube
from redcube import cli

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                heading.lower().replace(",", "").replace(" ", "-") for heading in headings
            ]


def test_the_documented_shapeworld_task_generates(tmp_path):
    page = (ROOT / "docs" / "shapeworld.md").read_text(encoding="utf-8")
    (tmp_path / "task.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    data = redcube.generate(tmp_path / "task.toml", out=tmp_path / "data", images=8).data
    assert redcube.check(data).splits["train"].agree == 8


def test_the_documented_task_file_generates(tmp_path):
    page = (ROOT / "docs" / "generating.md").read_text(encoding="utf-8")
    (tmp_path / "task.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    data = redcube.generate(tmp_path / "task.toml", out=tmp_path / "data", images=8, size="24x16")
    assert {"color": "orange", "material": "metal"} in redcube.Dataset(data.data).held_out


# Options that make each command fast. Later options take precedence.
FAST_OPTIONS = {
    "generate": "--images 24 --size 32x32",
    **dict.fromkeys(["train", "pretrain", "gan", "adapt"], "--steps 1"),
    "study": "--only",
}
# These need a download, a cluster, outside data or an idle machine, so they are only parsed.
PARSE_ONLY_PATTERN = re.compile(
    r"--encoder|--ray|bench|render|ShapeWorld/|data/theirs|'shapeworld-\*'"
)
PLACEHOLDER_PATTERN = re.compile(r"\b(PATH|DATA|DIR)\b|CLEVR_val")


@pytest.fixture(scope="module")
def example_files(tiny_ref, tmp_path_factory):
    """The files that pages assume to exist."""
    directory = tmp_path_factory.mktemp("reader")
    rows = [("image", "question", "answer", "split")]
    for name in ("photos", "shifted"):
        (directory / name).mkdir()
    for row, example in enumerate(redcube.Dataset(tiny_ref)["val"]):
        for name in (f"photos/{row}.png", f"shifted/{row}.png", "picture.png"):
            Image.fromarray(example.image).save(directory / name)
        split = "train" if row % 4 else "val"
        rows += [(f"photos/{row}.png", q.text, q.answer, split) for q in example.questions]
    with (directory / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    for name, task in ("spatial", "simple-spatial"), ("relational", "relational"):
        redcube.generate(f"shapeworld-{task}", out=directory / "data" / name, images=8)
    return directory


RUNNABLE_PAGES = [
    page
    for page in PAGES
    if re.search(r"```python|^redcube (?!\w+ (PATH|DATA|FILE))", page.read_text("utf-8"), re.M)
]


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
def test_documented_commands_run(page, example_files, tiny_ref, tiny_run, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    shutil.copytree(ROOT / "results", tmp_path / "results")
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    for path, source in ("data/ref", tiny_ref), ("runs/base", tiny_run):
        if f"--out {path}\n" not in text:
            shutil.copytree(source, tmp_path / path)
    if "--out data/relational" in text:
        shutil.rmtree(tmp_path / "data/relational")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("redcube.adaptation.base.COVERAGE_IMAGES", 10)
    monkeypatch.setattr("redcube.loaders.streaming.VAL_IMAGES", 4)
    monkeypatch.setattr("redcube.loaders.streaming.MAX_SAMPLE_IMAGES", 8)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for name in ("train", "adapt"):
        monkeypatch.setitem(vars(redcube), name, partial(getattr(redcube, name), steps=1))
    namespace = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if language == "toml":
            Path("small-cubes.toml").write_text(block)
        elif language == "python" and not PLACEHOLDER_PATTERN.search(block):
            exec(block.replace('Dataset("data")', 'Dataset("data/ref")'), namespace)
        elif language == "sh":
            for line in re.findall(r"^(?:torchrun .* )?redcube (.*)", block, re.M):
                run_documented_command(line)


def run_documented_command(line):
    words = shlex.split(line, comments=True)
    if PARSE_ONLY_PATTERN.search(line) and not PLACEHOLDER_PATTERN.search(line):
        cli.parse_command(words[0], words[1:])
    elif not PLACEHOLDER_PATTERN.search(line):
        cli.main([*words, *FAST_OPTIONS.get(words[0], "").split()])


def test_the_references_name_every_option_field_and_public_name():
    page = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    for name, command in cli.COMMANDS.items():
        head, _, options, result = re.search(rf"^\| `{name}\b.*", page, re.M)[0].split("|")[1:5]
        documented_options = {
            option.replace("-", "_") for option in re.findall(r"--([\w-]+)", options)
        }
        fields = [field.name for field in dataclasses.fields(command)][1:]
        assert documented_options == set(fields[len(head.split()) - 1 :])
        return_type = inspect.signature(redcube.get_command_function(name)).return_annotation
        for result_type in typing.get_args(return_type) or [return_type]:
            assert set(re.findall(r"\w+", result)) <= {
                f.name for f in dataclasses.fields(result_type)
            }
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in redcube.__all__ if not re.search(f"`{name}[`(]", page)] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "generate_reference.py")
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == script["format_reference"]()
