"""The real agents' CLIs hand work to each other, against a mock model and with no server."""

import json
import re
import shutil
import sys

import pytest

from tests.support.clients import (
    AGENTS,
    LAST_WORDS,
    LIMITS,
    OPEN_ITEMS,
    TASK,
    WORK,
    Machine,
    assert_tells_of_the_work,
    text_in,
)
from tests.support.harness import BINARY, to_do_in

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


@pytest.mark.parametrize("ending", ["exit", "kill", "limit"])
@pytest.mark.parametrize("source", AGENTS)
def test_both_other_agents_are_told_the_facts(machine, source, ending):
    last_step, status = {
        "exit": ({"say": LAST_WORDS}, 0),
        "kill": ({"signal": "SIGKILL"}, 137),
        "limit": ({"http_error": 429, "error": LIMITS[source]}, 1),
    }[ending]
    # Headless Gemini tells neither a hook nor its transcript of a limit: its turn just ends.
    names_limit = ending == "limit" and source != "gemini-cli"
    machine.install()
    assert machine.play(source, TASK, [*WORK, last_step], status) == []

    # A receiver that is recorded would be the newest session, and the next one's source.
    for receiver in (agent for agent in AGENTS if agent != source):
        [handoff] = machine.play(receiver, env={"AI_MEMORY_PERSIST": "false"})
        assert handoff.startswith(f"ai-memory: pending handoff from {source}")
        assert_tells_of_the_work(handoff, "The sum must multiply.")
        assert to_do_in(handoff) == OPEN_ITEMS
        assert ("## Last task: answered" in handoff) == (ending == "exit")
        assert ("## Current task: unfinished" in handoff) == (ending != "exit")
        assert (f"Agent, last: {LAST_WORDS}" in handoff) == (ending == "exit")
        assert ("## Current task: unfinished, stopped by a usage" in handoff) == names_limit
        assert ("limit" in handoff) == names_limit
        assert ("interrupted" in handoff.lower()) == (ending != "exit" and not names_limit)

    assert machine.recorded("prompt") == {TASK: 1}
    assert machine.recorded("command") == {"python3 -B test_cart.py": 2}
    assert max(machine.recorded("reply").values()) == 1
    assert len({event["id"] for event in machine.events("edit") if not event.get("git")}) == 3


@pytest.mark.parametrize("agent", AGENTS)
def test_every_hook_works_from_an_awkward_path_and_nothing_is_recorded_twice(tmp_path, agent):
    name = 'Jane\'s "記憶"　$HOME ${HOME} & `id` (x86)'
    machine = Machine(tmp_path.resolve(), name).install("--all-events")
    machine.leave_work()
    steps = [{"say": "I will check.", "shell": "python3 --version"}, {"say": "All is well."}]
    [handoff] = machine.play(agent, "Carry on.", steps)
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert machine.recorded("command") == {"python3 --version": 1}
    said = " ".join(machine.recorded("reply").elements())
    assert said.count("I will check.") == said.count("All is well.") == 1
    journal = b"".join(log.read_bytes() for log in machine.data.glob("journal/**/*.jsonl"))
    assert b"pending handoff" not in journal
    assert machine.json("handoff")["handoff"]["agent"] == "claude-code"  # a script consumes nothing
    assert not (machine.data / "local" / "errors.jsonl").exists()


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_still_works_when_the_runtime_is_gone(machine, agent):
    machine.install()
    shutil.rmtree(machine.data)
    assert machine.play(agent, steps=[{"shell": "touch done"}, {"say": "Done."}]) == []
    assert (machine.project / "done").exists()


def test_a_session_of_codexs_shared_server_is_not_called_still_open(machine):
    show = [str(BINARY), "--data-dir", str(machine.data), "handoff"]
    done = machine.install().rig(agent="codex", app_server=True, prompt=TASK, then=show)
    assert "Never use floats for money" in done.stdout, done.stderr
    assert "(still open)" not in done.stdout


def test_codex_runs_no_hook_until_the_user_trusts_it(machine):
    machine.run("install-hooks", "--apply")
    machine.leave_work()
    assert {hook["trustStatus"] for hook in machine.codex_hooks()} == {"untrusted"}
    assert machine.play("codex") == []
    assert machine.recorded("prompt") == {TASK: 1}


