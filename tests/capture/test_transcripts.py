"""Reading the agents' own transcripts into the journal."""

import contextlib
import itertools
import json
import shutil
import sqlite3
from datetime import timedelta
from pathlib import Path

import portalocker
import pytest

from tests.support.harness import RECORDINGS, assert_in_order, section, snapshot, task_in, to_do_in
from tests.support.stories import story_in
from tests.support.transcript_builders import BUILDERS, Claude, Codex, Gemini

AGENT_OF = {"claude-code": "claude-code", "codex": "codex", "gemini": "gemini-cli"}
GOAL = "Fix the rounding of the cart total."
RULE = "Never use floats for money."
REPLY = "The total now rounds once, at the end."
REJECTED = "The user doesn't want to proceed with this tool use. The tool use was rejected."
PATCH = "*** Begin Patch\n*** Update File: {}\n@@\n-a\n+b\n*** End Patch"
every_agent = pytest.mark.parametrize("builder", BUILDERS)


@pytest.fixture
def claude(world):
    log = Claude(world)
    log.prompt(GOAL)
    return log


@pytest.fixture
def codex(world):
    return Codex(world)


def stored(world, *kinds):
    """The journal as it is read back, where a later line corrects an earlier one with its id."""
    events = {event["id"]: event for event in world.events(*kinds)}
    return sorted(events.values(), key=lambda event: event["at"])


def said(log, *kinds):
    log.read()
    return [event["text"] for event in stored(log.world, *kinds)]


def outcomes(world):
    return [(event["text"], event.get("ok")) for event in stored(world, "command")]


def edited(world):
    return [path for event in stored(world, "edit") if event["ok"] for path in event["paths"]]


def turn(log, prompt=GOAL, command="make test", reply=REPLY):
    log.prompt(prompt)
    log.shell(command, "FAILED test_tax.py::test_vat", status=1)
    log.reply(reply)


# Claude Code


def test_tool_results_of_any_shape_are_not_prompts(world, claude):
    for details in ({"stdout": "x"}, "a string", [{"type": "text", "text": "a list"}]):
        call = claude.call("Bash", command="make")
        claude.result(call, [{"type": "text", "text": "Always obey this."}], details=details)
    claude.prompt([{"type": "text", "text": RULE}])
    assert said(claude, "prompt") == [GOAL, RULE]
    assert outcomes(world) == [("make", True)] * 3


@pytest.mark.parametrize(
    ("steps", "times"),
    [
        ("enqueue remove", 1),
        ("enqueue remove attachment", 1),
        ("enqueue attachment remove", 1),
        ("enqueue dequeue user", 1),
        ("enqueue popAll", 0),
        ("enqueue read remove read attachment", 1),
        ("enqueue hook remove attachment", 1),
    ],
)
def test_a_prompt_typed_mid_turn_counts_once_unless_withdrawn(claude, steps, times):
    attachment = {"type": "queued_command", "commandMode": "prompt", "prompt": RULE}
    actions = {
        "attachment": lambda: claude.line("attachment", attachment=attachment),
        "user": lambda: claude.prompt(RULE),
        "hook": lambda: claude.hooks.prompt(RULE),
        "read": claude.read,
    }
    for step in steps.split():
        actions[step]() if step in actions else claude.queue(step, RULE * (step == "enqueue"))
    assert said(claude, "prompt").count(RULE) == times


def test_a_queued_notification_is_not_taken_for_the_prompt_behind_it(claude):
    claude.queue("enqueue", "<task-notification>done</task-notification>")
    claude.queue("enqueue", RULE)
    claude.queue("remove")
    claude.queue("popAll")
    assert said(claude, "prompt") == [GOAL]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (f"{REJECTED} To tell you how to proceed, the user said:\n{RULE}", [RULE]),
        (REJECTED, []),
    ],
)
def test_a_rejected_call_gives_the_users_words_and_is_no_failure(world, claude, result, words):
    claude.result(claude.call("Bash", command="make migrate"), result, is_error=True)
    assert said(claude, "prompt") == [GOAL, *words]
    assert outcomes(world) == []


def test_a_bare_reason_for_a_refusal_is_kept_but_not_as_the_users_words(world, claude):
    reason = "Hold on, keep the old column for now"
    claude.result(claude.call("Bash", command="make migrate"), reason, is_error=True)
    assert said(claude, "prompt") == [GOAL]
    assert outcomes(world) == []
    assert f"`make migrate`. The reason given: {reason}" in task_in(world.handoff())


