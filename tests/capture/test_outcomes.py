"""What happened: how a command, a call and a turn ended, in each agent's way of saying so."""

import json
import sys
from datetime import timedelta

import pytest

from tests.support.harness import assert_in_order, section, task_in
from tests.support.stories import full_handoff, handed_on, status_of, talk
from tests.support.transcript_builders import BUILDERS, Claude, Codex, Gemini

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

GOAL = "Fix the rounding of the cart total."
REPLY = "The total now rounds once, at the end."
REASON = "That is the live database."


@pytest.fixture
def claude(world):
    log = Claude(world)
    log.prompt(GOAL)
    return log


def line_with(words, text):
    [line] = [line for line in text.splitlines() if words in line]
    return line


# Commands


def test_a_pipe_hides_no_failure_and_an_empty_search_is_none(claude):
    claude.shell("go test ./... 2>&1 | tail", "--- FAIL: TestVat (0.00s)\nFAIL")
    claude.shell("rg oldApi src", status=1)
    claude.shell("cd src && grep -rn oldApi .", status=1)
    handoff = handed_on(claude)
    for part in (task_in(handoff), section(handoff, "Repository")):
        assert "`go test ./...` FAILED: --- FAIL: TestVat" in line_with("FAILED", part)


@pytest.mark.parametrize("raised", ["KeyError: 'sku'", "shop.cart.Overdrawn: 3 cents short"])
def test_a_traceback_is_told_by_its_last_line(claude, raised):
    frames = '  File "load.py", line 9, in <module>\n    raise_error(row)\n'
    claude.shell("python load.py", f"Traceback (most recent call last):\n{frames}{raised}", 1)
    assert line_with("load.py", handed_on(claude)).endswith(f"`python load.py` FAILED: {raised}")


@pytest.mark.parametrize("launched", ["nix develop -c pytest", "bash -lc 'uv run pytest'"])
def test_a_check_that_then_passes_through_a_launcher_has_passed(claude, launched):
    claude.shell("pytest", "FAILED test_vat\n1 failed", status=1)
    claude.shell(launched, "8 passed")
    repository = section(handed_on(claude), "Repository")
    assert "passed: 8 passed" in repository and "FAILED" not in repository


def test_a_pull_request_stays_with_its_own_branch(claude):
    link = "https://github.com/team/shop/pull/41"
    claude.shell("git checkout -b fix-tax", "Switched to a new branch 'fix-tax'")
    claude.shell("gh pr create --fill", link)
    claude.shell("git checkout -b coupons", "Switched to a new branch 'coupons'")
    handoff = claude.world.run("handoff", "--from-transcript", claude.path).stdout
    repository = section(handoff, "Repository")
    assert line_with("coupons", repository) == "- Branch `coupons`"
    assert "`fix-tax`" in line_with(link, repository)


def test_codexs_status_and_duration_are_read_after_its_echo_of_a_long_command(world):
    log, command = Codex(world), "pytest " + " ".join(f"tests/test_{n}.py" for n in range(50))
    log.prompt(GOAL)
    header = f"Command: /bin/bash -lc '{command}'\nChunk ID: 1\nWall time: 2.5 seconds\n"
    output = "Process exited with code 1\nOriginal token count: 3\nOutput:\nboom"
    log.result(log.call("exec_command", cmd=command), header + output)
    assert "FAILED; its output ended: boom" in task_in(handed_on(log))
    assert [(event["ok"], event["ms"]) for event in world.events("command")] == [(False, 2500)]


# Calls


def test_a_transcript_that_ends_on_a_call_is_cut_off_by_every_route_and_every_time(world, claude):
    claude.reply("Now the migration.")
    claude.call("Bash", command="make migrate")
    handoffs = [world.run("handoff", "--from-transcript", claude.path).stdout]
    claude.hooks.start()
    handoffs += [world.run("handoff").stdout, world.run("handoff").stdout, world.handoff()]
    for handoff in handoffs:
        assert "unfinished, cut off in mid-turn" in status_of(handoff)
        assert task_in(handoff).count("No result came for `make migrate`") == 1


