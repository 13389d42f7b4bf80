"""The current task in a handoff: its status, its request, what that leans on, and its work."""

import json

import pytest

from tests.support.harness import assert_in_order, section, task_in, to_do_in
from tests.support.remembering import tool
from tests.support.stories import (
    NEW_TASK,
    OPTIONS,
    handed_on,
    handoff_after,
    history_in,
    page_of_session,
    plan_in,
    quoted,
    rules_in,
    status_of,
    story_in,
    talk,
)
from tests.support.transcript_builders import BUILDERS, Claude, Codex

GOAL = "Speed up the order sync, which takes an hour."
FINDING = (
    "`Invoice.total` calls `Cart.total` too, so invoices would change with it. The credit notes"
    " negate before they round, which is why the two differ by one cent on refunds."
)
REJECTED = "The user doesn't want to proceed with this tool use. The tool use was rejected."


@pytest.fixture
def claude(world):
    log = Claude(world)
    log.prompt(GOAL)
    return log


def cut_off_session(world):
    session = world.session()
    talk(session, "The cart total ignores quantity. Never use floats for money.", "Fixed the sum.")
    talk(session, "Totals are off by a cent on some invoices. Why is that?", OPTIONS)
    session.prompt("B, but leave the stored orders alone")
    session.plan({"Own sum": "completed", "Credit notes": "in_progress", "Docs": "pending"})
    session.tool("Read", file_path=str(world.project / "shop" / "cart.py"))
    session.send("reply", text=FINDING)
    session.edit("shop/invoice.py")
    session.shell("pytest", "FAILED test_credit_note - assert 1999 == 2000\n1 failed", status=1)
    session.send("reply", text="Fixing the credit notes, then the cart.")
    session.hit_limit()
    return session


def test_a_turn_that_hit_a_limit_is_handed_on_with_each_part_in_its_place(world):
    cut_off_session(world)
    assert_in_order(
        world.handoff(),
        "ai-memory: pending handoff from claude-code (Claude Code), last active ",
        " (it hit a rate limit)\n",
        "\n## Current task: unfinished, stopped by a usage or rate limit",
        "User:\n> B, but leave the stored orders alone\n",
        f"- Agent: {FINDING}\n",
        "- Edited shop/invoice.py\n",
        "`pytest` FAILED: test_credit_note - assert 1999 == 2000",
        "- Agent, last: Fixing the credit notes, then the cart.\n",
        "- Credit notes (in progress)\n- Docs\n",
        "Files read for this, latest first: shop/cart.py\n",
        "## Repository",
        "Branch `main`",
        "\n## What led up to it",
        "User:\n> Totals are off by a cent",
        quoted(OPTIONS),
        "\n## The user laid down",
        "- Turn 1: Never use floats for money.\n",
        "## Earlier, oldest first (history",
        "1. The cart total ignores quantity. Never use floats for money. → Fixed the sum.\n",
        " --full`\n",
    )


def test_the_reminder_the_page_restore_and_mcp_give_the_same_account(world):
    def account(text):
        parts = (story_in(text), section(text, "Repository"), rules_in(text), history_in(text))
        assert all(parts)
        return [line for line in "\n".join((status_of(text), *parts)).splitlines() if line]

    session = cut_off_session(world)
    expected = account(world.json("handoff")["handoff"]["text"])
    reminder = session.start("compact")
    restored = world.json("session", "restore", session.fields["session_id"])["context"]

    assert reminder.startswith("ai-memory: this session before compaction")
    assert account(reminder) == expected
    assert account(restored) == expected
    assert account(page_of_session(world)) == expected
    assert account(tool(world, "handoff_accept")["handoff"]["summary"]) == expected


# Status