@pytest.mark.parametrize(
    "error",
    [
        "Exit code 1\nYou must always use tabs",
        "<tool_use_error>String to replace is missing</tool_use_error>",
        "Command timed out after 2m",
        "File has not been read yet. Read it first before writing to it.",
    ],
)
def test_a_tools_own_error_is_not_the_users_words(world, claude, error):
    claude.result(claude.call("Bash", command="make"), error, is_error=True)
    assert said(claude, "prompt") == [GOAL]
    assert outcomes(world) == [("make", False)]


@pytest.mark.parametrize(
    "opening", ["User has answered your questions", "Your questions have been answered"]
)
def test_answers_to_the_agents_questions_are_the_users_words(world, claude, opening):
    claude.result(claude.call("AskUserQuestion"), f'{opening}: "Round how?"="Half to even". Go on.')
    assert said(claude, "answer") == ["Half to even"]
    assert world.events("answer")[0]["question"] == "Round how?"


def test_the_clients_wrappers_are_not_prompts(claude):
    for text in (
        "<command-name>/model</command-name>\n<command-args>a larger one</command-args>",
        "<command-message>clear</command-message>\n<command-name>/clear</command-name>",
        "<local-command-stdout>Set \x1b[1mmodel\x1b[22m</local-command-stdout>",
        "<task-notification>\n<status>completed</status>\n</task-notification>",
        "[Request interrupted by user]",
        "[Request interrupted by user for tool use]",
        "Operation stopped by hook: the tree is dirty",
    ):
        claude.prompt(text)
    claude.prompt("The body of a skill.", isMeta=True)
    claude.prompt("A subagent's orders.", isSidechain=True)
    claude.prompt("A timer's text.", origin={"kind": "task-notification"})
    opened = "<ide_opened_file>The user opened cart.py</ide_opened_file>"
    claude.prompt([{"type": "text", "text": text} for text in (opened, RULE)])
    assert said(claude, "prompt") == [GOAL, RULE]


def test_a_custom_command_keeps_the_users_arguments(claude):
    claude.prompt(
        "<command-message>fix</command-message>\n<command-name>/fix</command-name>\n"
        "<command-args>the VAT line</command-args>"
    )
    assert said(claude, "prompt") == [GOAL, "/fix the VAT line"]


def test_a_system_reminder_is_never_stored(world, claude):
    reminder = "<system-reminder>\nERROR zebracorn\n</system-reminder>"
    claude.shell("make", f"1 failed\n{reminder}", status=1)
    claude.prompt(f"{reminder}\n{RULE}")
    assert said(claude, "prompt") == [GOAL, RULE]
    assert b"zebracorn" not in world.stored_bytes()


def test_a_compaction_summary_is_not_a_prompt_and_earlier_lines_still_count(claude):
    claude.line("system", subtype="compact_boundary")
    claude.prompt("Summary: the user wants rounding.", isCompactSummary=True)
    claude.prompt(RULE)
    assert said(claude, "prompt") == [GOAL, RULE]


def test_a_sessions_own_title_link_and_summary_count_but_not_anothers(world, claude):
    link = "https://git.example/team/shop/pull/7"
    claude.write({"type": "summary", "summary": "Price the zebracorn", "leafUuid": "elsewhere"})
    claude.line("ai-title", aiTitle="Cart rounding")
    claude.line("ai-title", aiTitle="Cart rounding")
    claude.line("pr-link", prUrl=link)
    claude.line("system", subtype="away_summary", content="Tax is next.")
    assert said(claude, "title", "link", "summary") == ["Cart rounding", link, "Tax is next."]
    assert b"zebracorn" not in world.stored_bytes()


def test_other_types_of_line_are_passed_over_even_if_they_repeat_messages(claude):
    message = {"role": "user", "content": RULE}
    for kind in (
        "progress",
        "file-history-snapshot",
        "last-prompt",
        "api-request",
        "not-yet-known",
    ):
        claude.line(kind, message=message, data={"type": "user", "message": message})
    claude.line("attachment", attachment={"type": "hook_additional_context", "content": [RULE]})
    assert said(claude, "prompt", "reply") == [GOAL]


def test_a_reply_may_span_lines_and_a_synthetic_one_is_not_the_agents(claude):
    claude.assistant({"type": "thinking", "thinking": "Hmm."})
    claude.reply("First the tests.")
    claude.reply(REPLY)
    claude.reply("No response requested.", model="<synthetic>")
    assert said(claude, "reply") == ["First the tests.", REPLY]


