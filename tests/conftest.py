import pytest

from tests.support.harness import BINARY, PROGRAM, World


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """The unpacked program, which is what installed hooks call."""
    assert BINARY.exists(), f"{BINARY} is missing; run `make build`"
    world = World(tmp_path_factory.mktemp("runtime"))
    world.run("init")
    return next(world.data.glob(f"runtime/*/{PROGRAM}"))


@pytest.fixture
def world(tmp_path_factory, runtime):
    """Not in `tmp_path`: a handoff names its store, and that path has the words of the test."""
    return World(tmp_path_factory.mktemp("world").resolve(), runtime)