@pytest.mark.parametrize(
    ("event", "fields", "status"),
    [
        ("stop", {"last_assistant_message": "It takes a minute now."}, "Last task: answered"),
        ("stop", {}, "Current task: unfinished, no closing reply was recorded"),
        ("stop-failure", {"error": "rate_limit"}, "Current task: unfinished, stopped by a usage"),
        ("stop-failure", {"error": "503"}, "Current task: unfinished, stopped by an error"),
        ("interrupt", {}, "Current task: unfinished, interrupted by the user"),
        ("session-end", {}, "Current task: unfinished, cut off in mid-turn"),
    ],
)
def test_the_status_says_how_the_last_turn_ended(world, event, fields, status):
    session = world.session()
    session.prompt(GOAL)
    session.send("reply", text="First I will look at the queries.")
    session.edit("sync.py")
    session.send(event, **fields)
    assert status_of(world.handoff()).startswith(f"## {status}")


def test_a_limit_that_the_session_got_past_is_not_its_status(world):
    session = world.session()
    session.prompt(GOAL)
    session.hit_limit()
    talk(session, "try again", "It takes a minute now.").end()
    handoff = world.handoff()
    assert status_of(handoff) == "## Last task: answered"
    assert "limit" not in handoff.partition("\n")[0]
    assert_in_order(story_in(handoff), GOAL, "> try again", "It takes a minute now.")


def test_a_remark_on_the_way_is_no_answer(world, claude):
    codex = Codex(world)
    codex.prompt(GOAL)
    codex.reply("First the queries.", phase="commentary")
    content = [{"type": "text", "text": "First the queries."}]
    claude.line("assistant", message={"content": content, "stop_reason": "tool_use"})
    for log in (claude, codex):
        handoff = world.run("handoff", "--from-transcript", log.path).stdout
        assert "unfinished, cut off" in status_of(handoff)


# The request


@pytest.mark.parametrize("builder", BUILDERS)
def test_the_request_and_the_last_message_keep_their_paragraphs_and_lists(world, builder):
    cases = "\n".join(f"{n}. Orders of kind {n} keep their own rounding." for n in range(1, 40))
    request = f"{GOAL}\n\n## Don't\n- touch the middleware\n- add migrations\n\nCases:\n{cases}"
    reply = "It is faster.\n\nStill open:\n- the BOM header\n- the docs\n\nShould refunds wait?"
    task = task_in(handed_on(talk(builder(world), request, reply)))
    assert f"User:\n{quoted(request)}\n" in task
    assert quoted(reply) in task.replace("\n  >", "\n>")


def test_a_request_too_long_for_a_hook_keeps_both_ends_and_marks_the_cut(world):
    middle = [
        f"Paragraph {n} is about table {n}. {'It has many rows. ' * 9}End." for n in range(70)
    ]
    task = task_in(handoff_after(world, "\n\n".join((GOAL, *middle, "Start with the index."))))
    assert_in_order(task, GOAL, middle[0], "[…", middle[-1], "Start with the index.")
    assert all((paragraph[:14] in task) == (paragraph in task) for paragraph in middle)


@pytest.mark.parametrize(
    ("offer", "answer"),
    [
        ("The index on sku is unused and can go. Shall I drop it?", "yes"),
        (OPTIONS, "B"),
        (OPTIONS, "The first is too slow for us, so take the other one, and add a benchmark too."),
        (
            "I found three faults:\n1. N+1 query\n2. No index\n3. Retries\n\nI fixed 1.",
            "do the rest",
        ),
        ("Faults:\n- N+1 query\n- No index", "fix the second, and open an issue for the other one"),
        (
            "古いテーブルを削除しましょうか？",
            "はい、お願いします。ただしバックアップを先に取って。",
        ),
        ("Je, nifute jedwali la zamani?", "ndiyo"),
    ],
    ids=["yes", "B", "in words", "the rest", "from a list", "Japanese", "Swahili"],
)
def test_an_answer_comes_with_all_that_it_answers(world, offer, answer):
    task = story_in(handoff_after(world, GOAL, offer, answer))
    assert_in_order(task, quoted(GOAL), "Agent", quoted(offer), f"User:\n{quoted(answer)}")


def test_a_run_of_bare_requests_leads_back_to_the_one_with_substance(world):
    rounds = [line for n in range(8) for line in ("go on", f"Batch {n} is ported.")]
    task = story_in(handoff_after(world, GOAL, OPTIONS, "B", "Started.", *rounds, "continue"))
    assert_in_order(task, GOAL, quoted(OPTIONS), "> B\n", "Batch 7 is ported.", "> continue")


