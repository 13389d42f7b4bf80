"""Each property of properties.py on a few fixed seeds. ci/torture/fuzz.py runs them for longer."""

import os
from unittest import mock

import pytest

from tests.support.harness import World
from tests.support.properties import PROPERTIES, check

CASES = {
    "payloads": 20,
    "transcripts": 60,
    "dialogues": 300,
    "queries": 25,
    "redaction": 3000,
    "innocence": 500,
    "storage": 14,
    "purging": 4,
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_it_holds(name, tmp_path):
    world = World(tmp_path.resolve())
    with mock.patch.dict(os.environ, world.env, clear=True):
        for seed in range(CASES[name]):
            check(name, seed, world.folder)
