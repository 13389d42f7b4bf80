"""The one line that a hook shows the person, in the agent's own screen."""

import json
import time

import pytest

from tests.support.tasks import COUPONS, OAUTH, leave, leave_at_limit, leave_open
from tests.support.transcript_builders import Codex


def notice(session, event, **fields):
    """What the screen shows after a hook, which may warn."""
    done = session.world.run(
        *("hook", "--event", event, "--agent", session.agent),
        stdin=json.dumps(session.fields | fields).encode(),
        env=session.env,
    )
    return json.loads(done.stdout).get("systemMessage", "")


def at_start(session):
    return notice(session, "session-start", source="startup")


def at_prompt(session, text):
    return notice(session, "user-prompt-submit", prompt=text)


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini-cli"])
def test_it_says_once_that_a_task_is_shown_and_once_that_it_is_taken(world, agent):
    leave_open(world, "Resize the avatars")
    leave_at_limit(world, OAUTH, "claude-code")
    session, task = world.session(agent), f"'{OAUTH}' from Claude Code; 1 other task open"
    assert at_start(session) == f"ai-memory: showing {task}"
    assert at_prompt(session, "continue") == f"ai-memory: continuing {task}"
    assert notice(session, "stop", last_assistant_message="Done.") == ""


def test_nothing_is_said_when_nothing_is_shown_or_taken(world):
    assert at_start(world.session()) == ""
    leave(world, OAUTH)
    session = world.session()
    assert at_start(session) == at_prompt(session, "make the logo bigger") == ""


def test_a_limit_names_the_command_then_and_at_the_next_prompt(world):
    session = world.session()
    session.prompt(COUPONS)
    at_limit = notice(session, "stop-failure", error="rate_limit", last_assistant_message="Error")
    for line in (at_limit, at_prompt(session, "try again")):
        assert "limit" in line and line.endswith(" continue`")


def test_near_its_limit_the_command_is_named_once_for_each_period(world):
    log, resets_at = Codex(world), int(time.time()) + 3600

    def turn(percent, resets_at):
        log.prompt(COUPONS)
        limits = {"primary": {"used_percent": 5.0, "resets_at": resets_at}}
        limits["secondary"] = {"used_percent": percent, "resets_at": resets_at}
        log.event("token_count", info=None, rate_limits=limits)
        return notice(log.hooks, "stop") + at_prompt(log.hooks, "go on")

    assert turn(60.0, resets_at) == ""
    line = turn(92.0, resets_at)
    assert line.count("Codex has used 92% of its limit") == 1 and line.endswith(" continue`")
    assert turn(96.0, resets_at + 1) == ""
    assert "91%" in turn(91.0, resets_at + 5 * 3600)


def test_hooks_that_cannot_store_say_so(world):
    leave(world, OAUTH)
    (world.data / "journal" / "FORMAT").write_text("99\n")
    line = at_start(world.session())
    assert "hooks are not working" in line and " doctor`" in line


def test_a_marker_that_stops_capture_is_named(world):
    (world.project / ".ai-memory.toml").write_text("[caputre]\nenabled = false\n")
    assert "caputre" in at_prompt(world.session(), OAUTH)


def test_a_title_cannot_move_the_cursor_or_add_a_line(world):
    leave_at_limit(world, "Fix the \x1b[2Jcart\ntotal " + "and more " * 50)
    line = at_start(world.session())
    assert "cart" in line and line.isprintable() and len(line) < 160


@pytest.mark.parametrize("way", ["setting", "variable"])
def test_it_can_be_turned_off_and_the_task_still_arrives(world, way):
    leave_at_limit(world, COUPONS)
    if way == "setting":
        (world.data / "settings.toml").write_text("[handoff]\nnotices = false\n")
    session = world.session(env={"AI_MEMORY_NOTICES": "off"} if way == "variable" else None)
    assert at_start(session) == at_prompt(session, "continue") == ""
    assert notice(session, "stop-failure", error="rate_limit") == ""
    assert world.json("sessions")[0]["handed_from"]
