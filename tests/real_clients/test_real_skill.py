"""The skill that `init` installs is in what each real CLI sends to the model."""

import sys

import pytest

from tests.support.clients import Machine, text_in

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
    machine = Machine(tmp_path_factory.mktemp("skill").resolve())
    machine.run("init", "--yes")
    return machine


@pytest.mark.parametrize("agent", LOADING)
def test_it_is_listed_at_the_start_and_whole_once_the_model_asks_for_it(machine, agent):
    prompt = "Why pennies?"
    machine.play(agent, prompt, [LOADING[agent], {"say": "Done."}])
    first, *later = (text for text in map(text_in, machine.requests) if "SKILL" in text.upper())
    # Codex lists a skill by its name and file alone.
    assert ("ai-memory/SKILL.md" if agent == "codex" else DESCRIPTION) in first
    assert BODY not in first and BODY in text_in(later)