REFUSALS = [
    "The user doesn't want to take this action right now.",
    "Permission for this tool use was denied. The user said:\nREASON",
    "Permission to use Bash with command make has been denied.",
    "The user rejected permission to use this specific tool call.",
    "The user rejected permission to use this tool call with the following feedback: REASON",
    "The user has specified a rule which prevents you from using this specific tool call.",
    "The user rejected this tool call. User feedback: REASON",
    "User did not allow tool call",
    'Tool "Bash" was not run because the user rejected the approval request. Reason: REASON',
    "[Operation Cancelled] Reason: User denied execution.",
    "Tool execution denied by policy.",
    "exec command rejected by user",
]


def test_each_agents_wording_of_a_refusal_is_no_failure_and_keeps_the_reason(world):
    session, expected = world.session(), []
    session.prompt(GOAL)
    for number, error in enumerate(REFUSALS):
        call = {"tool_name": "Bash", "tool_input": {"command": f"./step{number}.sh"}}
        session.send("post-tool-use-failure", **call, error=error.replace("REASON", REASON))
        # Another hook may have refused it, so the reason isn't given as the user's.
        reason = f". The reason given: {REASON}" if "REASON" in error else ""
        expected.append(f"- Refused, and not done: `./step{number}.sh`{reason}")
    assert task_in(world.handoff()).splitlines()[3:] == expected


def refused_in_codex(world):
    log = talk(Codex(world), GOAL)
    log.result(log.call("exec_command", cmd="make migrate"), "exec command rejected by user")
    log.read()


def declined_in_codex(world):
    log = talk(Codex(world), GOAL)
    log.item("CommandExecution", command=["make", "migrate"], status="declined")
    log.read()


def refused_in_gemini(world):
    log, response = talk(Gemini(world), GOAL), {"error": REFUSALS[9]}
    call = {"id": "c1", "name": "run_shell_command", "args": {"command": "make migrate"}}
    call |= {"status": "cancelled", "result": [{"functionResponse": {"response": response}}]}
    log.message("gemini", "", toolCalls=[call])
    log.read()


def refused_in_cursor(world):
    call = {"tool_name": "Shell", "tool_input": {"command": "make migrate"}}
    session = talk(world.session("cursor"), GOAL)
    session.send("postToolUseFailure", **call, failure_type="permission_denied")


@pytest.mark.parametrize(
    "play", [refused_in_codex, declined_in_codex, refused_in_gemini, refused_in_cursor]
)
def test_a_refusal_is_known_in_each_agents_own_record(world, play):
    play(world)
    handoff = world.handoff()
    assert "Refused, and not done: `make migrate`" in task_in(handoff) and "FAILED" not in handoff


def test_a_call_that_never_ran_neither_failed_nor_was_refused(claude):
    claude.result(claude.call("Bash", command="make migrate"), "[Tool call skipped: busy]", True)
    handoff = handed_on(claude)
    assert "No result came for `make migrate`" in handoff
    assert "FAILED" not in handoff and "Refused" not in handoff


# Turns

LIMITS = [
    "You've hit your session limit · resets 3pm",
    "You've reached your weekly rate limit.",
    "You're out of extra usage",
    "You're out of usage credits",
    "Your org is out of usage",
    "You’ve hit your usage limit.",
    "Your workspace is out of credits.",
    "You hit your spend cap",
    "Quota exceeded. Check your plan and billing details.",
    "You have exhausted your capacity on this model.",
    "Usage limit reached for a-model.",
    "Free usage exceeded, subscribe to Go",
    "Too Many Requests",
    "Qwen OAuth quota exceeded: try tomorrow",
    "API Error: 429 {}",
    "billing_error",
    "APIProviderQuotaExhaustedError",
]
ERRORS = [
    "API Error: 500 Internal server error, request req_8814293",
    "API Error: 500, request 7f-429-c1",
    "Context limit reached",
    "overloaded",
    "The model is at capacity.",
    "We're experiencing high demand.",
]


