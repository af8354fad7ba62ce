"""Fault tolerance: signals to subprocesses, a full disk, and a concurrent writer."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import redcube
from redcube import RedcubeError
from redcube.cli import main
from redcube.runtime.device import limit_threads
from redcube.storage.directories import MANIFEST_FILENAME, is_finished
from redcube.training.checkpoints import CHECKPOINT_FILENAME
from redcube.utils.workers import LocalExecutor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and devices")

COMMANDS = {
    "generate": "generate shapeworld-simple-spatial --images 600 --size 32x32 --workers 2",
    "train": "train {data} --steps 30 --resume",
    "stream": "train shapeworld-single-shape --model blind --steps 60 --resume",
    "adapt": "adapt {run} --unlabeled {data}:test --steps 10 --resume",
    "gan": "gan {data}:test --image-size 24x16 --steps 10 --resume",
}

# Runs the CLI, and suspends it inside the first atomic write after a file matches the glob argv[1].
SUSPENDING_CLI = """
import glob, os, signal, sys
from redcube.cli import main

def fsync_and_suspend(descriptor):
    fsync(descriptor)
    if glob.glob(sys.argv[1], root_dir=sys.argv[-1]):
        os.fsync = fsync
        signal.raise_signal(signal.SIGSTOP)

fsync = os.fsync
os.fsync = fsync_and_suspend
main(sys.argv[2:])
"""


@pytest.fixture
def build_arguments(tiny_ref, tiny_run):
    def build(name, output_directory):
        arguments = (word.format(data=tiny_ref, run=tiny_run) for word in COMMANDS[name].split())
        return [*arguments, "--out", str(output_directory)]

    return build


@pytest.fixture
def start_suspended(build_arguments):
    """Start a command in its own process group, and wait until it suspends on `file_pattern`."""
    processes = []

    def start(name, output_directory, file_pattern):
        # Two threads give a stream one worker, and leave torch one.
        thread_limit = {"OMP_NUM_THREADS": "2"} if name == "stream" else {}
        arguments = build_arguments(name, output_directory)
        process = subprocess.Popen(
            [sys.executable, "-c", SUSPENDING_CLI, file_pattern, *arguments],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env=os.environ | thread_limit,
            # A shell's background jobs inherit SIG_IGN for SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        processes.append(process)
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, process.stderr.read()
        return process

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stderr.close()


@pytest.fixture
def create_reference(build_arguments, tmp_path):
    """Return the output directory of the same command without an interruption."""

    def create(name):
        main(build_arguments(name, tmp_path / "reference"))
        return tmp_path / "reference"

    return create


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("name", ["generate", "train", "adapt", "gan"])
def test_a_killed_command_resumes_to_the_same_bytes(
    name, build_arguments, start_suspended, create_reference, wait_until, contents, tmp_path
):
    output_directory = tmp_path / "killed"
    progress_pattern = "*/parts/examples-*" if name == "generate" else "history.json"
    # `adapt` and `gan` begin their directories as `train` does, so they are killed only once.
    early_patterns = [MANIFEST_FILENAME] if name in ("generate", "train") else []
    for file_pattern in (*early_patterns, progress_pattern):
        process = start_suspended(name, output_directory, file_pattern)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        assert not is_finished(output_directory)
        assert any(output_directory.glob(progress_pattern)) == (file_pattern == progress_pattern)
        wait_until(lambda: all(map(has_exited, children)), 30)  # noqa: B023
    main(build_arguments(name, output_directory))
    assert contents(output_directory) == contents(create_reference(name))


@pytest.mark.parametrize(
    ("name", "signal_number"), [("stream", signal.SIGINT), ("train", signal.SIGTERM)]
)
def test_a_signal_saves_the_current_step(
    name, signal_number, build_arguments, start_suspended, create_reference, contents, tmp_path
):
    output_directory = tmp_path / "interrupted"
    process = start_suspended(name, output_directory, CHECKPOINT_FILENAME)
    os.killpg(process.pid, signal_number)
    process.send_signal(signal.SIGCONT)
    stderr = process.communicate()[1]
    assert process.returncode == 130
    assert f"is saved in {output_directory}" in stderr
    assert "--resume" in stderr
    assert "Traceback" not in stderr
    with limit_threads(1) if name == "stream" else nullcontext():
        main(build_arguments(name, output_directory))
        assert contents(output_directory) == contents(create_reference(name))


@pytest.mark.parametrize("file", [CHECKPOINT_FILENAME, "history.json"])
def test_a_full_disk_loses_no_earlier_checkpoint(file, tiny_ref, tiny_run, tmp_path, stop_at):
    with stop_at(10):
        redcube.train(tiny_ref, out=tmp_path, steps=30)
    previous_checkpoint = (tmp_path / CHECKPOINT_FILENAME).read_bytes()
    (tmp_path / f".{file}.partial").symlink_to("/dev/full")
    with pytest.raises(RedcubeError, match=f"Cannot write to .*{file}: No space left"):
        redcube.train(tiny_ref, out=tmp_path, steps=30, resume=True)
    assert (tmp_path / CHECKPOINT_FILENAME).read_bytes() == previous_checkpoint
    redcube.train(tiny_ref, out=tmp_path, steps=30, resume=True)
    for name in ("model.safetensors", "history.json"):
        assert Path(tmp_path, name).read_bytes() == Path(tiny_run, name).read_bytes()


def test_a_concurrent_command_is_rejected(build_arguments, start_suspended, tmp_path, capsys):
    start_suspended("generate", tmp_path, MANIFEST_FILENAME)
    with pytest.raises(SystemExit):
        main(build_arguments("generate", tmp_path))
    assert "Another command is writing" in capsys.readouterr().err


def test_a_kill_while_finishing_leaves_no_checkpoint_behind(tiny_ref, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / CHECKPOINT_FILENAME).touch()
    redcube.train(tiny_ref, out=run, steps=30, resume=True)
    assert not (run / CHECKPOINT_FILENAME).exists()


def test_a_slow_consumer_limits_the_submitted_jobs(monkeypatch):
    with ThreadPoolExecutor(2) as thread_pool:
        pool = Mock(wraps=thread_pool)
        monkeypatch.setattr(
            "redcube.utils.workers.create_process_pool", lambda count: nullcontext(pool)
        )
        results = {}
        for job, result in LocalExecutor(2).map(str, range(50)):
            assert pool.submit.call_count == min(len(results) + 4, 50)
            results[job] = result
    assert results == {job: str(job) for job in range(50)}


def test_a_killed_local_worker_gives_one_message():
    with pytest.raises(RedcubeError, match="worker process was killed"):
        list(LocalExecutor(2).map(signal.raise_signal, [signal.SIGKILL] * 2))