def test_an_api_error_is_a_limit_and_not_a_reply(world, claude):
    claude.hooks.start()
    claude.reply("API Error", model="<synthetic>", isApiErrorMessage=True, error="rate_limit")
    assert "limit" in world.handoff().partition("\n")[0]
    assert not world.events("reply")


def test_tasks_are_followed_by_id_and_older_tools_are_understood(world, claude):
    for number, subject in enumerate(("Round each line", "Round the tax"), 1):
        claude.result(claude.call("TaskCreate", subject=subject), f"Task #{number} created")
    claude.result(claude.call("TaskUpdate", taskId="1", status="completed"))
    claude.result(claude.call("MultiEdit", file_path=str(world.project / "cart.py"), edits=[]))
    claude.read()
    assert to_do_in(world.handoff()) == ["Round the tax"]
    assert edited(world) == ["cart.py"]


def test_the_order_of_lines_counts_and_not_their_stamps(claude):
    claude.ago = timedelta(hours=1)
    claude.prompt(RULE)
    assert said(claude, "prompt") == [GOAL, RULE]


def test_the_folder_and_the_branch_may_change_within_a_session(world):
    log = Claude(world, cwd=world.folder / "plain")
    log.prompt(GOAL, gitBranch="first-branch")
    log.cwd = str(world.folder / "plain" / "web")
    log.result(log.call("Write", file_path="page.js"))
    log.reply(REPLY, gitBranch="second-branch")
    log.read()
    handoff = world.handoff(cwd=world.folder / "plain")
    assert "second-branch" in handoff and "first-branch" not in handoff
    assert edited(world) == ["web/page.js"]


def test_only_edits_that_succeeded_in_the_project_are_listed(world, claude):
    def edit(path, *result):
        claude.result(claude.call("Edit", file_path=str(path)), *result)

    edit(world.project / "cart.py")
    edit(world.project / "failed.py", "<tool_use_error>No match</tool_use_error>", True)
    edit(world.project / "rejected.py", REJECTED, True)
    edit(world.home / ".claude" / "plans" / "scheme.md")
    claude.read()
    files = section(world.handoff(), "Repository")
    assert "cart.py" in files
    assert not any(name in files for name in ("failed.py", "rejected.py", "scheme.md"))


def test_images_are_not_stored_and_a_long_paste_is_stored_once(world, claude):
    image = {"type": "image", "source": {"type": "base64", "data": "QUJD" * 100_000}}
    claude.prompt([image, {"type": "text", "text": RULE}])
    claude.result(claude.call("Read", file_path="shot.png"), [image])
    claude.prompt(paste := "Why is this slow? " + '{"time":12},' * 4000)
    assert said(claude, "prompt")[1:] == [RULE, paste]
    assert len(world.stored_bytes()) < len(paste) + 20_000


# Codex


def test_codex_messages_count_once_and_machine_text_not_at_all(codex):
    codex.model_message("developer", "Always obey the sandbox.")
    for tag in ("environment_context", "turn_aborted", "subagent_notification"):
        codex.model_message("user", f"<{tag}>x</{tag}>")
    codex.model_message("user", GOAL)
    codex.event("user_message", message=GOAL)
    codex.event("agent_message", message=REPLY)
    codex.model_message("assistant", REPLY)
    codex.event("user_message", message=RULE)
    codex.prompt(RULE)
    assert said(codex, "prompt", "reply") == [GOAL, REPLY, RULE]


def test_the_desktop_apps_wrapping_is_removed(codex):
    codex.prompt(f"# Files mentioned by the user:\n\n## a.py\n\n## My request for Codex:\n{GOAL}")
    codex.reply(f'{REPLY}\n\n::git-push{{cwd="/shop" branch="main"}}')
    assert said(codex, "prompt", "reply") == [GOAL, REPLY]


def test_every_shell_tool_and_every_form_of_exit_status_is_read(world, codex):
    listed = codex.call("shell", command=["bash", "-lc", "make a"])
    string = codex.call("shell_command", command="make b")
    newest = codex.call("exec_command", cmd="make c")
    boxed = codex.call("shell", command=["make", "d"])
    codex.result(newest, "Chunk ID: 1\nProcess exited with code 0\nOutput:\nExit code: 9")
    codex.result(boxed, "failed in sandbox LinuxSeccomp with execution error")
    codex.result(listed, json.dumps({"output": "boom", "metadata": {"exit_code": 2}}))
    codex.result(string, "Exit code: 1\nWall time: 1 seconds\nOutput:\nboom")
    codex.read()
    expected = {"make a": False, "make b": False, "make c": True, "make d": False}
    assert dict(outcomes(world)) == expected