def test_each_agents_wording_of_a_limit_is_one_and_other_errors_are_not(world):
    session, wordings = world.session(), LIMITS + ERRORS
    for words in wordings:
        session.send("stop-failure", error="unknown", last_assistant_message=words)
    reasons = dict(zip(wordings, (stop["reason"] for stop in world.events("stop")), strict=True))
    assert reasons == dict.fromkeys(LIMITS, "limit") | dict.fromkeys(ERRORS, "error")


def test_a_server_error_with_429_in_its_request_id_is_handed_on_as_an_error(world):
    session = talk(world.session(), GOAL)
    session.send("stop-failure", error="server_error", last_assistant_message=ERRORS[0])
    handoff = world.handoff()
    assert status_of(handoff).endswith("stopped by an error") and "limit" not in handoff
    assert "Its client said: API Error: 500" in task_in(handoff)


def test_a_limit_is_read_from_codexs_and_geminis_transcripts(world):
    codex, gemini = talk(Codex(world), GOAL), talk(Gemini(world), GOAL)
    codex.event("error", message="Try later.", codex_error_info="usage_limit_exceeded")
    codex.event("task_complete")
    gemini.message("error", "You have exhausted your daily quota on this model.")
    for log in (codex, gemini):
        assert_in_order(handed_on(log), "(it hit a rate limit)", "stopped by a usage or rate limit")


# Imported sessions


@pytest.mark.parametrize("builder", BUILDERS)
def test_an_imported_session_is_finished_if_it_ends_on_a_reply(world, builder):
    log = talk(builder(world, ago=timedelta(days=2)), GOAL, REPLY)
    world.run("import", "sessions")
    handoff = full_handoff(world)
    assert status_of(handoff) == "## Last task: answered" and "interrupted" not in handoff
    log.prompt("Now do the same for the refunds and credit notes.")
    world.run("import", "sessions")
    assert_in_order(full_handoff(world), "(interrupted mid-turn)", "## Current task: unfinished")


def compressed(log):
    path = log.path.with_name(f"{log.path.name}.zst")
    path.write_bytes(zstd.compress(log.path.read_bytes()))
    log.path.unlink()
    return path


@pytest.mark.frozen
def test_a_compressed_rollout_is_imported_once_even_after_codex_unpacks_it(world):
    log = talk(Codex(world), GOAL, REPLY)
    path = compressed(log)
    assert REPLY in task_in(world.run("handoff", "--from-transcript", path).stdout)
    assert world.json("import", "sessions")["transcripts"] == {"imported": 1}
    assert_in_order(task_in(full_handoff(world)), GOAL, REPLY)
    log.path.write_bytes(zstd.decompress(path.read_bytes()))
    world.run("import", "sessions")
    assert world.texts("prompt", "reply") == [GOAL, REPLY]


def long_rollout(world):
    """It fills several blocks, so its first half can be unpacked without the second."""
    log = talk(Codex(world), "Port the widgets.")
    for number in range(1500):
        log.line("turn_context", note=json.dumps([*range(number, number + 90)]))
    return compressed(log)


@pytest.mark.frozen
def test_a_damaged_rollout_does_not_keep_the_others_from_being_imported(world):
    compressed(talk(Codex(world), GOAL, REPLY))
    compressed(Codex(world)).write_bytes(b"not zstd at all")
    counts = world.json("import", "sessions")["transcripts"]
    assert counts == {"imported": 1, "skipped (damaged)": 1}
    assert [entry["title"] for entry in world.json("handoff", "--list")] == [GOAL]


def test_a_compressed_rollout_that_is_cut_gives_a_shorter_handoff_as_a_plain_one_does(world):
    path = long_rollout(world)
    path.write_bytes(path.read_bytes()[:-100])
    assert "Port the widgets." in task_in(world.run("handoff", "--from-transcript", path).stdout)
