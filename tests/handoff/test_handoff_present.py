"""What binds and what is live: the agreed plan, subagents' work, and where each edit was made."""

import pytest

from tests.support.harness import assert_in_order, section, task_in
from tests.support.players import Claude as HookedClaude
from tests.support.players import newest_handoff, settle
from tests.support.repositories import git, new_repository
from tests.support.stories import NEW_TASK, handed_on, history_in, plan_in, quoted, status_of, talk
from tests.support.syncing import needs_git
from tests.support.transcript_builders import Claude, Codex

GOAL = "Speed up the order sync, which takes an hour."
STEPS = [f"{n}. Batch the inserts of table {n}, and keep their order as it is." for n in range(45)]
PLAN = "\n".join(("# Plan", "", *STEPS))
REJECTED = "The user doesn't want to proceed with this tool use. The tool use was rejected."
CHATTER = "I looked through the tables once more, and they are much as they were. " * 12


@pytest.fixture
def claude(world):
    log = Claude(world)
    log.prompt(GOAL)
    return log


def approve_plan(claude):
    claude.result(claude.call("ExitPlanMode", plan="# Plan\n\nRewrite it in Rust."), REJECTED, True)
    file = claude.world.home / ".claude" / "plans" / "quiet-otter.md"
    claude.result(claude.call("Write", file_path=str(file), content=PLAN))
    claude.result(claude.call("ExitPlanMode", plan=PLAN), "User has approved your plan.")
    claude.reply("Table 0 is batched.")


def commit(log, subject):
    log.shell(f"git commit -am '{subject}'", f"[main 1a2b3c4] {subject}\n 1 file changed")


# The plan


def test_the_agreed_plan_stays_whole_with_its_file_and_the_rejected_one_goes(claude):
    approve_plan(claude)
    for number in range(1, 9):
        talk(claude, f"Now do table {number}, as the plan has it, and tell me about it.", CHATTER)
    claude.prompt("Now do table 9, as the plan has it, and tell me about it.")
    handoff = handed_on(claude)
    assert quoted(PLAN) in plan_in(handoff) and "Rust" not in handoff
    assert_in_order(handoff, "approved in turn 1, kept in ", "plans/quiet-otter.md\n")


def test_a_commit_of_its_first_step_does_not_end_a_plan_that_is_being_followed(claude):
    approve_plan(claude)
    claude.prompt("commit that")
    commit(claude, "Batch table 0")
    claude.reply("Committed.")
    claude.prompt("go on")
    assert quoted(PLAN) in plan_in(handed_on(claude))


def test_a_plan_whose_work_is_committed_does_not_bind_the_next_task(claude):
    approve_plan(claude)
    claude.prompt("commit that")
    commit(claude, "Batch the inserts")
    talk(claude, NEW_TASK)
    claude.reply("The button is there.")
    assert STEPS[20] not in handed_on(claude)


def test_plan_mode_is_stated_until_a_plan_is_approved(world):
    log = Claude(world)
    log.prompt(GOAL, permissionMode="plan")
    assert "in plan mode" in status_of(handed_on(log))
    approve_plan(log)
    world.pass_time(minutes=11)  # so that the first window no longer holds it
    assert "plan mode" not in status_of(handed_on(log))


def test_plan_mode_is_not_stated_once_that_turn_has_edited(world):
    log = Claude(world)
    log.prompt(GOAL, permissionMode="plan")
    log.result(log.call("Edit", file_path=str(world.project / "sync.py")))
    assert "plan mode" not in status_of(handed_on(log))


# Checks


def test_a_failure_is_told_with_its_folder_beside_a_pass_in_another(claude):
    output = "=== RUN TestEU\n    tax_test.go:9: got 19\n--- FAIL: TestEU (0.00s)\nFAIL"
    claude.shell("cd api && go test ./...", output, status=1)
    claude.shell("cd web && go test ./...", "ok  \tweb\t0.1s")
    text = section(handed_on(claude), "Repository")
    assert_in_order(
        text, "`go test ./...` in api FAILED", "TestEU", "`go test ./...` in web passed"
    )


def test_a_pass_in_another_checkout_is_not_given_as_this_ones(claude):
    claude.shell("go test ./...", "--- FAIL: TestEU (0.00s)\nFAIL", status=1)
    claude.shell("cd ../main && go test ./...", "ok  \tshop\t0.1s")
    handoff = handed_on(claude)
    assert "FAILED" in (text := section(handoff, "Repository")) and "passed" not in text
    assert "outside this checkout passed" in task_in(handoff)


