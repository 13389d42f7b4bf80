"""`reflect` through an agent's CLI or the provider: batches, stopping, and what can go wrong."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.support.harness import WINDOWS, assert_in_order
from tests.support.mock_provider import KEY, FakeAgent, MockProvider, chat, error
from tests.support.remembering import (
    COUPONS,
    DECISION,
    RULE,
    UV,
    answer,
    digest,
    imported,
    lesson,
    long_history,
    refusal,
    rules,
    say,
    suggested,
    texts,
)
from tests.support.serving import eventually


@pytest.fixture
def claude(world):
    return FakeAgent(world)


def result(text, **fields):
    """As `claude -p --output-format json` prints it."""
    return {"out": json.dumps({"type": "result", "is_error": False, "result": text, **fields})}


def started(world, *words, **streams):
    command = [world.program, "reflect", "--yes", *words]
    return subprocess.Popen(command, env=world.env, cwd=world.project, **streams)


def test_a_run_reads_each_batch_tells_its_cost_and_is_undone_as_one(world, claude):
    long_history(world)
    first = digest(world)
    claude.will(*(result(answer(entry), total_cost_usd=0.125) for entry in (DECISION, RULE)))
    done = world.run("reflect", "--yes")
    assert claude.calls[0]["digest"].strip() == first.strip() and len(claude.calls) == 2
    assert done.stderr.count("Claude Code reads") == 2
    assert_in_order(done.stdout, DECISION["text"], RULE["text"], "42 turns")
    sent = sum(len(call["digest"]) for call in claude.calls)
    assert f"{sent:,} characters to Claude Code, $0.25" in world.run("status").stdout
    world.run("undo")
    assert (texts(world), suggested(world), digest(world)) == ([], {}, first)


def test_a_run_with_nothing_to_read_keeps_the_record_of_the_last(world, claude):
    imported(world, COUPONS)
    world.run("reflect", "--yes")
    last = world.json("status")["reflect"]["last_run"]
    world.run("reflect")
    assert len(claude.calls) == 1 and world.json("status")["reflect"]["last_run"] == last


def test_a_run_that_is_limited_or_fails_goes_on_where_it_stopped(world, claude):
    long_history(world)
    claude.will(result(answer(DECISION)), {"status": 1}, result(answer(RULE)))
    assert "More history waits" in world.run("reflect", "--yes", "--batches", 1).stdout
    refusal(world, "reflect")
    assert "it failed" in world.run("status").stdout
    world.run("reflect")
    first, failed, second = (call["digest"] for call in claude.calls)
    assert failed == second and COUPONS[0] in first and COUPONS[0] not in second
    assert texts(world) == [DECISION["text"]] and "it failed" not in world.run("status").stdout


@pytest.mark.frozen
@pytest.mark.skipif(WINDOWS, reason="sends a signal")
def test_ctrl_c_ends_the_agent_and_keeps_what_was_found(world, claude):
    long_history(world)
    claude.will(result(answer(DECISION)), {"hangs": True})
    with started(world, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert eventually(lambda: len(claude.calls) == 2)
        assert "reflect" in refusal(world, "reflect") and len(claude.calls) == 2  # one at a time
        run.send_signal(signal.SIGINT)
        shown, errors = run.communicate(timeout=30)
    assert DECISION["text"] in shown and "Traceback" not in errors
    with pytest.raises(ProcessLookupError):
        os.kill(claude.calls[1]["pid"], 0)
    assert texts(world) == [DECISION["text"]] and UV[0] in digest(world)


def test_the_agent_runs_outside_the_project_and_its_hooks_record_and_take_nothing(world, claude):
    world.session().prompt("Fix the cart total")
    imported(world, COUPONS)
    world.run("reflect", "--yes", "--agent", "claude", "--model", "small")
    [call] = claude.calls
    assert call["words"][-2:] == ["--model", "small"] and str(world.project) not in call["cwd"]
    before = world.json("sessions"), world.json("projects")
    own = world.session(cwd=call["cwd"], env=call["env"])
    assert own.start() == own.prompt(call["digest"]) == ""
    own.reply(answer())
    assert (world.json("sessions"), world.json("projects")) == before


INVENTED = answer(lesson("fact", "The shop runs on Oracle.", "we run it all on Oracle"))
FAILURES = {
    "logged out": (
        result("Not logged in · Please run /login", is_error=True) | {"status": 1},
        "`claude` is logged in",
    ),
    "at its limit": (result("You've hit your limit · resets 3pm", is_error=True), "at its limit"),
    "crashed": ({"err": "Segmentation fault", "status": 139}, "Segmentation fault"),
    "silent": ({}, "no JSON"),
    "prose": (result("There is nothing to remember."), "no JSON"),
    "cut off": (result(answer(DECISION, RULE)[:-30]), "cut off"),
    "invented": (result(INVENTED), "not in the batch"),
    "slow": ({"hangs": True}, "no answer within 1 s"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named_and_leaves_the_batch(world, claude, name):
    step, message = FAILURES[name]
    imported(world, COUPONS, UV)
    if name == "slow":
        (world.data / "settings.toml").write_text("[reflect]\ntimeout = 1\n")
    before = digest(world)
    claude.will(step)
    assert_in_order(refusal(world, "reflect", "--yes"), message, "left for the next")
    assert message in world.json("status")["reflect"]["last_run"]["error"]
    assert (texts(world), digest(world)) == ([], before)


def test_an_agent_that_is_missing_or_unknown_is_named(world):
    imported(world, COUPONS)
    assert "--agent NAME" in refusal(world, "reflect", "--yes")
    assert "not on the PATH" in refusal(world, "reflect", "--yes", "--agent", "claude-code")
    assert "no provider is set" in refusal(world, "reflect", "--yes", "--agent", "llm")
    for name in ("cursor", "hal"):
        assert "choose from" in refusal(world, "reflect", "--yes", "--agent", name)
    assert world.json("status")["reflect"]["allowed"] == [] and COUPONS[0] in digest(world)


@pytest.mark.skipif(WINDOWS, reason="has no #! line")
def test_an_agent_that_cannot_start_is_named(world, claude):
    imported(world, COUPONS)
    claude.program.write_text("#!/no/such/node\n")
    assert_in_order(refusal(world, "reflect", "--yes"), "Claude Code", "left for the next")
    assert "it failed" in world.run("status").stdout


def test_one_agents_failure_does_not_hold_up_anothers_sessions(world, claude):
    codex = FakeAgent(world, "codex")
    imported(world, COUPONS)
    say(world, UV[0], agent="codex")
    claude.will(FAILURES["logged out"][0])
    codex.will({"out": answer(RULE)})
    assert "logged in" in refusal(world, "reflect", "--yes")
    assert [*suggested(world)] == [RULE["text"]] and COUPONS[0] in digest(world)


@pytest.mark.frozen
@pytest.mark.skipif(WINDOWS, reason="needs a pseudo-terminal")
def test_at_a_terminal_each_rule_is_accepted_reworded_dismissed_or_left(world, claude):
    imported(world, UV)
    claude.will(result(answer(*(RULE | {"text": f"Rule {n} on uv."} for n in range(4)))))
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"a\nr\nUse uv for all.\nd\n\n")
    with started(world, stdin=terminal, stdout=terminal, stderr=terminal) as run:
        os.close(terminal)
        with open(keyboard, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            screen.read()  # until the program closes the terminal
    assert run.returncode == 0
    assert rules(world) == ["Rule 0 on uv.", "Use uv for all."]
    assert [*suggested(world)] == ["Rule 3 on uv."]


# The provider


@pytest.fixture
def mock():
    with MockProvider() as server:
        yield server


@pytest.mark.parametrize("provider", ["anthropic", "openai", "gemini", "openai-compat"])
def test_without_an_agent_the_provider_reads_every_session_once_allowed(world, mock, provider):
    world.env |= mock.env(provider=provider)
    imported(world, COUPONS)
    say(world, f"{UV[0]}, says {KEY}", agent="codex")
    mock.answer = answer(DECISION, RULE)
    world.run("maintain")
    assert_in_order(refusal(world, "reflect"), f"to {provider}/", "every agent's")
    assert mock.calls == []
    world.run("reflect", "--yes")
    [call] = mock.calls
    assert UV[0] in str(call.body) and KEY not in str(call.body)
    assert texts(world) == [DECISION["text"]] and [*suggested(world)] == [RULE["text"]]


def test_a_local_model_gets_small_batches(world, mock):
    long_history(world)
    world.run("reflect", "--yes", env=mock.env())
    sizes = [len(call.body["messages"][1]["content"]) for call in mock.calls]
    assert max(sizes) <= 24_000 < sum(sizes) and digest(world) == ""


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(401, "Expired"), "check AI_MEMORY_LLM_API_KEY"),
        (chat("openai", answer(DECISION), "length"), "no whole answer"),
        (chat("openai", "I cannot help with that."), "no JSON"),
    ],
    ids=["refused", "cut off", "prose"],
)
def test_a_providers_failure_is_named_and_leaves_the_batch(world, mock, reply, message):
    imported(world, COUPONS)
    mock.always = reply
    assert message in refusal(world, "reflect", "--yes", env=mock.env())
    assert texts(world) == [] and COUPONS[0] in digest(world)