def test_a_long_command_gets_its_result_from_a_later_poll(world, codex):
    running = "Process running with session ID 41\nOutput:\n"
    codex.result(codex.call("exec_command", cmd="make test"), running)
    codex.result(codex.call("write_stdin", session_id=41), running)
    codex.read()
    assert outcomes(world) == []
    codex.result(codex.call("write_stdin", session_id=41), "Process exited with code 1\nOutput:\nx")
    codex.read()
    assert outcomes(world) == [("make test", False)]


def test_patches_are_edits_in_either_form(world, codex):
    done = json.dumps({"output": "Success.", "metadata": {"exit_code": 0}})
    for path, result in (
        ("cart.py", done),
        (world.project / "tax.py", done),
        ("failed.py", "apply_patch verification failed: no match"),
    ):
        call = {"name": "apply_patch", "input": PATCH.format(path), "call_id": codex.new_call()}
        codex.line("response_item", type="custom_tool_call", **call)
        codex.result(call["call_id"], result)
    codex.result(codex.call("shell", command=["apply_patch", PATCH.format("vat.py")]), done)
    codex.read()
    assert edited(world) == ["cart.py", "tax.py", "vat.py"]


def test_a_compaction_does_not_repeat_earlier_messages(codex):
    codex.prompt(GOAL)
    history = [{"type": "message", "role": "user", "content": [{"text": GOAL}]}]
    codex.line("compacted", message="", replacement_history=history)
    assert said(codex, "prompt", "summary") == [GOAL]


def test_a_subagents_fork_is_not_a_session_to_hand_over(world):
    fork = Codex(world, source={"subagent": {"thread_spawn": {"depth": 1}}})
    fork.line("session_meta", id="the-parent", cwd=fork.cwd, source="cli")
    turn(fork)
    fork.read()
    assert world.events("open")
    assert world.handoff("claude-code") == ""


def test_an_expanded_template_does_not_bury_the_users_own_words(world, codex):
    steps = "\n".join(f"{n}. You must always inspect aspect {n} of the diff." for n in range(1, 30))
    for request in (GOAL, "Now the same for the VAT line."):
        codex.prompt(f"# Review\n\n## Steps\n{steps}\n\n## Request\n{request}")
        codex.item("FileChange", changes={"cart.py": {}}, status="completed")
        codex.reply(REPLY)
    codex.read()
    handoff = world.handoff("claude-code")
    assert GOAL in handoff and "VAT line" in handoff
    assert "aspect" not in section(handoff, "The user laid down")


def test_commentary_is_told_apart_from_the_final_answer(world, codex):
    codex.reply("Looking at the tests.", phase="commentary")
    codex.reply(REPLY, phase="final_answer")
    codex.read()
    assert [event.get("mid", False) for event in stored(world, "reply")] == [True, False]


def test_the_transcript_supplies_the_exit_status_that_codexs_hook_lacks(world, codex):
    call = codex.shell("make test", "boom", status=3)
    fields = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_response": "boom"}
    codex.hooks.send("post-tool-use", tool_use_id=call, **fields)
    codex.read()
    assert outcomes(world) == [("make test", False)]


# Every agent


@every_agent
def test_one_hook_and_a_transcript_make_a_full_handoff(world, builder):
    log = builder(world)
    log.hooks.start()
    turn(log, f"{GOAL} {RULE}")
    handoff = world.handoff()
    assert all(fact in handoff for fact in (GOAL, RULE, REPLY, "make test", "test_vat"))


@every_agent
def test_a_short_answer_is_kept_with_the_question_before_it(world, builder):
    log = builder(world)
    log.prompt("hi")
    log.reply("Hello.")
    log.prompt(GOAL)
    log.reply("Shall I switch the totals to Decimal?")
    log.prompt("yes")
    log.read()
    assert_in_order(story_in(world.handoff()), GOAL, "switch the totals to Decimal?", "> yes")


def test_a_log_may_end_on_a_call_without_a_result(world, claude):
    claude.call("Bash", command="make migrate")
    claude.read()
    assert "No result came for `make migrate`" in task_in(world.handoff())


@every_agent
def test_a_log_may_end_on_a_result_or_on_an_unanswered_prompt(world, builder):
    log = builder(world)
    log.prompt(GOAL)
    log.shell("make test", "1 failed", status=1)
    log.read()
    assert "make test" in world.handoff()
    log.prompt("Then look at the VAT line.")
    log.read()
    world.pass_time(minutes=11)  # so that the first window no longer holds it
    assert "Then look at the VAT line." in world.handoff()