@pytest.mark.parametrize("flags", [[], ["--all-events"]], ids=["usual", "all events"])
def test_doctor_and_codex_agree_on_which_hooks_are_trusted(tmp_path, flags):
    machine = Machine(tmp_path.resolve(), "Jane's 記憶")
    machine.run("install-hooks", "--apply", *flags)
    hooks = machine.codex_hooks()
    installed = json.loads((machine.home / ".codex" / "hooks.json").read_bytes())["hooks"]
    assert (len(hooks), machine.codex_complaints) == (len(installed), [])
    for trusted in (hooks[::2], hooks[1::2], hooks):
        machine.trust(trusted)
        refused = {h["eventName"] for h in machine.codex_hooks() if h["trustStatus"] != "trusted"}
        assert len(refused) == len(hooks) - len(trusted)
        named = set(re.findall(r"\w+", " ".join(machine.codex_faults()))) & set(installed)
        assert {event.lower() for event in named} == {event.lower() for event in refused}


@pytest.mark.parametrize("cause", ["moved", "feature off", "unknown key", "byte order mark"])
def test_doctor_notices_whatever_makes_codex_drop_our_hooks(machine, cause):
    folder, variables = machine.install().home / ".codex", {}
    hooks, config = folder / "hooks.json", folder / "config.toml"
    if cause == "moved":
        variables = {"CODEX_HOME": str(folder.rename(machine.home / "codex"))}
    elif cause == "feature off":
        config.write_bytes(config.read_bytes() + b"[features]\nhooks = false\n")
    else:
        opening = b'{"$schema": "",' if cause == "unknown key" else b"\xef\xbb\xbf{"
        hooks.write_bytes(opening + hooks.read_bytes()[1:])
    machine.env |= variables
    assert "trusted" not in {hook["trustStatus"] for hook in machine.codex_hooks(env=variables)}
    assert machine.codex_faults()


def test_installing_leaves_the_users_own_codex_hooks_trusted(machine):
    own = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "true"}]}]}}
    (machine.home / ".codex" / "hooks.json").write_text(json.dumps(own), "utf-8")
    machine.trust(machine.codex_hooks())
    machine.run("install-hooks", "--apply")
    trusted = [hook for hook in machine.codex_hooks() if hook["trustStatus"] == "trusted"]
    assert [hook["command"] for hook in trusted] == ["true"]


def launcher(machine):
    return [str(BINARY), "--data-dir", str(machine.data), "run"]


def test_run_gives_claude_code_hooks_for_one_launch(machine):
    theirs = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "touch stopped"}]}]}}
    (machine.home / ".claude" / "settings.json").write_text(json.dumps(theirs), "utf-8")
    machine.leave_work()
    before = machine.settings()
    [handoff] = machine.play("claude-code", launcher=launcher(machine))
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert (machine.project / "stopped").exists()
    assert machine.settings() == before
    assert machine.play("claude-code") == []


def test_run_gives_codex_hooks_for_one_launch_once_they_are_trusted(tmp_path):
    machine = Machine(tmp_path.resolve(), "R&D's 記憶 (100%)")
    machine.leave_work()
    assert machine.play("codex", launcher=launcher(machine)) == []
    machine.trust(machine.codex_hooks(launcher=launcher(machine)))
    [handoff] = machine.play("codex", launcher=launcher(machine))
    assert "Never use floats for money" in handoff
    assert machine.recorded("prompt") == {TASK: 1, "Carry on.": 1}
    assert not (machine.home / ".codex" / "hooks.json").exists()
    assert machine.codex_hooks() == []


# MCP, as `install-mcp` sets it up


NAMES = {
    "claude-code": "mcp__ai-memory__memory_{}",
    "codex": "mcp__ai_memory__memory_{}",
    "gemini-cli": "mcp_ai-memory_memory_{}",
}


@pytest.mark.parametrize("agent", NAMES)
def test_a_real_cli_searches_and_writes_the_memory(tmp_path, agent):
    machine = Machine(tmp_path.resolve())
    approval = {"permissions": {"allow": ["mcp__ai-memory"]}}  # Claude Code would ask its user
    (machine.home / ".claude" / "settings.json").write_text(json.dumps(approval), "utf-8")
    machine.run("install-mcp", "--tools", "all", "--apply")
    machine.run("write-page", "--path", "money.md", "--body", "-", stdin=b"Amounts are pennies.")

    calls = {"query": {"query": "amounts"}, "write_page": {"path": "tax.md", "body": "Round down."}}
    steps = [{"call": [NAMES[agent].format(tool), given]} for tool, given in calls.items()]
    done = machine.rig(agent=agent, prompt="How is money stored?", steps=[*steps, {"say": "Done."}])

    assert done.returncode == 0, done.stdout + done.stderr
    asked = [text for text in map(text_in, machine.requests) if "How is money stored?" in text]
    first, second, _ = asked[-3:]
    assert "Amounts are pennies." not in first
    assert "Amounts are pennies." in second and "untrusted history" in second
    assert "Round down." in machine.run("read-page", "--path", "tax.md").stdout