def test_a_go_ahead_comes_with_the_plan_that_it_is_for(world):
    plan = "# Plan\n\n1. Batch the inserts\n2. Add an index on sku"
    claude, codex = Claude(world), Codex(world)
    claude.prompt(GOAL)
    claude.result(claude.call("ExitPlanMode", plan=plan), "User has approved your plan.")
    codex.prompt(GOAL)
    codex.item("Plan", text=plan)
    talk(codex, "Implement the plan.")
    handoff = handed_on(claude)
    assert_in_order(task_in(handoff), GOAL, "The user approved")
    assert quoted(plan) in plan_in(handoff)
    task = story_in(handed_on(codex)).replace("\n  >", "\n>")
    assert_in_order(task, GOAL, "The agent's plan", quoted(plan), "> Implement the plan.")


def test_a_request_after_a_turn_that_was_cut_off_comes_with_that_turns_work(world, claude):
    claude.reply(FINDING)
    claude.shell("make bench", "error: no such table", status=2)
    claude.prompt("[Request interrupted by user]")
    claude.prompt("Create the table first, with the script in the tools folder.")
    task = story_in(handed_on(claude))
    assert_in_order(task, "interrupted by the user", GOAL, FINDING, "no such table", "Create the")


def test_a_new_task_leaves_the_finished_one_to_history(world):
    handoff = handoff_after(world, GOAL, "It takes a minute now.", NEW_TASK)
    assert NEW_TASK in task_in(handoff) and "order sync" not in story_in(handoff)
    assert history_in(handoff) == f"1. {GOAL} → It takes a minute now."


def test_a_language_with_no_word_list_gets_every_part_that_rests_on_structure(world):
    log = Claude(world)
    talk(log, "Ongeza kitufe cha kupakua kwenye ukurasa wa oda.", "Kitufe kimeongezwa.")
    talk(
        log,
        "Korjaa tilausten haku, se on aivan liian hidas.",
        "A. Indeksi\nB. Välimuisti\n\nKumpi?",
    )
    log.prompt("ข้อ B")
    log.reply("กำลังเพิ่มแคช")
    log.shell("pytest", "FAILED test_haku\n1 failed", status=1)
    handoff = handed_on(log)
    assert "unfinished" in status_of(handoff)
    assert_in_order(story_in(handoff), "Korjaa", "B. Välimuisti", "> ข้อ B", "แคช", "test_haku")
    assert history_in(handoff).endswith("ukurasa wa oda. → Kitufe kimeongezwa.")


# Its work


@pytest.mark.parametrize("builder", BUILDERS)
def test_the_work_is_told_in_its_order_with_the_line_that_tells(world, builder):
    log = builder(world)
    log.prompt(GOAL)
    log.reply("First the tests.")
    log.shell("pytest", "collecting\nFAILED test_sync - assert 3 == 4\n1 failed", status=1)
    log.reply(FINDING)
    log.shell("./migrate.sh", "connecting\nfatal: no database", status=2)
    log.shell("pytest", "collecting\n8 passed")
    log.reply("Now the index.")
    log.shell("./reindex.sh")
    task = task_in(handed_on(log))
    assert_in_order(
        task,
        *(GOAL, "First the tests.", "`pytest` FAILED", "assert 3 == 4", FINDING),
        *("`./migrate.sh` FAILED: fatal: no database", "`pytest` passed: 8 passed"),
        *("Agent, last: Now the index.", "`./reindex.sh`"),
    )
    assert "collecting" not in task and "connecting" not in task


def test_findings_outlast_routine_steps(world, claude):
    claude.reply(FINDING)
    for number in range(120):
        claude.reply(f"Now widget {number}.")
        claude.shell(f"./port.sh widget{number} --from legacy/widgets --to modern/widgets")
    task = task_in(handed_on(claude, env={"AI_MEMORY_HANDOFF_BUDGET": "1500"}))
    assert_in_order(task, GOAL, "not every step", FINDING, "widget118", "widget119")
    assert "widget60" not in task


