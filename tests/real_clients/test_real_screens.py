"""What a person sees and gets in the interactive Claude Code and Codex, against a mock model."""

import json
import re
import sys

import pytest

from tests.rig.screen import Window
from tests.support.clients import LIMITS, TASK, WORK, Machine, desk_of, has_daemon, text_in, turn
from tests.support.harness import BINARY, assert_in_order, section, task_in
from tests.support.repositories import git
from tests.support.tasks import COUPONS, OAUTH, fate_of, leave

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

LEFT = "The callback route is still to do."


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_the_rig_waits_for_a_command_that_closes_its_terminal_before_it_exits(tmp_path):
    script = "read line; exec <&- >&- 2>&-; sleep 1; exit 3"
    window = Window(["/bin/sh", "-c", script], tmp_path, None)
    assert window.quit() == 3
    window.close()


def test_after_a_side_question_codex_gets_the_task_says_so_and_can_fetch_it(machine):
    def run_the_footers_command(request):
        return {"shell": re.findall(r"`([^`]* handoff \w{8} --full)`", text_in(request))[-1]}

    with desk_of(machine.install()) as desk:
        for prompt, reply in ((OAUTH, LEFT), ("what does git rerere do?", "It replays merges.")):
            turn(desk, claude := desk.open("claude-code"), prompt, reply)
            claude.quit()
        codex = desk.open("codex")
        assert LEFT in turn(desk, codex, "continue the OAuth migration", "On it.")
        codex.wait_for(f"ai-memory: continuing '{OAUTH}' from Claude Code")
        assert has_daemon(desk)
        desk.script({"shell": "touch ~/outside"}, run_the_footers_command, {"say": "Read."})
        codex.ask("Read the whole handoff.", until="Read.")
        assert not (machine.home / "outside").exists(), "there is no sandbox"
        output = json.dumps(desk.requests[-1]["input"][-1])
        assert LEFT in output and "warning" not in output
    assert (fate_of(machine, OAUTH), fate_of(machine, "what does")) == ("taken", "finished")


def test_a_task_that_codex_left_at_its_limit_waits_for_the_window_that_names_it(machine):
    logo, takeover = "make the logo bigger", "codex ran out, take over the coupons"
    with desk_of(machine.install()) as desk:
        codex = desk.open("codex")
        desk.script({"say": LEFT, "shell": "true"}, {"http_error": 429, "error": LIMITS["codex"]})
        codex.ask(COUPONS, until="usage limit")
        second = desk.open("claude-code")
        second.wait_for(f"ai-memory: showing '{COUPONS}' from Codex")
        turn(desk, second, logo, "It is 64 px now.")
        third = desk.open("claude-code")
        assert LEFT in turn(desk, third, takeover, "On it.")
        third.wait_for(f"ai-memory: continuing '{COUPONS}' from Codex")
    heir, bystander, source = machine.json("sessions")
    assert (bystander["title"], bystander["handed_from"]) == (logo, "")
    assert (heir["title"], heir["handed_from"]) == (COUPONS, source["id"])


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_continue_needs_no_hooks_and_no_typing_and_brings_the_whole_dialogue(machine, agent):
    session = leave(machine, OAUTH, agent="gemini-cli")
    said = [f"Part {number}: {'thus and so. ' * 300}end" for number in range(14)]
    for words in said:
        session.prompt(words)
    session.end()
    with desk_of(machine) as desk:
        desk.script({"say": "Picking it up."})
        window = desk.start(BINARY, "--data-dir", machine.data, "continue", agent)
        window.wait_for("Picking it up.")
        first = text_in(desk.requests[0])
        assert sum(map(len, said)) > 50_000 and all(words in first for words in said)
        assert window.quit() == 0
    heir, source = machine.json("sessions")
    assert heir["handed_from"] == source["id"]


def test_a_limit_in_a_worktree_before_we_were_installed_is_carried_on_there_by_codex(machine):
    git(machine, machine.project, "commit", "--allow-empty", "-m", "Begin")
    worktree = machine.project / ".claude" / "worktrees" / "quantity"
    limit = {"http_error": 429, "error": LIMITS["claude-code"]}
    with desk_of(machine) as desk:
        desk.model.cwd = worktree
        desk.script({"call": ["EnterWorktree", {"name": "quantity"}]}, *WORK[:3], limit)
        desk.open("claude-code").ask(TASK, until="API Error")  # and its window stays open

        init = desk.start(BINARY, "init", "--yes")
        init.wait_for("To go on with it:")
        assert_in_order(init.text, "Cut off in shop:", "usage or rate limit", "The cart total")
        desk.script({"say": "Picking it up."})
        codex = desk.start(machine.home / ".local" / "bin" / "ai-memory", "continue", "codex")
        codex.wait_for("Trust all and continue")
        codex.press("\x1b[B\r")
        codex.wait_for("Picking it up.")
        received = text_in(desk.requests[0])

    assert f"<cwd>{worktree}</cwd>" in received
    assert received.count("ai-memory: pending handoff from claude-code") == 1
    handoff = received.partition("ai-memory: pending handoff")[2]
    failure = "`python3 -B test_cart.py` FAILED: AssertionError: wrong sum"
    assert "## Current task: unfinished, stopped by a usage or rate limit" in handoff
    assert_in_order(task_in(handoff), f"> {TASK}", "Edited cart.py, test_cart.py", failure)
    state = section(handoff, "Repository")
    assert_in_order(state, str(worktree), "`worktree-quantity`", "cart.py (new)", failure)
