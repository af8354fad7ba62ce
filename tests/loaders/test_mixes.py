from collections import Counter

import numpy as np
import pytest

import redcube
from redcube import RedcubeError, Run, Stage
from redcube.loaders.mixture import Mixture, MixtureSampler, open_training_data, parse_stages


@pytest.fixture(autouse=True)
def reduce_sample_sizes(monkeypatch):
    monkeypatch.setattr("redcube.loaders.streaming.VAL_IMAGES", 4)
    monkeypatch.setattr("redcube.loaders.streaming.MAX_SAMPLE_IMAGES", 8)
    monkeypatch.setattr("redcube.training.trainer.EVALUATION_COUNT", 2)


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    out = tmp_path_factory.mktemp("captions") / "a=b"
    return redcube.generate("shapeworld-simple-spatial", out=out, images=40).data


def test_arguments_are_parsed_into_stages(captions):
    assert parse_stages(["a", "then=3", "a", "b=2", captions]) == [
        Stage([("a", 1)]),
        Stage([("a", 1), ("b", 2), (str(captions), 1)], 3),
    ]
    assert len(parse_stages("shapeworld-*")[0].parts) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "then"], "before and after"),
        (["then", "a"], "before and after"),
        ([], "Specify a data directory"),
        (["a=0", "b"], "above 0"),
        (["a=nan", "b"], "above 0"),
        (["a=x"], "'x' is not a numeric weight"),
        (["shapeworld-number"], "Unknown task"),
        (["nowhere"], "no data directory at nowhere"),
    ],
)
def test_invalid_mixture_error_names_the_cause(tmp_path, arguments, message):
    with pytest.raises(RedcubeError, match=message):
        redcube.train(arguments, out=tmp_path / "run")


def test_each_stage_samples_by_its_weights_across_worlds(captions, tiny_ref):
    with open_training_data(
        [captions, "then=3", captions, f"{tiny_ref}=3"], seed=0
    ) as training_data:

        def compute_caption_fraction(progress):
            images, questions_by_image = training_data.get_sampler(progress).request_batch(
                np.random.default_rng(0), 400
            )()
            assert images.shape == (400, 32, 48, 3)
            return (
                Counter(questions[0].text.endswith(" .") for questions in questions_by_image)[True]
                / 400
            )

        assert compute_caption_fraction(0) == compute_caption_fraction(0.24) == 1
        assert compute_caption_fraction(0.25) == pytest.approx(0.25, abs=0.06)
        assert {"yes", "cube"} <= set(training_data.build_vocabulary().answers)


def test_a_stream_repeats_no_scene_and_resumes_exactly(tmp_path, stop_at):
    with open_training_data("shapeworld-single-shape", seed=0) as training_data:
        images, _ = training_data.sampler.request_batch(np.random.default_rng(0), 50)()
        assert len({image.tobytes() for image in [*images, *training_data.split.images]}) == 58

    arguments = ["shapeworld-single-shape", "then", "shapeworld-existential"]
    uninterrupted = redcube.train(arguments, out=tmp_path / "uninterrupted", steps=4)
    with stop_at(3):
        redcube.train(arguments, out=tmp_path / "interrupted", steps=4)
    interrupted = redcube.train(arguments, out=tmp_path / "interrupted", steps=4, resume=True)
    assert Run(interrupted.run).history == Run(uninterrupted.run).history
    assert uninterrupted.val == uninterrupted.components["shapeworld-existential"]
    with pytest.raises(RedcubeError, match="a mix or a stream"):
        Run(uninterrupted.run).find_labeled_data()


def test_mixture_with_another_world_preserves_word_ids(tmp_path, tiny_ref, tiny_run, captions):
    run = Run(redcube.train([tiny_ref, captions], out=tmp_path / "run", init=tiny_run, steps=2).run)
    initial_vocabulary = Run(tiny_run).vocabulary
    assert (
        run.vocabulary.words[: len(initial_vocabulary.words)] == initial_vocabulary.words
        and "above" in run.vocabulary.words
    )
    scores = redcube.evaluate(run, data=captions, split="train")
    assert sum(group.questions for group in scores.by_construction.values()) == scores.questions
    assert set(scores.by_construction) == {
        f"stands[{relation}]" for relation in ("left", "right", "above", "below")
    }


def test_model_for_another_world_is_rejected(tmp_path, captions, tiny_ref):
    for model, data in ("nscl", [tiny_ref, captions]), ("graph", tiny_ref):
        with pytest.raises(RedcubeError, match=f"The model {model} is for"):
            redcube.train(data, out=tmp_path / "run", model=model)


@pytest.mark.parametrize(("weight", "expected"), [(1, 0.01 / 0.52), (3, 0.75)])
def test_graph_model_reweights_equal_mixture_by_error(
    weight, expected, captions, tmp_path, monkeypatch, stop_at
):
    other = redcube.generate("shapeworld-single-shape", out=tmp_path / "other", images=9).data
    metrics = {"val": 0.75, f"val: {other}": 1.0, f"val: {captions}": 0.5}
    monkeypatch.setattr(Mixture, "validate", lambda training_data, predictor: metrics)
    sampled_weights = []
    request_batch = MixtureSampler.request_batch

    def record_weight(sampler, *args):
        sampled_weights.append(sampler.weights[0])
        return request_batch(sampler, *args)

    monkeypatch.setattr(MixtureSampler, "request_batch", record_weight)
    options = {"data": [f"{other}={weight}", captions], "model": "graph", "steps": 4}
    uninterrupted = redcube.train(out=tmp_path / "uninterrupted", **options).run
    assert (sampled_weights[0], sampled_weights[-1]) == pytest.approx(
        (weight / (weight + 1), expected)
    )
    with stop_at(3):
        redcube.train(out=tmp_path / "interrupted", **options)
    interrupted = redcube.train(out=tmp_path / "interrupted", resume=True, **options).run
    assert Run(interrupted).history == Run(uninterrupted).history
