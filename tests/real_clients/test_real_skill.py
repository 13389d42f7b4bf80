"""The skill that `init` installs is in what each real CLI sends to the model."""

import json
import re
import sys

import pytest

from tests.support.clients import Machine, shell_step, text_in

pytestmark = [
    pytest.mark.real_cli,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs a network namespace"),
]

LOADING = {
    "claude-code": {"call": ["Skill", {"skill": "ai-memory"}]},
    "codex": {"shell": "cat ~/.agents/skills/ai-memory/SKILL.md"},
    "gemini-cli": {"call": ["activate_skill", {"name": "ai-memory"}]},
    "open-code": {"call": ["skill", {"name": "ai-memory"}]},
    "copilot-cli": {"call": ["skill", {"skill": "ai-memory"}]},
    "qwen-code": {"call": ["skill", {"skill": "ai-memory"}]},
}
DESCRIPTION = "The memory of earlier coding sessions in this project"
BODY = "Look before you ask."


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """With more history than any agent's shell shows at once."""
    machine = Machine(tmp_path_factory.mktemp("skill").resolve())
    machine.run("init", "--yes")
    machine.use_unpacked()
    session = machine.session("kimi-code")
    for number in range(30):
        session.prompt(f"Step {number}: {'記憶を残す。' * 200}")
    session.end()
    return machine


@pytest.mark.parametrize("agent", LOADING)
def test_it_is_listed_then_loaded_and_its_command_shows_a_batch_uncut(machine, agent):
    skill = (machine.home / ".agents" / "skills" / "ai-memory" / "SKILL.md").read_text("utf-8")
    [command] = re.findall(r"`([^`]* reflect --print)`", skill)
    digest = machine.run("reflect", "--print", env={"CLAUDECODE": "1"}).stdout.strip()
    steps = [LOADING[agent], shell_step(agent, command), {"say": "Done."}]
    env = {"AI_MEMORY_HANDOFF": "off", "AI_MEMORY_PERSIST": "off"}  # the agents share the machine
    machine.play(agent, "Reflect, please.", steps, env=env)

    first, *later = (text for text in map(text_in, machine.requests) if "SKILL" in text.upper())
    # Codex lists a skill by its name and file alone.
    assert ("ai-memory/SKILL.md" if agent == "codex" else DESCRIPTION) in first
    assert BODY not in first and BODY in text_in(later)
    assert len(digest.encode()) > 15_000
    shown = json.dumps(digest, ensure_ascii=False)[1:-1] if agent == "codex" else digest
    if agent == "copilot-cli" and len(digest.encode()) > 20_480:  # it has its model read a file
        shown = f"Saved to: {machine.temp}"
    assert shown in text_in(later)
