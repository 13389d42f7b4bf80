"""The skill that `init` gives to the agents that take one, and `uninstall` takes back."""

import re

import pytest

from tests.support.harness import WINDOWS, snapshot
from tests.support.tasks import OAUTH, leave

pytestmark = pytest.mark.skipif(WINDOWS, reason="`init --yes` edits the real registry there")


def skill_in(world, home):
    return world.home / home / "skills" / "ai-memory" / "SKILL.md"


def homes_with_it(world):
    return sorted(file.parents[2].name for file in world.home.glob("*/skills/*/SKILL.md"))


def set_up(world, *homes):
    for home in homes:
        (world.home / home).mkdir(exist_ok=True)
    return world.run("init", "--yes").stdout


def test_it_goes_where_each_agent_reads_it_once_and_is_taken_back(world):
    set_up(world)
    assert homes_with_it(world) == []
    set_up(world, ".claude")
    assert homes_with_it(world) == [".claude"]
    set_up(world, ".codex", ".gemini")
    assert homes_with_it(world) == [".agents", ".claude"]
    before = snapshot(world.home)
    assert "skill" not in set_up(world).lower()
    world.run("uninstall")
    assert snapshot(world.home) == before
    world.run("uninstall", "--only", "skill", "--agent", "codex", "--apply")
    assert homes_with_it(world) == [".claude"]
    world.run("uninstall", "--apply")
    assert [*world.home.glob("*/skills/*")] == []


def test_it_is_short_and_its_commands_run_as_written(world):
    set_up(world, ".claude")
    leave(world, OAUTH)
    text = skill_in(world, ".claude").read_text("utf-8")
    assert text.startswith("---\nname: ai-memory\ndescription:") and len(text.split()) < 300
    for name in ("search", "reflect --print"):
        line = re.search(rf"`([^`]* {name}[^`]*)`", text)[1].replace("…", "login")
        done = world.run("-c", line, program="/bin/sh", env={"AI_MEMORY_DATA_DIR": None})
        assert "OAuth" in done.stdout


def test_one_that_names_another_place_is_brought_up_to_date(world):
    set_up(world, ".claude")
    world.env["AI_MEMORY_DATA_DIR"] = str(world.folder / "moved")
    set_up(world)
    text = skill_in(world, ".claude").read_text("utf-8")
    assert str(world.folder / "moved") in text and str(world.data) not in text


def test_an_edited_one_and_someone_elses_stay_as_they_are(world):
    set_up(world, ".claude", ".codex")
    edited, foreign = skill_in(world, ".claude"), skill_in(world, ".agents")
    texts = {edited: edited.read_bytes() + b"\nSearch in German too.\n", foreign: b"My own.\n"}
    for file, text in texts.items():
        file.write_bytes(text)
    set_up(world)
    assert {file: file.read_bytes() for file in texts} == texts
    world.run("uninstall", "--apply")
    assert {file: file.read_bytes() for file in texts} == texts
