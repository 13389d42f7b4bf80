"""Hooks that the first release installed keep working beside, and after, a newer download."""

import json
import shutil

from tests.support.remembering import remember, say


def test_the_first_releases_hooks_can_read_the_recall_index(world):
    remember(world, "Never use floats for money.")
    [index] = world.data.glob("local/shelves/*.jsonl")
    header, rule = map(json.loads, index.read_bytes().splitlines()[:2])
    assert (header["v"], header["count"]) == (1, 1)  # with any other `v` they tell no rule
    needed = "id text at expires stands rank weight session is_disputed files file stamp"
    assert rule.keys() >= {*needed.split()}


def test_codex_hooks_are_not_rewritten_for_a_title_which_would_cost_their_trust(world):
    world.installer = world.program
    world.run("install-hooks", "--agent", "codex", "--apply")
    file = world.home / ".codex" / "hooks.json"
    settings = json.loads(file.read_bytes())
    for [group] in settings["hooks"].values():
        del group["hooks"][0]["statusMessage"]
    file.write_text(json.dumps(settings), "utf-8")
    world.run("install-hooks", "--agent", "codex", "--apply")
    assert json.loads(file.read_bytes()) == settings


def test_an_erasure_that_the_first_release_only_noted_is_carried_out(world):
    say(world, "Prepare the zanzibar papers.")
    [session] = world.json("sessions")
    shutil.copytree(world.data / "journal", unerased := world.folder / "unerased")
    world.run("session", "erase", session["id"], "--confirm")
    shutil.copytree(unerased, world.data / "journal", dirs_exist_ok=True)
    file = world.data / "local" / "erased.json"
    noted = {"v": 1, "ids": json.loads(file.read_bytes())["ids"], "at": 4_000_000_000_000}
    file.write_text(json.dumps(noted), "utf-8")
    world.run("maintain")
    assert b"zanzibar" not in world.stored_bytes()
