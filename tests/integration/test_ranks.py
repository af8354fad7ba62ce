"""Compare training in two processes under torchrun with training in one process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from redcube import Run

JOB_SCRIPT = Path(__file__).with_name("ranked_job.py")


@pytest.fixture(scope="module")
def create_torchrun_arguments(free_port):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    return lambda: [*launcher, "--master-addr", "127.0.0.1", "--master-port", str(free_port())]


def run_python(*arguments):
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def output_directories(tiny_ref, tiny_run, create_torchrun_arguments, tmp_path_factory):
    single = tmp_path_factory.mktemp("single")
    distributed = tmp_path_factory.mktemp("distributed")
    run_python(JOB_SCRIPT, tiny_ref, tiny_run, single)
    run_python(*create_torchrun_arguments(), JOB_SCRIPT, tiny_ref, tiny_run, distributed)
    return single, distributed


def read_observations(directory, rank=0):
    return json.loads((directory / f"{rank}.json").read_text())


@pytest.mark.parametrize(
    "weights",
    ["train/model", "disco/snapshots/4", "no_pseudo_labels/snapshots/4"],
)
def test_two_ranks_match_the_weights_of_one_process(output_directories, weights):
    single, distributed = (
        load_file(directory / f"{weights}.safetensors") for directory in output_directories
    )
    torch.testing.assert_close(distributed, single, atol=2e-4, rtol=0)


def test_every_question_is_processed_by_exactly_one_rank(output_directories):
    single, distributed = output_directories
    question_counts = [read_observations(distributed, rank)["questions"] for rank in (0, 1)]
    assert sum(question_counts) == read_observations(single)["questions"]
    assert min(question_counts) > 0.4 * sum(question_counts)


@pytest.mark.parametrize("run", ["disco", "no_pseudo_labels"])
def test_threshold_and_coverage_are_independent_of_world_size(output_directories, run):
    single, distributed = (Run(directory / run) for directory in output_directories)
    assert distributed.manifest["threshold"] == pytest.approx(
        single.manifest["threshold"], abs=1e-4
    )
    for actual, expected in zip(distributed.history, single.history, strict=True):
        assert actual["val"] == expected["val"]
        assert actual["coverage"] == pytest.approx(expected["coverage"], abs=0.005)


def test_batch_norm_state_stays_synchronized_after_interrupt_and_resume(
    output_directories, contents
):
    first, second = (read_observations(output_directories[1], rank) for rank in (0, 1))
    assert first["steps_before_interrupt"] == second["steps_before_interrupt"] == 1
    assert first["states"] == second["states"] and len(set(first["states"])) == 4
    assert contents(output_directories[1] / "resumed") == contents(
        output_directories[1] / "uninterrupted"
    )


def test_evaluation_runs_on_one_rank_without_collectives(output_directories):
    assert (
        read_observations(output_directories[1])["accuracy"]
        == read_observations(output_directories[0])["accuracy"]
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_receives_the_error(output_directories, rank):
    observations = read_observations(output_directories[1], rank)
    assert (
        "other settings" in observations["existing_output_error"]
        and "same data and settings" in observations["config_mismatch_error"]
    )


def test_the_command_prints_one_result(tiny_ref, create_torchrun_arguments, tmp_path):
    command = ["train", tiny_ref, "--out", tmp_path, "--model", "tbd", "--steps", "3", "--json"]
    result = json.loads(run_python(*create_torchrun_arguments(), "-m", "redcube", *command))
    assert result["val"] == Run(tmp_path).manifest["result"]["val"]
    assert len(list((tmp_path / "events").iterdir())) == 1
