import os
import socket
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

import redcube

REAL_CLEVR = Path(__file__).parents[2] / "shared" / "data" / "clevr"

# Many tests compare runs byte for byte, which a GPU does not guarantee.
os.environ.setdefault("REDCUBE_DEVICE", "cpu")

# The files that train models, start processes or sample many scenes.
SLOW_TEST_PATTERNS = (
    *("integration/*", "studies/*", "benchmarks/*", "gan/*", "cli/*", "loaders/*"),
    *("adaptation/test_adaptation.py", "adaptation/test_crosscheck.py", "*/test_caption_check.py"),
    *("models/test_program_*", "models/test_encoders.py", "models/test_graph.py"),
    *("*/test_training.py", "*/test_seen_images.py", "*/test_exporting.py"),
    *("*/test_shapeworld.py", "*/test_questions.py", "*/test_renderer.py"),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.path.match, SLOW_TEST_PATTERNS)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_clevr():
    """A subset of the CLEVR v1.0 release, read in place."""
    if not REAL_CLEVR.is_dir():
        pytest.skip(f"the real CLEVR sample is not at {REAL_CLEVR}")
    return REAL_CLEVR


@pytest.fixture(scope="session")
def tiny_ref(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny") / "ref"
    return redcube.generate("clevr-ref", out=out, images=80, size="48x32").data


@pytest.fixture(scope="session")
def tiny_run(tiny_ref):
    return redcube.train(tiny_ref, out=tiny_ref.with_name("run"), steps=30).run


@pytest.fixture
def stop_at():
    """A context in which training is interrupted before `stop_step`."""

    @contextmanager
    def interrupt_training(stop_step, expected=True):
        from redcube.training import trainer

        train_step = trainer.train_step

        def train_step_or_interrupt(objective, seed, step):
            if step == stop_step:
                raise InterruptedError
            return train_step(objective, seed, step)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "train_step", train_step_or_interrupt)
            with pytest.raises(InterruptedError) if expected else nullcontext():
                yield

    return interrupt_training


@pytest.fixture(scope="session")
def shapeworld_examples():
    """ShapeWorld's eight example sets, read in place."""
    if not (directory := REAL_CLEVR.with_name("shapeworld")).is_dir():
        pytest.skip(f"ShapeWorld's example sets are not at {directory}")
    return directory


@pytest.fixture(scope="session")
def real_shapeworld(shapeworld_examples, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "shapeworld"
    return redcube.Dataset(redcube.import_data(shapeworld_examples, out=out).data)


@pytest.fixture(scope="session")
def free_port():
    def find_free_port():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find_free_port


@pytest.fixture(scope="session")
def wait_until():
    """Poll `condition` until it returns a truthy value, and return that value."""

    def wait(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, f"condition not met within {timeout} s"
            time.sleep(0.005)
        return result

    return wait


@pytest.fixture(scope="session")
def contents():
    """Read a directory's files, except hidden files and timestamped event logs."""

    def read_files(directory):
        files = (path for path in directory.rglob("[!.]*") if path.is_file())
        return {
            path.relative_to(directory): path.read_bytes()
            for path in files
            if path.parent.name != "events"
        }

    return read_files
