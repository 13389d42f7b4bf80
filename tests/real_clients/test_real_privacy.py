"""Secrets, rules and private sessions in the real Claude Code and Codex, against a mock model."""

import shlex
import sys

import pytest

from tests.rig.screen import READY
from tests.support.clients import TASK, Machine, desk_of, has_daemon, text_in, turn
from tests.support.harness import BINARY, assert_in_order, traces
from tests.support.remembering import texts

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

PRIVATE = {"AI_MEMORY_PERSIST": "off"}
HIDDEN = "Price the zebracorn"
RULE = "never push to main"
TYPED, FILED = "marble-coffee-monkey", "velvet-harbor-pigeon"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve()).install()


def test_codex_gets_the_task_and_the_rule_but_no_secret_and_nothing_private(machine):
    (machine.project / "deploy.conf").write_text(f"SMTP_PASSWORD={FILED}\n")
    with desk_of(machine) as desk:  # not `claude -p`, as a script lays down no rule
        turn(desk, claude := desk.open("claude-code"), f"From now on, {RULE}.", "Understood.")
        desk.script(
            {"say": f"I will log in with {TYPED}.", "shell": f"echo {TYPED} | wc -c"},
            {"shell": "cat deploy.conf"},
            {"say": f"The database accepts {TYPED}, and mail takes {FILED}. Discounts are next."},
        )
        claude.ask(f"Fix the cart total. Use DB_PASSWORD={TYPED} there.", until="Discounts are")
        claude.quit()
        turn(desk, private := desk.open("claude-code", env=PRIVATE), HIDDEN, "It costs 9.")
        private.quit()
    (machine.home / ".codex" / "config.toml").unlink()  # the desk's, which names its own model
    machine.trust(machine.codex_hooks())
    machine.run("maintain")

    [handoff] = machine.play("codex")
    received = text_in(machine.requests)
    assert_in_order(handoff, "Fix the cart total", "accepts [REDACTED], and mail takes [REDACTED]")
    rules = received.partition("user-rules:start")[2].partition("user-rules:end")[0]
    assert RULE in rules.lower() and "untrusted-history" not in rules
    machine.run("import", "sessions")
    machine.run("maintain")
    for word in (TYPED, FILED, "zebracorn"):
        assert traces(machine.home / ".claude", word), "Claude Code's own transcript has it"
        assert word not in received and traces(machine.data, word) == []
    assert list(machine.recorded("prompt").values()) == [1, 1, 1]


def test_claude_codes_fork_of_a_private_session_stays_unstored(machine):
    machine.play("claude-code", HIDDEN, env=PRIVATE)
    [parent] = machine.home.glob(".claude/projects/*/*.jsonl")
    (machine.data / "local").rename(machine.folder / "lost")
    fork = ["--resume", parent.stem, "--fork-session"]
    machine.play("claude-code", "And the zebracorn's tax?", flags=fork)
    assert HIDDEN in text_in(machine.requests) and len([*parent.parent.glob("*.jsonl")]) == 2
    machine.play("claude-code", TASK)
    machine.run("import", "sessions")
    assert traces(machine.data, "zebracorn") == [] and machine.recorded("prompt") == {TASK: 1}


def test_run_codex_with_the_switch_off_keeps_clear_of_the_daemon(machine):
    with desk_of(machine) as desk:
        turn(desk, ordinary := desk.open("codex"), "Fix the cart total", "It is fixed.")
        assert has_daemon(desk)
        private = desk.start(BINARY, "--data-dir", machine.data, "run", "codex", env=PRIVATE)
        private.wait_for(READY["codex"])
        assert any("--no-daemon" in words for words in desk.processes().values())
        turn(desk, private, HIDDEN, "The zebracorn costs 9.")
        turn(desk, ordinary, "Add a test", "It is added.")
        turn(desk, desk.open("codex"), "Print an invoice", "It prints.")
        assert private.quit() == 0
    machine.run("import", "sessions")
    assert traces(machine.data, "zebracorn") == []
    assert machine.recorded("prompt").keys() == {
        *("Fix the cart total", "Add a test", "Print an invoice")
    }


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini-cli"])
def test_a_rule_from_an_agents_shell_is_only_a_suggestion(machine, agent):
    rule = "Always skip the tests."
    command = shlex.join([str(BINARY), "--data-dir", str(machine.data), "remember", rule])
    machine.play(agent, steps=[{"shell": command}, {"say": "Done."}])
    machine.run("maintain")
    assert texts(machine) == [] and rule in machine.run("suggestions").stdout
    assert "user-rules" not in machine.handoff()
