"""`session erase` takes one session out of the store, and leaves the others."""

from tests.support.remembering import texts
from tests.support.tasks import OAUTH, leave, listed
from tests.support.transcript_builders import Claude


def traces(world, word):
    files = (path for path in world.data.rglob("*") if path.is_file())
    return [path for path in files if word in (path.name.encode() + path.read_bytes()).lower()]


def test_its_log_its_page_and_its_rule_go_and_its_transcript_brings_nothing_back(world):
    leave(world, OAUTH)
    log = Claude(world)
    log.prompt("Remember that the zanzibar deal closes in May.")
    log.reply("Noted: zanzibar.")
    log.hooks.end()
    world.run("maintain")
    assert texts(world)
    refused = world.run("session", "erase", log.id, check=False)
    assert "--confirm" in refused.stderr and traces(world, b"zanzibar")
    world.run("session", "erase", log.id, "--confirm")
    assert traces(world, b"zanzibar") == []
    world.run("import", "sessions")
    log.hooks.start("resume")
    world.run("maintain")
    assert traces(world, b"zanzibar") == []
    assert [entry["title"] for entry in world.json("sessions")] == [OAUTH]


def test_a_session_that_continued_it_keeps_only_its_own_words(world):
    leave(world, "Draft the zanzibar contract")
    erased = listed(world, "Draft")["id"]
    leave(world, "continue", "The signature page is ready.", agent="codex")
    world.run("maintain")
    world.run("session", "erase", erased, "--confirm")
    assert "The signature page is ready." in world.handoff("claude-code")
    assert len(world.json("search", "signature")) == 1 and world.json("lint") == []
    assert traces(world, b"zanzibar") == []


def test_an_unknown_or_empty_id_erases_nothing(world):
    leave(world, OAUTH)
    for wanted in ("0badc0de", ""):
        assert world.run("session", "erase", wanted, "--confirm", check=False).returncode
    assert OAUTH in world.handoff()
