"""The hook strings that Codex and Gemini CLI get on Windows, in a real PowerShell."""

import json
import re
import shutil

import pytest

from ai_memory import gemini_command, powershell_command
from tests.support.harness import PROGRAM
from tests.support.system_tools import find_powershell

pytestmark = [pytest.mark.system, pytest.mark.powershell]

FOLDER = "Jane O'Neil & ’co’ $HOME $(1) `n; 山田　工具 (x86)"
PROMPT = 'Rename 表"ソ" to não'
# Codex appends nothing. Gemini CLI passes a native program's failure on like this.
GEMINI_SUFFIX = "; if ($LASTEXITCODE -ne 0) { exit $LASTEXITCODE }"


def as_gemini_runs_it(words):
    """It puts variables' values into the string first, whatever quotes they stand in."""
    return re.sub(r"\$(\w+|\{\w+\})", "expanded", gemini_command(words, True)) + GEMINI_SUFFIX


COMMANDS = {"codex": powershell_command, "gemini-cli": as_gemini_runs_it}


def run_hook(world, agent, event, **payload):
    folder = world.folder / FOLDER
    words = [str(folder / "program" / PROGRAM), "--data-dir", str(folder / "data")]
    command = COMMANDS[agent]([*words, "hook", "--event", event, "--agent", agent])
    return world.run(
        *("-NoProfile", "-NonInteractive", "-Command", command),
        program=find_powershell(),
        stdin=json.dumps(payload, ensure_ascii=False).encode(),
        env={"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"},
        check=False,
    )


@pytest.mark.parametrize("agent", COMMANDS)
def test_the_program_gets_its_arguments_and_stdin(world, runtime, agent):
    shutil.copytree(runtime.parent, world.folder / FOLDER / "program")
    done = run_hook(world, agent, "user-prompt-submit", session_id="first", prompt=PROMPT)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "{}", "")
    assert (world.folder / FOLDER / "data" / "journal").is_dir()
    done = run_hook(world, agent, "session-start", session_id="second")
    assert PROMPT in json.loads(done.stdout)["hookSpecificOutput"]["additionalContext"]


def test_gemini_hears_nothing_of_a_program_that_is_gone(world):
    done = run_hook(world, "gemini-cli", "user-prompt-submit", prompt=PROMPT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_codex_is_not_blocked_by_a_program_that_is_gone(world):
    done = run_hook(world, "codex", "user-prompt-submit", prompt=PROMPT)
    assert (done.returncode, done.stdout) == (1, "")  # 2 is what blocks a prompt
