"""`pip install` gives a working program. pip fetches the dependencies from its usual index."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.harness import ROOT, WINDOWS, World

pytestmark = pytest.mark.skipif(WINDOWS, reason="runs the hooks through a POSIX shell")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def wheel(source):
    pip("wheel", "--no-deps", "--wheel-dir", source / "wheels", source)
    return next(source.glob("wheels/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in ("init -q", "add .", "commit -q --no-gpg-sign -m Release"):
        subprocess.run(["git", *identity, *command.split()], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_pip_installs_a_program_whose_hooks_hand_work_over(tmp_path, package):
    world = World(tmp_path.resolve())
    source, programs = world.folder / "source", world.folder / "my venv" / "bin"
    source.mkdir()
    for name in ("ai_memory.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(programs.parent, symlinks=True)
    pip("--python", programs / "python", "install", package(source))
    shutil.rmtree(source)
    (world.project / "ai_memory.py").write_text("raise SystemExit('the wrong module')", "utf-8")

    def run(*arguments):
        return world.run(*arguments, program=programs / "ai-memory").stdout

    def call(file, event, **fields):
        [handler] = json.loads((world.home / file).read_bytes())["hooks"][event][0]["hooks"]
        command = handler["command"]
        program, *words = (
            [command, *handler["args"]] if "args" in handler else ["sh", "-c", command]
        )
        payload = json.dumps({"cwd": str(world.project), **fields}).encode()
        return world.run(*words, program=program, stdin=payload, env={"AI_MEMORY_DATA_DIR": None})

    run("init")
    for agent in ("claude-code", "gemini-cli"):
        run("install-hooks", "--agent", agent, "--apply")
    call(".claude/settings.json", "UserPromptSubmit", session_id="a", prompt="Rename the ledger.")
    assert "Rename the ledger." in run("handoff")
    assert "Rename the ledger." in call(".gemini/settings.json", "SessionStart").stdout
    assert json.loads(run("doctor", "--json"))["ok"]
    run("uninstall", "--apply")
    assert json.loads((world.home / ".gemini/settings.json").read_bytes()) == {}