def test_a_finding_from_the_start_of_a_very_long_turn_is_kept(world, claude):
    claude.reply(FINDING)
    for number in range(900):
        claude.shell(f"./port.sh widget{number}")
    assert_in_order(task_in(handed_on(claude)), GOAL, FINDING, "widget899")


def test_what_the_user_said_or_chose_in_mid_turn_is_in_its_place(world, claude):
    options = [{"label": "Memcached", "description": "ops already runs it"}]
    questions = [{"question": "Which cache?", "options": options}]
    details = {"questions": questions, "answers": {"Which cache?": "Memcached"}}
    claude.result(claude.call("AskUserQuestion", questions=questions), details=details)
    claude.shell("./seed.sh")
    claude.queue("enqueue", "Skip the archived orders.")
    claude.queue("remove")
    assert_in_order(
        task_in(handed_on(claude)),
        f"User:\n> {GOAL}",
        '"Which cache?", the user answered "Memcached" (ops already runs it)',
        "./seed.sh",
        "User, in mid-turn: Skip the archived orders.",
    )


def test_subagents_results_are_told_without_their_wrapping_or_their_own_steps(world, claude):
    call = claude.call("Agent", description="Find slow queries", prompt="Look for zebracorns.")
    claude.reply("A zebracorn, thinks the subagent.", isSidechain=True)
    claude.result(call, "The N+1 is in sync.py.\nagentId: a1 (for resuming)\n<usage>9</usage>")
    call = claude.call("Agent", description="Read the schema")
    claude.result(call, "Async agent launched.", details={"status": "async_launched"})
    claude.prompt(
        "<task-notification>\n<task-id>a2</task-id>\n<status>completed</status>\n"
        '<summary>Agent "Read the schema" finished</summary>\n<result>sku has no index.</result>\n'
        "<usage>9</usage>\n</task-notification>"
    )
    task = task_in(handed_on(claude))
    assert_in_order(
        task,
        "Subagent's result (Find slow queries): The N+1 is in sync.py.\n",
        "Subagent's result (Read the schema): sku has no index.",
    )
    assert not any(word in task for word in ("zebracorn", "agentId", "usage", "launched"))


def test_a_result_of_codexs_subagent_is_told_once_by_however_many_routes_it_came(world):
    log, status = Codex(world), {"completed": "The N+1 is in sync.py."}
    log.prompt(GOAL)
    log.result(log.call("wait_agent"), json.dumps({"status": {"T2": status}}))
    log.item("CollabAgentToolCall", agents_states={"T2": status})
    notice = json.dumps({"agent_path": "T2", "status": status})
    log.model_message("user", f"<subagent_notification>\n{notice}\n</subagent_notification>")
    task = task_in(handed_on(log))
    assert "Subagent's result: The N+1 is in sync.py." in task and task.count("N+1") == 1


def test_a_result_that_codex_gives_only_as_a_notification_is_told(world):
    log, notice = Codex(world), {"agent_path": "T2", "status": {"completed": "sku has no index."}}
    log.prompt(GOAL)
    text = f"<subagent_notification>\n{json.dumps(notice)}\n</subagent_notification>"
    log.model_message("user", text)
    assert "Subagent's result: sku has no index." in task_in(handed_on(log))


def test_a_refused_call_is_told_as_not_done_with_the_users_reason(world, claude):
    claude.result(claude.call("Edit", file_path="schema.sql"), REJECTED, is_error=True)
    reason = f"{REJECTED} To tell you how to proceed, the user said:\nThat is the live database."
    claude.result(claude.call("Bash", command="make migrate"), reason, is_error=True)
    handoff = handed_on(claude)
    assert_in_order(
        task_in(handoff),
        "Refused, and not done: an edit of schema.sql",
        "Refused, and not done: `make migrate`",
        "User, in mid-turn: That is the live database.",
    )
    assert "FAILED" not in handoff and "schema.sql" not in section(handoff, "Repository")


def test_a_call_is_said_to_have_no_result_only_until_it_has_one(world, claude):
    migration = claude.call("Bash", command="make migrate")
    options = [{"label": "Redis", "description": "shared"}]
    claude.call("AskUserQuestion", questions=[{"question": "Which cache?", "options": options}])
    task = task_in(handed_on(claude))
    assert_in_order(task, "No result came for `make migrate`", "Which cache?", "Redis: shared")
    claude.result(migration)
    world.pass_time(minutes=11)  # so that the first window no longer holds it
    task = task_in(handed_on(claude))
    assert "Ran `make migrate`" in task and "No result came for `make" not in task


