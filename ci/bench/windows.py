"""Time the .exe's hooks beside a stock one-file build of the same module, in one interleaved run.

Run it with the Windows Python. It fails if a ratio is over its limit.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILDS = ROOT / "build" / "bench-windows"
RUNS = 15
STOCK = "stock one-file"
LIMITS = {"installed": 0.25, "single file": 0.45}
TOOL_CALL = {
    "tool_name": "Bash",
    "tool_input": {"command": "pytest tests/test_cart.py -q"},
    "tool_response": {"stdout": "12 passed in 0.41s", "stderr": ""},
}
EVENTS: dict[str, dict[str, object]] = {
    "user-prompt-submit": {"prompt": "The cart total ignores coupons. Fix it, and keep the API."},
    "post-tool-use": {**TOOL_CALL},
    "session-start": {"source": "startup"},
}


def build_stock() -> Path:
    """Frozen, the module expects build.spec's parts, so this copy runs as it does from source."""
    BUILDS.mkdir(parents=True, exist_ok=True)
    source = (ROOT / "ai_memory.py").read_text(encoding="utf-8")
    script = BUILDS / "stock.py"
    script.write_text(source.replace('hasattr(sys, "frozen")', "False"), encoding="utf-8")
    command = [sys.executable, "-m", "PyInstaller", "-y", "--onefile", "--noupx", script.name]
    subprocess.run(command, input=b"", capture_output=True, cwd=BUILDS, check=True)
    return BUILDS / "dist" / "stock.exe"


class Scene:
    """A scratch home with a store and a repository."""

    def __init__(self, folder: Path, program: Path) -> None:
        self.project = folder / "shop"
        (self.project / ".git").mkdir(parents=True)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("AI_MEM", "CLAUDE"))}
        self.env |= {"USERPROFILE": str(folder), "AI_MEMORY_DATA_DIR": str(folder / "data")}
        self.env["AI_MEMORY_BACKGROUND"] = "off"  # or one build's `maintain` slows the next's hook
        self.time([str(program), "init"], {})
        self.installed = next(folder.glob("data/runtime/*/ai-memory.exe"))

    def time(self, argv: list[str], payload: dict[str, object]) -> tuple[float, bytes]:
        data, began = json.dumps(payload).encode(), time.perf_counter()
        done = subprocess.run(argv, input=data, capture_output=True, env=self.env, check=True)
        elapsed = (time.perf_counter() - began) * 1000
        if done.stderr:
            raise SystemExit(f"{argv[0]} warned: {done.stderr!r}")
        return elapsed, done.stdout

    def time_turn(self, program: Path) -> dict[str, float]:
        """One session prompts and runs a tool, and then another starts and is handed that."""
        times, source = {}, str(uuid.uuid4())
        for event, fields in EVENTS.items():
            session = str(uuid.uuid4()) if event == "session-start" else source
            payload = {**fields, "session_id": session, "cwd": str(self.project)}
            times[event], printed = self.time([str(program), "hook", "--event", event], payload)
        if b"coupons" not in printed:
            raise SystemExit(f"{program} printed no handoff")
        return times


def report(turns: dict[str, list[dict[str, float]]]) -> bool:
    """Print the medians, and say whether every ratio is within its limit."""
    is_within = True
    print(f"{'EVENT':20}{'BUILD':16}{'MEDIAN MS':>10}{'RATIO':>7}{'LIMIT':>7}")
    for event in EVENTS:
        medians = {name: statistics.median(t[event] for t in runs) for name, runs in turns.items()}
        for name, median in medians.items():
            ratio = median / medians[STOCK]
            print(f"{event:20}{name:16}{median:10.0f}{ratio:7.2f}{LIMITS.get(name, ''):>7}")
            is_within &= ratio <= LIMITS.get(name, 1)
    return is_within


def main() -> int:
    program, stock = Path(sys.argv[1]).resolve(), build_stock()
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder), program)
        builds = {STOCK: stock, "single file": program, "installed": scene.installed}
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in builds}
        floor = []
        for _ in range(RUNS + 1):
            floor.append(scene.time([os.environ["COMSPEC"], "/c", "exit"], {})[0])
            for name, build in builds.items():
                turns[name].append(scene.time_turn(build))
    is_within = report({name: runs[1:] for name, runs in turns.items()})  # the first warms up
    print(f"{RUNS} runs, spawn to exit. `cmd /c exit` takes {statistics.median(floor):.0f} ms.")
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
