"""A pytest plugin that thins out the suite, since Wine starts every program slowly."""

from itertools import groupby

import pytest

WHOLE_FILES = ("test_windows.py", "test_portable.py", "test_runtime.py")
SLOWEST_FILE = "test_runtime.py"  # it builds a second .exe, and should not start last


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases", type=int, default=0, help="run at most this many of each test")
    parser.addoption("--every", type=int, default=1, help="run only one in so many tests")


def sample(cases: list[pytest.Item], most: int) -> list[pytest.Item]:
    return cases[:: -(-len(cases) // most)] if most else cases


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    tests = [[*cases] for _, cases in groupby(items, lambda item: item.nodeid.partition("[")[0])]
    kept = []
    for number, cases in enumerate(tests):
        if cases[0].path.name in WHOLE_FILES:
            kept += cases
        elif number % config.getoption("every") == 0:
            kept += sample(cases, config.getoption("cases"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = sorted(kept, key=lambda item: item.path.name != SLOWEST_FILE)
