"""Nothing is sent until the user allows it. Once they have, `reflect` runs by itself."""

import json
import re
import time

import pytest

from tests.support.harness import WINDOWS, assert_in_order
from tests.support.mock_provider import FakeAgent
from tests.support.remembering import (
    COUPONS,
    DECISION,
    RULE,
    UV,
    answer,
    digest,
    imported,
    long_history,
    on_screen,
    refusal,
    say,
    worked,
)
from tests.support.serving import eventually
from tests.support.terminal import init_at_a_terminal
from tests.support.transcript_builders import Codex


@pytest.fixture
def claude(world):
    """Two new turns are enough for a run."""
    world.data.mkdir()
    (world.data / "settings.toml").write_text("[reflect]\nturns = 2\nbatches = 1\n")
    return FakeAgent(world)


def allowed(world, **options):
    return world.json("status", **options)["reflect"]["allowed"]


def next_day(world):
    file = world.data / "local" / "reflections.json"
    runs = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(
        json.dumps({k: run | {"at": run["at"] - 86_400_001} for k, run in runs.items()})
    )


def allow(world, *flags):
    """Yesterday, when there was one turn to read."""
    imported(world, ("Set the shop up", "It is set up."), days=20)
    world.run("reflect", "--yes", *flags)
    next_day(world)


def test_it_says_what_would_go_to_whom_and_sends_nothing_unasked(world, claude):
    imported(world, COUPONS, UV)
    world.run("maintain")
    said = refusal(world, "reflect")
    assert re.search(r"to Claude Code: 2 turns .* [\d,]+ characters", said)
    assert_in_order(said, "by itself", "--yes")
    assert claude.calls == allowed(world) == []


def test_a_session_goes_only_to_the_agent_that_recorded_it_unless_more_is_allowed(world, claude):
    imported(world, COUPONS)
    say(world, UV[0], agent="codex")
    world.run("reflect", "--yes")
    wider = ("reflect", "--agent", "claude-code", "--all-sessions")
    assert "every agent's" in refusal(world, *wider)
    assert COUPONS[0] in claude.sent and UV[0] not in claude.sent
    world.run(*wider, "--yes")
    assert UV[0] in claude.sent


def test_the_users_own_instructions_go_only_to_the_agent_that_they_are_for(world, claude):
    codex = FakeAgent(world, "codex")
    imported(world, COUPONS)
    say(world, UV[0], agent="codex")
    (world.home / ".claude" / "CLAUDE.md").write_text("Answer in Welsh.")
    world.run("reflect", "--yes")
    assert "in Welsh" in claude.sent and UV[0] in codex.sent and "in Welsh" not in codex.sent


def test_once_allows_no_later_run_and_off_withdraws(world, claude):
    allow(world, "--once")
    assert allowed(world) == []
    allow(world)
    assert allowed(world) == ["claude-code"]
    world.run("reflect", "--off")
    imported(world, COUPONS, UV)
    world.run("maintain")
    refusal(world, "reflect")
    assert len(claude.calls) == 2 and "not allowed" in world.run("status").stdout


def test_it_is_allowed_for_one_project_or_for_all_but_some(world, claude):
    blog, diary = world.repository("blog"), world.repository("diary")
    say(world, "Write the launch post", "Shorten it", cwd=blog)
    say(world, "Note my dream", "And the next one", cwd=diary)
    allow(world)
    world.run("maintain")
    assert len(claude.calls) == 1
    assert "5 turns" not in (said := refusal(world, "reflect", "--all-projects"))
    assert_in_order(said, "4 turns", "every project")
    world.run("reflect", "--all-projects", "--yes")
    world.run("reflect", "--off", cwd=diary)
    world.run("maintain")
    assert "launch post" in claude.sent and "dream" not in claude.sent
    world.run("reflect", "--off", "--all-projects")
    assert allowed(world) == allowed(world, cwd=blog) == []


def test_off_says_when_other_projects_are_still_allowed(world, claude):
    allow(world)
    assert "other projects" not in world.run("reflect", "--off").stdout
    allow(world, "--all-projects")
    assert_in_order(world.run("reflect", "--off").stdout, "other projects", "--off --all-projects")
    assert "other projects" not in world.run("reflect", "--off", "--all-projects").stdout


def test_allowing_one_agent_everywhere_does_not_spread_what_another_has_here(world, claude):
    FakeAgent(world, "codex")
    say(world, "Write the launch post", cwd=(blog := world.repository("blog")))
    allow(world, "--agent", "codex", "--all-sessions")
    world.run("reflect", "--agent", "claude-code", "--all-projects", "--yes")
    assert allowed(world, cwd=blog) == ["claude-code"]
    assert sorted(allowed(world)) == ["claude-code", "codex"]