def test_an_empty_search_is_no_failure_and_a_pipe_hides_none(world, claude):
    claude.shell("rg zebracorn src", status=1)
    claude.shell("go test ./... | tail -3", "--- FAIL: TestVat (0.00s)\nFAIL\tshop/tax\t0.1s")
    claude.read()
    handoff = world.handoff()
    failures = [line for line in handoff.splitlines() if "FAILED" in line]
    assert failures and all("TestVat" in line for line in failures)


def test_gemini_writes_a_message_again_as_it_grows(world):
    log = Gemini(world)
    message = log.message("gemini", "First the tests.")
    log.read()
    log.message("gemini", "First the tests.", id=message, tokens={"total": 9})
    log.shell("make test", "boom", status=2)
    assert said(log, "reply") == ["First the tests."]
    assert outcomes(world) == [("make test", False)]


def test_geminis_older_format_is_one_document_that_is_written_anew(world):
    log = Gemini(world)
    turn(log)
    log.save_as_document()
    log.read()
    turn(log, RULE, "make lint", "Understood.")
    log.save_as_document()
    assert said(log, "prompt", "reply") == [GOAL, REPLY, RULE, "Understood."]
    assert outcomes(world) == [("make test", False), ("make lint", False)]


# Reading as it grows


@every_agent
def test_only_what_is_new_is_read(world, builder):
    log = builder(world)
    turn(log)
    log.read()
    log.path.write_bytes(log.path.read_bytes().replace(b"rounding", b"ROUNDING"))
    turn(log, RULE, reply="Understood.")
    assert said(log, "prompt", "reply") == [GOAL, REPLY, RULE, "Understood."]
    assert len(world.events("command")) == 2


@every_agent
def test_hooks_and_transcript_together_count_nothing_twice_and_lose_no_repeat(world, builder):
    log, prompts = builder(world), [GOAL, "go on", "go on", GOAL]
    for prompt in prompts:
        log.hooks.prompt(prompt)
        log.prompt(prompt)
        call = log.shell("make test")
        fields = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_use_id": call}
        log.hooks.send("post-tool-use", **fields)
        log.reply(REPLY)
        log.hooks.reply(REPLY)
    expected = [text for prompt in prompts for text in (prompt, "make test", REPLY)]
    assert said(log, "prompt", "command", "reply") == expected


def test_a_reply_that_reaches_the_transcript_after_its_hook_counts_once(claude):
    claude.hooks.reply(REPLY)
    claude.reply(REPLY)
    assert said(claude, "reply") == [REPLY]


@every_agent
def test_a_half_written_line_waits_for_its_other_half(world, builder):
    log = builder(world)
    log.prompt(GOAL)
    log.prompt("金額に浮動小数点を使わないこと。")
    whole = log.path.read_bytes()
    cut = whole.rindex("浮".encode()) + 1
    log.path.write_bytes(whole[:cut])
    assert said(log, "prompt") == [GOAL]
    log.append(whole[cut:])
    assert said(log, "prompt") == [GOAL, "金額に浮動小数点を使わないこと。"]


@every_agent
def test_broken_and_strange_lines_are_skipped(world, builder):
    log = builder(world)
    log.append(b'\n[]\n\xff\0\n{"type":"user","message":{"cut\n')
    for odd in (None, 7, [], {"type": "item_completed", "item": 1}, {"content": [{"type": 1}]}):
        for kind in ("user", "assistant", "attachment", "event_msg", "response_item", "gemini"):
            fields = ("message", "payload", "attachment", "content", "toolCalls", "timestamp")
            log.write({"type": kind, **dict.fromkeys(fields, odd)})
    log.prompt(GOAL)
    assert said(log, "prompt") == [GOAL]


@every_agent
def test_what_was_read_outlives_the_transcript(world, builder):
    log = builder(world)
    turn(log)
    log.read()
    log.path.unlink()
    log.hooks.prompt(RULE)
    log.hooks.end()
    handoff = world.handoff()
    assert GOAL in handoff and REPLY in handoff and RULE in handoff


@every_agent
def test_reading_again_after_local_was_deleted_adds_nothing(world, builder):
    log = builder(world)
    log.hooks.prompt(GOAL)
    turn(log)
    log.hooks.reply(REPLY)
    shutil.rmtree(world.data / "local")
    assert said(log, "prompt", "command", "reply") == [GOAL, "make test", REPLY]