@needs_git
@pytest.mark.parametrize("is_hooked", [True, False], ids=["hooks", "import"])
@pytest.mark.parametrize("folder", ["store/.claude/worktrees/index", "beside"])
def test_a_pass_after_a_cd_into_another_worktree_clears_no_failure(world, is_hooked, folder):
    world.project = new_repository(world, "store")
    git(world, world.project, "worktree", "add", "-b", "index", tree := world.folder / folder)
    agent = HookedClaude(world, is_hooked).begin()
    agent.ask(GOAL)
    agent.edit("sync.py")
    agent.shell("pytest", "FAILED sync.py::test_order\n1 failed", 1)
    agent.use("Bash", {"command": f"cd {tree.as_posix()}"})
    agent.cwd, agent.branch = str(tree), "index"
    agent.use("Bash", {"command": "pytest"}, "3 passed", {"stdout": "3 passed"})
    agent.finish("It passes there.")
    settle(agent)
    text = section(newest_handoff(world), "Repository")
    assert "`pytest` FAILED" in text and "3 passed" not in text


def test_a_failure_outlasts_many_narrow_passes(claude):
    claude.shell("pytest", "FAILED tax.py::test_eu\n1 failed, 80 passed", status=1)
    for number in range(40):
        claude.shell(f"pytest tests/test_{number}.py", "2 passed")
    text = section(handed_on(claude), "Repository")
    assert_in_order(text, "`pytest` FAILED", "test_39.py` passed")


def test_a_failure_says_when_another_check_has_passed_since(claude):
    claude.shell("go build ./sync", "sync.go:3: undefined: Batch", status=1)
    claude.shell("make test", "4 passed")
    assert_in_order(
        handed_on(claude), "Last run of `go build ./sync` FAILED", "another check passed"
    )


def test_words_that_a_command_only_searches_for_are_not_taken_for_what_it_did(claude):
    claude.result(claude.call("Edit", file_path=str(claude.world.project / "sync.py")))
    claude.shell('grep -l "git init" a.sh | xargs sed -i "s/git commit /git ci /"')
    claude.shell("grep -v _test.go files.txt")
    claude.shell("cat a.toml 2>/dev/null || cat b.toml")
    handoff = handed_on(claude)
    assert "outside this checkout" not in handoff and "its last `git" not in handoff
    assert "latest first: a.toml, files.txt, a.sh\n" in handoff


# Subagents


@pytest.mark.parametrize("is_hooked", [True, False], ids=["hooks", "import"])
def test_a_subagents_edit_is_in_the_work_and_in_the_repository(world, is_hooked):
    agent = HookedClaude(world, is_hooked).begin()
    agent.ask(GOAL)
    agent.delegate("limiter.py")
    handoff = handed_on(agent)
    assert "A subagent edited limiter.py" in task_in(handoff)
    assert "limiter.py" in section(handoff, "Repository")


def test_a_long_report_keeps_its_findings_and_loses_the_words_around_them(claude):
    points = [f"- sync_{n}.py opens a connection for each row." for n in range(6)]
    report = "\n\n".join((*[CHATTER] * 2, "\n".join(points), CHATTER))
    claude.result(claude.call("Agent", description="Find slow queries"), report)
    claude.reply("Now the fixes.")
    task = task_in(handed_on(claude, env={"AI_MEMORY_HANDOFF_BUDGET": "2000"}))
    assert_in_order(task, *points)
    assert "much as they were" not in task


# Edits


def test_an_edit_says_where_and_none_of_its_code_is_stored(world, claude):
    original = "import zebra\n\ndef total(cart):\n    a = 1\n\ndef tax(cart):\n    b = 2\n"
    for line, old in ((4, "a = 1"), (7, "b = 2")):
        new = "quagga = okapi * 3"
        hunk = {"newStart": line - 1, "lines": [" def …", f"-    {old}", f"+    {new}"]}
        details = {"originalFile": original, "newString": new, "structuredPatch": [hunk]}
        call = claude.call("Edit", file_path="cart.py", old_string=old, new_string=new)
        claude.result(call, details=details)
    assert "cart.py (line 4, near total; line 7, near tax)" in task_in(handed_on(claude))
    assert world.traces("quagga", "okapi", "zebra") == []


def test_a_patch_of_codexs_says_where_too(world):
    log = Codex(world)
    log.prompt(GOAL)
    diff = "@@ -40,3 +40,3 @@\n def total(cart):\n-    a = 1\n+    quagga = 3\n"
    changes = {str(world.project / "cart.py"): {"type": "update", "unified_diff": diff}}
    log.item("FileChange", changes=changes, status="completed")
    assert "cart.py (line 41, near total)" in task_in(handed_on(log))
    assert world.traces("quagga") == []


