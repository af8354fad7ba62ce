from dataclasses import replace

import pytest
import torch

import redcube
from redcube import Dataset, Run, Vocabulary
from redcube.logic import Program
from redcube.models.programs.generator import MAX_TOKENS, Grammar, ProgramGenerator
from redcube.training.objectives.components import COMPONENT_SPECS, ComponentSpec
from redcube.training.objectives.program_generator import ProgramGeneratorObjective
from redcube.worlds.clevr.schema import SCHEMA


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("full") / "data"
    split = Dataset(
        redcube.generate("clevr-full", out=output_directory, images=20, size="24x16").data
    )["train"]
    return [question for example in split for question in example.questions]


def build_untrained_generator(questions, published):
    torch.manual_seed(0)
    vocabulary = Vocabulary().extend([question.text for question in questions], [])
    return ProgramGenerator(vocabulary, SCHEMA, published)


def test_program_encoding_round_trips(questions):
    grammar = Grammar(SCHEMA)
    assert all(
        grammar.decode_program(iter(grammar.encode_program(question.program))) == question.program
        for question in questions
    )


@pytest.mark.parametrize("published", [False, True])
def test_untrained_generator_outputs_well_formed_programs(questions, published):
    for program in build_untrained_generator(questions, published)(
        [question.text for question in questions[:30]]
    ):
        assert Program.parse(str(program)).question_type
        assert len(list(program.iterate_nodes())) <= MAX_TOKENS


@pytest.mark.parametrize("published", [False, True])
def test_padding_does_not_change_loss(questions, published):
    generator = build_untrained_generator(questions, published)
    batch = questions[:6]
    lengths = torch.tensor([len(list(question.program.iterate_nodes())) for question in batch])
    unbatched_losses = torch.stack(
        [generator.compute_loss([question.text], [question.program]) for question in batch]
    )
    batched_loss = generator.compute_loss(
        [question.text for question in batch], [question.program for question in batch]
    )
    torch.testing.assert_close(batched_loss, (unbatched_losses * lengths).sum() / lengths.sum())


def test_generator_learns_clevr_ref_and_provides_programs_to_tbd(tiny_ref, tmp_path, monkeypatch):
    def build_longer_objective(generator, context):
        return ProgramGeneratorObjective(generator, replace(context, steps=500))

    monkeypatch.setitem(
        COMPONENT_SPECS, ProgramGenerator, ComponentSpec("generator", build_longer_objective)
    )
    run = redcube.train(tiny_ref, out=tmp_path, model="tbd", programs="learned", steps=1).run
    assert Run(run).manifest["parts"]["generator"]["exact_match"] > 0.95
    assert "exact parser" not in Run(run).manifest["supervision"]
    example = Dataset(tiny_ref)["test"][0]
    trace = redcube.ask(run, example.image, example.questions[0].text).trace
    assert " ".join(step.token for step in trace.steps) == str(example.questions[0].program)