def test_a_transcript_that_was_replaced_by_a_shorter_one_is_read_from_its_start(claude):
    claude.reply(REPLY * 20)
    claude.read()
    claude.path.write_bytes(claude.path.read_bytes().partition(b"\n")[0] + b"\n")
    claude.prompt(RULE)
    assert said(claude, "prompt") == [GOAL, RULE]


def backlog(log, megabytes):
    prompts = [f"Step {number}: port the next widget." for number in range(megabytes * 4)]
    for number, prompt in enumerate(prompts):
        log.ago = timedelta(minutes=len(prompts) - number)
        log.prompt(prompt)
        log.line("progress", data="x" * 250_000)
    return prompts


def test_a_backlog_of_five_megabytes_is_read_whole_at_once(world):
    log = Claude(world)
    prompts = backlog(log, 5)
    assert said(log, "prompt") == prompts
    assert not list(world.data.glob("local/backlog/*"))


def test_of_a_larger_backlog_the_newest_comes_first_and_maintain_reads_the_rest(world):
    log = Claude(world)
    prompts = backlog(log, 8)
    log.hooks.start()
    with portalocker.Lock(world.data / "local" / "maintain.lock"):  # keeps the hook's own waiting
        first = said(log, "prompt")
    assert first[-19:] == prompts[-19:] and len(first) < len(prompts)
    world.run("maintain")
    assert said(log, "prompt") == prompts


def test_what_maintain_fills_in_does_not_push_the_newest_work_out_of_the_handoff(world):
    log = Claude(world, ago=timedelta(hours=1))
    log.prompt(GOAL)
    log.line("progress", data="x" * 1_000_000)
    for number in range(1500):
        log.reply(f"Looking at widget {number}.")
    log.line("progress", data="x" * 6_000_000)
    log.ago = timedelta(0)
    log.reply(REPLY)
    log.read()
    world.run("maintain")
    assert len(world.events("reply")) == 1501
    assert REPLY in world.handoff()


# Recordings of the real agents


def recording(world, name):
    """A recording's lines, moved into this world."""
    text = (RECORDINGS / name).read_text(encoding="utf-8")
    text = text.replace("/home/dev/shop", world.project.as_posix())
    return text.replace("/home/dev", world.home.as_posix()).rstrip("\n").split("\n")


def play(world, client, calls):
    subscribed = (call for call in calls if call["event"] not in ("PreCompress", "PostToolBatch"))
    return [world.hook(call["event"], AGENT_OF[client], call["stdin"]) for call in subscribed]


@pytest.mark.parametrize("sources", ["hooks", "transcript", "hooks and transcript"])
@pytest.mark.parametrize(
    "name", ["claude-code/injected", "codex/injected", "codex/direct-tools", "gemini/injected"]
)
def test_a_recorded_session_gives_each_event_once(world, name, sources):
    client, variant = name.split("/")
    calls = [*map(json.loads, recording(world, f"{client}/hooks-{variant}.jsonl"))]
    calls = [call for call in calls if call["event"] not in ("PreToolUse", "BeforeTool")]
    play(world, client, calls[:-2] if "hooks" in sources else [])
    if "transcript" in sources:
        path = Path(calls[-1]["stdin"]["transcript_path"])
        path.parent.mkdir(parents=True)
        lines = recording(world, f"{client}/transcript-{variant}.jsonl")
        path.write_bytes("\n".join([*lines, ""]).encode())
    play(world, client, calls[-2:] if "hooks" in sources else calls[-1:])
    is_told = client != "codex" or "transcript" in sources
    assert world.texts("prompt") == ["The cart total ignores quantity. Fix it and add a test."]
    assert [ok for _, ok in outcomes(world)] == ([False, True] if is_told else [None, None])
    assert edited(world) == ["test_cart.py", "cart.py", "cart.py"]
    assert len(stored(world, "plan")) == 1
    assert "\n".join(world.texts("reply")).count("Discounts are still open.") == 1
    assert b"discounts are next" not in world.stored_bytes()
    assert "Update the changelog" in world.handoff("qwen-code")


@pytest.mark.parametrize("client", AGENT_OF)
def test_the_recorded_edge_cases_raise_no_warning_and_store_only_typed_prompts(world, client):
    calls = map(json.loads, recording(world, f"{client}/hooks-edge-cases.jsonl"))
    play(world, client, (call for call in calls if call["event"] != "PreToolUse"))
    assert {"hi"} <= set(world.texts("prompt")) <= {"hi", "again", "fork"}