def test_init_offers_it_and_yes_alone_allows_nothing(world, claude):
    worked(world, COUPONS, UV, days=3)
    said = world.run("init", "--yes").stdout
    assert_in_order(said, "to Claude Code: 2 turns", "characters", "Nothing was sent")
    world.run("maintain")
    assert claude.sent == "" and allowed(world) == []
    world.run("init", "--yes", "--reflect")
    world.run("maintain")
    assert COUPONS[0] in claude.sent


def test_the_undo_that_is_printed_takes_back_every_batch_of_the_run(world):
    FakeAgent(world).will({"out": answer(DECISION)}, {"out": answer(RULE)})
    long_history(world)
    before = digest(world)
    run = re.search(r"`undo (\S+)`", world.run("reflect", "--yes", "--once").stdout)[1]
    assert world.json("memories") and world.json("suggestions")
    own = world.json("remember", "Staging listens on port 5433.")
    world.run("undo", run)
    assert [memory["id"] for memory in world.json("memories")] == [own["id"]]
    assert world.json("suggestions") == []
    world.run("undo")
    assert digest(world) == before


# By itself


def test_it_runs_after_enough_new_work_at_most_daily_and_a_notice_tells(world, claude):
    claude.will({"out": answer()}, {"out": answer(RULE)})
    allow(world)
    imported(world, UV)
    world.run("maintain")
    assert len(claude.calls) == 1
    imported(world, COUPONS)
    world.run("maintain")
    assert len(claude.calls) == 2 and "1 suggestion" in on_screen(world)
    long_history(world)
    world.run("maintain")
    assert len(claude.calls) == 2
    next_day(world)
    world.run("maintain")
    assert len(claude.calls) == 3 and digest(world)  # one batch, as the settings say


def test_a_purge_resets_neither_the_daily_limit_nor_the_status(world, claude):
    imported(world, ("Set the shop up for Zebracorp", "It is set up."), days=20)
    world.run("reflect", "--yes")
    imported(world, COUPONS, UV)
    before = world.json("status")["reflect"]
    world.run("forget", "--purge", "--text", "Zebracorp", "--confirm")
    world.run("maintain")
    assert len(claude.calls) == 1 and world.json("status")["reflect"] == before


def test_a_failure_waits_for_the_next_day_and_status_tells(world, claude):
    claude.will({"out": answer()}, {"err": "Please log in", "status": 1})
    allow(world)
    imported(world, COUPONS, UV)
    world.run("maintain")
    world.run("maintain")
    assert len(claude.calls) == 2 and "Please log in" in world.run("status").stdout


def test_it_leaves_an_agent_alone_that_is_at_its_limit(world, claude):
    allow(world)
    imported(world, COUPONS, UV)
    session = world.session(cwd=world.repository("blog"))
    session.prompt("Write the launch post")
    session.hit_limit()
    world.run("maintain")
    assert len(claude.calls) == 1
    world.pass_time(hours=12)
    world.run("maintain")
    assert len(claude.calls) == 2


@pytest.mark.parametrize(("percent", "calls"), [(95, 0), (20, 1)])
def test_it_leaves_an_agent_alone_that_is_near_its_limit(world, claude, percent, calls):
    codex = FakeAgent(world, "codex")
    allow(world, "--agent", "codex")
    session = Codex(world)
    for prompt, reply in (COUPONS, UV):
        session.prompt(prompt)
        session.reply(reply)
    window = {"used_percent": percent, "resets_at": int(time.time()) + 3600}
    session.event("token_count", rate_limits={"primary": window})
    session.hooks.reply(UV[1])
    world.run("maintain")
    assert len(codex.calls) == calls


def test_no_hook_and_no_read_asks_a_model(world, claude):
    allow(world)
    say(world, COUPONS[0], UV[0])
    world.handoff()
    for words in (["search", "coupons"], ["log"], ["memories"], ["status"]):
        world.run(*words)
    assert len(claude.calls) == 1
    world.run("maintain")
    assert len(claude.calls) == 2


@pytest.mark.frozen
def test_a_hook_leaves_the_run_to_the_background_and_nothing_waits_for_it(world, claude):
    claude.will({"out": answer()}, {"hangs": True, "out": answer(RULE)})
    allow(world)
    imported(world, COUPONS, UV)
    try:
        world.session(env={"AI_MEMORY_BACKGROUND": "on"}).prompt("Fix the cart total")
        say(world, "Fix the invoice", env={"AI_MEMORY_BACKGROUND": "on"})
        assert eventually(lambda: len(claude.calls) == 2)
        world.run("remember", "Staging listens on port 5433.")
        world.run("maintain")
        assert world.json("search", "invoice") and world.json("suggestions") == []
    finally:
        claude.release()
    assert eventually(lambda: world.json("suggestions")) and len(claude.calls) == 2


@pytest.mark.frozen
@pytest.mark.skipif(WINDOWS, reason="needs a pseudo-terminal")
def test_enter_at_each_question_of_init_allows_nothing(world, claude):
    worked(world, COUPONS, UV, days=3)
    init_at_a_terminal(world, b"\n" * 9)
    assert len(world.json("sessions")) == 1 and allowed(world) == []