def test_repeated_edits_with_no_place_are_counted(claude):
    for _ in range(3):
        claude.result(claude.call("Edit", file_path="notes.txt"))
    assert "notes.txt (3 edits)" in task_in(handed_on(claude))


def test_an_edit_that_failed_is_told_only_until_one_of_that_file_succeeds(claude):
    for name, has_failed in (("a.py", True), ("b.py", True), ("a.py", False)):
        call = claude.call("Edit", file_path=str(claude.world.project / name))
        claude.result(call, "String not found" if has_failed else "", has_failed)
    assert "- Failed to edit b.py\n- Edited a.py\n" in handed_on(claude)


# What is live, and what is done


def test_a_compactions_summary_keeps_its_goal_and_what_is_pending(claude):
    middle = "\n".join(f"- Looked at table {n}." for n in range(200))
    summary = f"1. Goal: halve the hour\n{middle}\n\n7. Pending: index the orders"
    orders = "Please continue the conversation from where we left it off."
    text = f"This session is being continued.\nAnalysis:\n{CHATTER}\n\nSummary:\n{summary}"
    claude.prompt(f"{text}\n{orders}", isCompactSummary=True)
    handoff = handed_on(claude)
    assert_in_order(handoff, "later steps override it", "halve the hour", "index the orders")
    assert orders not in handoff and "once more" not in handoff


def test_an_answered_task_with_items_open_says_so_in_its_heading(claude):
    claude.result(claude.call("TodoWrite", todos=[{"content": "Index it", "status": "pending"}]))
    claude.reply("The first half is done.")
    claude.line("system", subtype="turn_duration")
    assert status_of(handed_on(claude)).endswith("answered, with to-do items still open")


def test_the_files_read_for_this_task_come_apart_from_those_of_earlier_ones(claude):
    claude.result(claude.call("Read", file_path="sync.py"))
    claude.reply("It takes a minute now.")
    claude.prompt(NEW_TASK)
    claude.result(claude.call("Read", file_path="orders.py"))
    task = task_in(handed_on(claude))
    assert_in_order(task, "for this, latest first: orders.py\n", "in earlier turns: sync.py")


def test_files_read_after_the_last_remark_are_told(claude):
    claude.result(claude.call("Read", file_path="sync.py"))
    claude.reply("Let me check how the orders are stored.")
    claude.result(claude.call("Read", file_path="orders.py"))
    assert_in_order(task_in(handed_on(claude)), "Let me check", "since that remark: orders.py\n")


@pytest.mark.parametrize(("padding", "is_told"), [(0, True), (3, False)])
def test_a_short_request_gets_more_of_the_turn_before_it(claude, padding, is_told):
    claude.reply(" ".join(f"Table {n} is slow for a reason of its own." for n in range(20)))
    claude.prompt(NEW_TASK + " Keep it in the style of the other buttons." * padding)
    assert ("Table 10 " in handed_on(claude)) == is_told


def test_commits_of_an_earlier_branch_do_not_stand_under_this_one(claude):
    commit(claude, "Batch the inserts")
    (claude.world.project / ".git" / "HEAD").write_bytes(b"ref: refs/heads/index\n")
    claude.shell("git checkout -b index", "Switched to a new branch 'index'")
    claude.shell("git commit -am 'Index sku'", "[index 5d6e7f8] Index sku")
    text = section(handed_on(claude), "Repository")
    assert "`index`" in text and "Index sku" in text and "Batch the inserts" not in text


def test_a_committed_turn_shrinks_to_a_line_after_the_live_work(claude):
    claude.result(claude.call("Edit", file_path="sync.py"))
    commit(claude, "Batch the inserts")
    claude.reply(f"It takes a minute now. {CHATTER}")
    talk(claude, "Rename the sync job, so that it is easier to find in the logs.", "Renamed.")
    claude.prompt("Make the search for orders faster too, in the same way.")
    claude.result(claude.call("Edit", file_path="search.py"))
    claude.reply(f"Search is quick now. {CHATTER}")
    claude.prompt(NEW_TASK)
    handoff = handed_on(claude)
    committed, _, uncommitted = history_in(handoff).splitlines()
    assert len(committed) < len(uncommitted) and len(committed) < 450
    assert_in_order(handoff, NEW_TASK, "## Repository", "It takes a minute now.")