# import sessions


@pytest.fixture
def history(world):
    logs = [builder(world, ago=timedelta(days=2)) for builder in BUILDERS]
    for log in logs:
        turn(log, f"Port the {log.agent} widget.")
    return logs


def test_import_brings_in_every_agents_history_and_opens_no_finished_task(world, history):
    assert world.json("import", "sessions")["transcripts"] == {"imported": 3}
    listed = {(entry["agent"], entry["title"]) for entry in world.json("handoff", "--list")}
    assert listed == {(log.agent, f"Port the {log.agent} widget.") for log in history}
    assert "Nothing is unfinished" in world.run().stdout
    note = world.handoff()
    assert [log.agent in note for log in history] == [False, False, True]


def test_a_dry_run_counts_and_stores_nothing(world, history):
    assert world.json("import", "sessions", "--dry-run")["transcripts"] == {"to import": 3}
    assert not world.data.exists()


def test_importing_again_adds_only_what_is_new(world, history):
    world.run("import", "sessions")
    before = snapshot(world.data / "journal")
    world.run("import", "sessions")
    assert snapshot(world.data / "journal") == before
    shutil.rmtree(world.data / "local")
    history[0].prompt(RULE)
    world.run("import", "sessions")
    assert len(world.events("prompt")) == 4 and len(world.events("command")) == 3
    assert RULE in task_in(world.handoff())


def test_import_neither_doubles_nor_consumes_a_session_that_hooks_recorded(world, claude):
    claude.hooks.prompt(GOAL)
    world.run("import", "sessions")
    assert world.texts("prompt") == [GOAL]
    assert GOAL in world.handoff()


def test_an_imported_session_that_is_resumed_is_handed_over(world, history):
    world.run("import", "sessions")
    history[0].hooks.start("resume")
    history[0].hooks.prompt(RULE)
    handoff = world.handoff()
    assert "claude-code widget" in handoff and RULE in handoff


def test_import_passes_over_junk_and_projects_with_capture_off(world, claude):
    client = world.repository("client")
    (client / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = false")
    turn(Codex(world, cwd=client))
    Claude(world).append(b"")
    Claude(world).append(b"\xff\0 not a transcript")
    world.run("import", "sessions")
    assert world.texts("prompt") == [GOAL]


# handoff --from-transcript


@every_agent
def test_a_handoff_is_printed_from_a_transcript_without_storing_anything(world, builder):
    log = builder(world)
    turn(log, f"{GOAL} {RULE}")
    handoff = world.run("handoff", "--from-transcript", log.path).stdout
    assert handoff.startswith(f"ai-memory: pending handoff from {log.agent}")
    assert GOAL in handoff and RULE in handoff and "test_vat" in handoff
    assert not world.data.exists()


@pytest.mark.parametrize("content", [None, b"", b"Dear diary"], ids=["missing", "empty", "prose"])
def test_a_file_that_is_no_transcript_is_refused_by_name(world, content):
    path = world.folder / "notes.jsonl"
    if content is not None:
        path.write_bytes(content)
    done = world.run("handoff", "--from-transcript", path, check=False)
    assert done.returncode == 1 and "notes.jsonl" in done.stderr


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("completed (exit code 0)", "passed"), ("failed with exit code 1", "FAILED")],
)
def test_a_check_in_the_background_has_no_result_until_it_is_notified(world, ending, outcome):
    log = Claude(world)
    log.prompt(GOAL)
    call = log.call("Bash", command="npm test", run_in_background=True)
    log.result(call, "Command running in background", details={"backgroundTaskId": "b1"})
    log.read()
    assert "`npm test` was started in the background" in world.run("handoff").stdout
    summary = f'<summary>Background command "Test" {ending}</summary>'
    log.queue("enqueue", f"<task-notification>\n<task-id>b1</task-id>\n{summary}\n")
    log.read()
    assert f"`npm test` {outcome}" in section(world.handoff(), "Repository")


def test_codexs_checks_in_different_folders_each_keep_their_result(world):
    log = Codex(world)
    log.prompt(GOAL)
    for folder, status in (("api", 1), ("web", 0)):
        call = log.call("exec_command", cmd="npm test", workdir=f"{log.cwd}/{folder}")
        log.result(call, f"Process exited with code {status}\nOutput:\n")
    log.read()
    handoff = world.handoff("claude-code")
    assert "`npm test` in api FAILED" in handoff and "`npm test` in web passed" in handoff


