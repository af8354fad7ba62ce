import numpy as np
import pytest
import torch
from PIL import Image

import redcube
from redcube import Dataset, RedcubeError
from redcube.cli import main
from redcube.evaluation.trace_images import render_trace_step
from redcube.logic.traces import DetectedObject, Trace, TraceStep
from redcube.models.nscl.detector import Detections, Detector

QUESTION = "What color is the shiny block?"  # "shiny" and "block" do not occur in clevr-ref.
EXPECTED_TOKENS = "scene filter_material[metal] filter_shape[cube] unique query_color".split()  # noqa: SIM905
GRAY_IMAGE = np.full((20, 30, 3), 200, np.uint8)


@pytest.fixture(scope="module", params=["tbd", "nscl"])
def run(request, tiny_ref):
    output_directory = tiny_ref.with_name(f"traced-{request.param}")
    return redcube.train(tiny_ref, out=output_directory, model=request.param, steps=2).run


def test_ask_prints_and_renders_each_trace_step(run, tiny_ref, tmp_path, capsys):
    image = tmp_path / "image.png"
    trace_image = tmp_path / "steps.png"
    Image.fromarray(Dataset(tiny_ref)["test"].images[0]).save(image)
    assert [step.token for step in redcube.ask(run, image, QUESTION).trace.steps] == EXPECTED_TOKENS
    main(["ask", str(run), str(image), QUESTION, "--picture", str(trace_image)])
    stdout = capsys.readouterr().out
    assert all(token in stdout for token in EXPECTED_TOKENS)
    with Image.open(trace_image) as grid:
        assert grid.width > grid.height > 400
    original_bytes = image.read_bytes()
    with pytest.raises(RedcubeError, match=r"new \.png file"):
        redcube.ask(run, image, QUESTION, picture=image)
    assert image.read_bytes() == original_bytes
    with pytest.raises(RedcubeError, match="banana"):
        redcube.ask(run, image, "What color is the banana?")
    with pytest.raises(RedcubeError, match="never learned"):
        redcube.ask(run, image, "How many things are there?")


@pytest.mark.parametrize("run", ["nscl"], indirect=True)
@pytest.mark.parametrize(
    ("present", "selection"), [([0, 0], "no object"), ([1, 1], "objects 1, 2"), ([1, 0], None)]
)
def test_ask_reports_a_missing_or_ambiguous_referent(run, present, selection, monkeypatch):
    boxes = torch.tensor([[[0.1, 0.1, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]]])
    detections = Detections(boxes, torch.tensor([present]).float())
    monkeypatch.setattr(Detector, "detect", lambda self, images: detections)
    result = redcube.ask(run, GRAY_IMAGE, "What color is the thing?")
    assert (result.answer == "no such object") == bool(selection)
    assert result.reason == (selection and f"scene selects {selection}: no single referent")


def test_report_includes_trace_steps(run, tmp_path):
    page = redcube.report(run, out=tmp_path / "page.html").report.read_text(encoding="utf-8")
    assert "Step by step" in page and "<figcaption>unique</figcaption>" in page


def test_film_returns_no_trace(tiny_run, tmp_path):
    question = "What color is the cube?"
    assert redcube.ask(tiny_run, GRAY_IMAGE, question).trace is None
    with pytest.raises(RedcubeError, match="no steps"):
        redcube.ask(tiny_run, GRAY_IMAGE, question, picture=tmp_path / "steps.png")


@pytest.mark.parametrize(
    "step", [TraceStep("a", attention=[[0, 0, 1, 1], [0, 0, 0, 0]]), TraceStep("a", weights=[1, 0])]
)
def test_rendered_step_highlights_the_attended_region(step):
    objects = [DetectedObject([0.5, 0, 1, 0.5], ""), DetectedObject([0, 0.5, 0.5, 1], "")]
    trace_image = render_trace_step(GRAY_IMAGE, Trace([step], objects), step)
    assert trace_image[30::130, 30::230, 0].tolist() == [[50, 200], [50, 50]]
