import signal

import pytest

from tests.support.forking import WarmProcess
from tests.support.harness import ALL_FROZEN, BINARY, World, unpacked

# A shell starts a background job deaf to Ctrl-C, and so would be each program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """The unpacked executable, and unless all tests run frozen, a warm process in its place."""
    program = unpacked(tmp_path_factory.mktemp("runtime"))
    if ALL_FROZEN:
        yield program
    else:
        with WarmProcess(program) as World.warm:
            yield program


@pytest.fixture(autouse=True)
def is_frozen(request, monkeypatch):
    """Whether this test must start the executable itself for every call."""
    folder = request.path.parent.name
    if found := folder in ("frozen", "real_clients") or request.node.get_closest_marker("frozen"):
        request.getfixturevalue("runtime")
        monkeypatch.setattr(World, "warm", None)
    return bool(found)


@pytest.fixture
def world(tmp_path_factory, runtime, is_frozen):
    """Not in `tmp_path`: a handoff names its store, and that path has the words of the test."""
    world = World(tmp_path_factory.mktemp("world").resolve(), runtime)
    if is_frozen:
        world.installer = BINARY
    return world
