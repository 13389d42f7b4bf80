"""Follow the quick start from a zip, as a new user would, and print how long each step took.

It works in a scratch home, with imitated agents. On Windows `init` also adds a folder to the real
user's Path, which the last step takes out again.
"""

import json
import os
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from tests.support.harness import PROGRAM, WINDOWS, World
from tests.support.serving import Server

TASK = "Round the cart total to whole cents"
AGENT_RAN = "Codex was started"
# Each command, with what it must print.
USES = {
    "": TASK,
    "log": TASK,
    "why src/cart.py": TASK,
    "search cents": "cents",
    "doctor": "a handoff arrived",
    "--help": "continue",
}


def step(world: World, command: str, expected: str) -> None:
    began = time.perf_counter()
    printed = world.run(*command.split(), program=world.program).stdout
    print(f"{'ai-memory ' + command:30}{(time.perf_counter() - began) * 1000:7.0f} ms")
    if expected not in printed:
        sys.exit(f"`ai-memory {command}` did not print {expected!r}, but:\n{printed}")


def add_codex(world: World) -> None:
    (tools := world.folder / "tools").mkdir()
    codex = tools / ("codex.cmd" if WINDOWS else "codex")
    codex.write_text(f"@echo {AGENT_RAN}" if WINDOWS else f"#!/bin/sh\necho {AGENT_RAN}\n")
    codex.chmod(0o755)
    world.env["PATH"] = f"{tools}{os.pathsep}{world.env['PATH']}"


def work_in_claude_code(world: World) -> None:
    """Through the hooks that `init` installed."""
    hooks = json.loads((world.home / ".claude" / "settings.json").read_bytes())["hooks"]
    edit = {"tool_name": "Edit", "tool_input": {"file_path": str(world.project / "src/cart.py")}}
    for event, fields in (("UserPromptSubmit", {"prompt": TASK}), ("PostToolUse", edit)):
        handler = hooks[event][0]["hooks"][0]
        payload = json.dumps({"session_id": "first", "cwd": str(world.project), **fields})
        world.run(*handler["args"], program=handler["command"], stdin=payload.encode())


def follow(release: Path, folder: Path) -> None:
    download = folder / "download"
    with zipfile.ZipFile(release) as archive:
        archive.extractall(download)
    (download / PROGRAM).chmod(0o755)
    world = World(folder, download / PROGRAM)
    (world.home / ".claude").mkdir()
    step(world, "init --yes", "Try this")
    world.program = next(world.data.glob(f"runtime/*/{PROGRAM}"))
    try:
        shutil.rmtree(download)
        work_in_claude_code(world)
        for command, expected in USES.items():
            step(world, command, expected)
        add_codex(world)  # only now, since `doctor` fails until someone trusts its hooks
        step(world, "continue codex", AGENT_RAN)
        with Server(world) as server:
            if (status := server.request("GET", "/").status) >= 400:
                sys.exit(f"`ai-memory serve` answered with status {status}")
    finally:
        step(world, "uninstall --apply", "Claude Code")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not zipfile.is_zipfile(sys.argv[1]):
        sys.exit("usage: python -m ci.release.quickstart ZIP")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        print("The quick start, one run of each step:")
        follow(Path(sys.argv[1]), Path(scratch).resolve())
