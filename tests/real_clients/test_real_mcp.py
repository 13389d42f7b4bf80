"""Each real CLI, set up by `install-mcp`, calls a tool and passes its result to the mock model."""

import json

import pytest

from tests.real_clients.test_real_clients import Machine, pytestmark, text_in  # noqa: F401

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