def test_the_files_read_are_named_once_and_the_latest_first(world, claude):
    for name in ("sync.py", "models.py", "sync.py", "edited.py"):
        claude.result(claude.call("Read", file_path=str(world.project / name)))
    claude.result(claude.call("Read", file_path="missing.py"), "Error: no such file", is_error=True)
    claude.shell("sed -n '1,40p' db/schema.sql")
    claude.result(claude.call("Edit", file_path="edited.py"))
    assert task_in(handed_on(claude)).endswith(": db/schema.sql, edited.py, sync.py, models.py")


def test_parts_of_a_command_are_never_joined_into_one_that_did_not_run(world, claude):
    claude.shell("./seed; ls; pytest", "FAILED test_sync", status=1)
    handoff = handed_on(claude)
    assert "`./seed; ls; pytest` FAILED" in handoff and "&&" not in handoff


def test_a_to_do_list_is_of_the_present_only_while_its_task_is(world):
    session = world.session()
    session.prompt(GOAL)
    session.plan({"Batch the inserts": "completed", "Add the index": "pending"})
    talk(session, "go on")
    assert to_do_in(world.handoff()) == ["Add the index"]
    session.reply("The sync is fast now.")
    session.prompt(NEW_TASK)
    assert "Add the index" not in world.handoff()


# History


def test_each_earlier_task_is_one_line_of_request_and_outcome_oldest_first(world):
    log, rooms = Claude(world), ("kitchen", "garden", "cellar")
    for room in rooms:
        reply = f"The {room} is blue. {'The paint came from the palette file. ' * 40}\n\nAll done."
        talk(log, f"Repaint the {room} page in the colours of the brand.", reply)
    log.prompt(NEW_TASK)
    lines = history_in(handed_on(log)).splitlines()
    for number, (room, line) in enumerate(zip(rooms, lines, strict=True), 1):
        assert_in_order(
            line, f"{number}. Repaint the {room} page", f" → The {room} is blue.", "[…]"
        )


def test_finished_work_and_a_reversed_choice_stand_only_in_history(world):
    handoff = handoff_after(
        world,
        *("Add coupons, and use Redis for their cache.", "Still to do: the changelog."),
        *("lets do this instead: switch the cache to Memcached", "Switched, changelog written."),
        *(NEW_TASK, "The button is there."),
    )
    history = history_in(handoff)
    assert_in_order(history, "Redis", "Still to do", "Memcached", "changelog written")
    assert not any(word in handoff.replace(history, "") for word in ("Redis", "changelog", "lets"))


# Transcripts that are cut, torn or unknown


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_transcript_that_is_cut_torn_or_unknown_gives_a_shorter_handoff(world, builder):
    log = builder(world)
    log.prompt(GOAL)
    log.shell("make bench")
    before = log.path.read_bytes()
    log.reply("It takes a minute now.")
    reply = log.path.read_bytes().removeprefix(before)
    for ending in (
        reply[: reply.index(b"minute")],
        b"\0" * 4096 + reply[reply.index(b"\n") - 9 :],
        reply.replace(b'"type":"', b'"type":"later_'),
    ):
        log.path.write_bytes(before + ending)
        done = world.run("handoff", "--from-transcript", log.path)
        assert done.stderr == "" and "unfinished" in status_of(done.stdout)
        assert_in_order(task_in(done.stdout), GOAL, "make bench")
        assert "minute" not in done.stdout


def test_a_transcript_whose_start_is_lost_gives_what_is_left(world, claude):
    claude.shell("make bench")
    talk(claude, NEW_TASK, "The button is there.")
    whole = claude.path.read_bytes()
    claude.path.write_bytes(whole[whole.index(b"make bench") :])
    handoff = handed_on(claude)
    assert_in_order(task_in(handoff), NEW_TASK, "The button is there.")
    assert "order sync" not in handoff and not history_in(handoff)