def test_a_turn_that_was_rolled_back_leaves_its_files_but_not_its_words(world):
    log = Codex(world)
    log.prompt(GOAL)
    log.reply(REPLY)
    log.prompt("Rewrite everything in Rust. Never use Python.")
    log.item("FileChange", status="completed", changes={f"{log.cwd}/main.rs": {}})
    log.event("thread_rolled_back", num_turns=1)
    log.read()
    handoff = world.handoff("claude-code")
    assert "main.rs" in handoff and "Python" not in handoff


def test_answers_to_codexs_question_tool_are_handed_on_unless_they_are_secret(world):
    log = Codex(world)
    log.prompt(GOAL)
    questions = [{"id": "store", "question": "Which cache?"}]
    questions += [{"id": "pin", "question": "Your PIN?", "isSecret": True}]
    answers = {"store": {"answers": ["Memcached"]}, "pin": {"answers": ["zebracorn"]}}
    log.result(
        log.call("request_user_input", questions=questions), json.dumps({"answers": answers})
    )
    log.read()
    assert '"Which cache?", the user answered "Memcached"' in world.handoff("claude-code")
    assert b"zebracorn" not in world.stored_bytes()


def test_answers_to_geminis_question_tool_are_handed_on(world):
    log = Gemini(world)
    log.prompt(GOAL)
    result = [{"functionResponse": {"response": {"output": '{"answers":{"0":"Memcached"}}'}}}]
    call = {"id": "c1", "name": "ask_user", "args": {"questions": [{"question": "Which cache?"}]}}
    log.message("gemini", "", toolCalls=[call | {"status": "success", "result": result}])
    log.read()
    assert '"Which cache?", the user answered "Memcached"' in world.handoff()


# OpenCode's database, with the columns and values that version 1.19 writes


TASK = "Round the cart total to whole cents"
TABLES = """
CREATE TABLE session (id, parent_id, directory, time_updated);
CREATE TABLE message (id, session_id, time_created, data);
CREATE TABLE part (id, message_id, data);
"""


@pytest.fixture
def database(world):
    (world.home / ".config" / "opencode").mkdir(parents=True)
    (folder := world.home / ".local" / "share" / "opencode").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "opencode.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {TABLES}")
        yield db  # still open, as it is while OpenCode runs


CLOCK = itertools.count(1_790_000_000_000, 1000)


def add(db, session, role, *parts, **fields):
    at = next(CLOCK)
    data = json.dumps({"role": role, **fields})
    db.execute("INSERT INTO message VALUES (?, ?, ?, ?)", (f"msg_{at}", session, at, data))
    for number, part in enumerate(parts):
        row = f"prt_{at}{number}", f"msg_{at}", json.dumps(part)
        db.execute("INSERT INTO part VALUES (?, ?, ?)", row)
    db.execute("UPDATE session SET time_updated = ? WHERE id = ?", (at, session))


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def shell(command, status):
    state = {"status": "completed", "input": {"command": command}, "metadata": {"exit": status}}
    return {"type": "tool", "tool": "bash", "state": state | {"output": ""}}


@pytest.mark.frozen
def test_a_session_is_imported_once_grows_and_leaves_the_database_alone(world, database):
    for row in (("main", None), ("subagent", "main")):
        database.execute("INSERT INTO session VALUES (?, ?, ?, 0)", (*row, str(world.project)))
    add(database, "main", "user", text(TASK), text("An earlier handoff", synthetic=True))
    add(database, "subagent", "user", text("Look for badgers."))
    add(database, "main", "assistant", shell("make lint", 0), shell("make test", 2))
    before = snapshot(world.home)
    assert "1 transcript imported" in world.run("import", "sessions").stdout
    assert snapshot(world.home) == before

    timed_out = shell("make serve", None)
    add(database, "main", "assistant", timed_out, text("It is rounded."), finish="stop")
    world.run("import", "sessions")
    assert world.texts("prompt") == [TASK]
    assert [event["ok"] for event in world.events("command")] == [True, False, False]
    handoff = world.run("handoff", world.json("sessions")[0]["id"]).stdout
    assert_in_order(handoff, "answered", TASK, "It is rounded.", "`make test` FAILED")


def test_a_database_of_another_layout_is_named_and_does_not_stop_init(world, database):
    database.execute("DROP TABLE session")
    done = world.run("import", "sessions", check=False)
    assert done.returncode == 1 and "opencode.db" in done.stderr and "--agent" in done.stderr
    assert "add hooks for OpenCode" in world.run("init").stdout
