"""Time the commands that agents call, and the work that hooks leave in the background.

    python -m ci.bench.commands SHARED [--copies 1 10] [--runs 30]

It loads `cli` of SHARED/histories once for each number of copies, and interleaves every case with
the empty frozen program. Linux only, since it adopts the processes that hooks detach.
"""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from ci.bench.hooks import BINARY, BUILDS, ai_memory, freeze

FOLDER = "/home/dev/cli"  # where that history was recorded
COMMANDS = {
    "handoff": [],
    "search": ["shadow branch cleanup"],
    "why": ["cmd/entire/cli/resume.go"],
    "log": [],
    "sessions": [],
}
TURNS_IN_SESSION = 8
BECOME_SUBREAPER = 36


class Loaded:
    """A scratch home with the history imported, each copy under session ids of its own."""

    def __init__(self, home: Path, history: Path, copies: int) -> None:
        self.home = home
        chats = home / ".claude" / "projects" / "x"
        chats.mkdir(parents=True)
        for transcript in history.glob("*.jsonl"):
            for copy in range(copies):
                (chats / f"{copy}-{transcript.name}").symlink_to(transcript.resolve())
        for words in (["init"], ["import", "sessions"], ["maintain"]):
            self.run([BINARY, *words])
        self.launcher = next(home.glob(".local/share/ai-memory/runtime/*/ai-memory"))

    def run(self, command: list, stdin: bytes = b"") -> float:
        environment = {"HOME": str(self.home), "PATH": os.defpath}
        began = time.perf_counter()
        subprocess.run(
            command, input=stdin, env=environment, cwd=self.home, check=True, capture_output=True
        )
        return (time.perf_counter() - began) * 1000

    def hook(self, event: str, session: str, fields: dict) -> tuple[float, float]:
        """The CPU milliseconds of a hook, and of whatever it left running."""
        before = children_cpu()
        payload = json.dumps({"session_id": session, "cwd": FOLDER, **fields}).encode()
        self.run([self.launcher, "hook", "--event", event, "--agent", "claude-code"], payload)
        after = children_cpu()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        return after - before, children_cpu() - after

    def session(self, turns: int) -> tuple[float, float]:
        """From its start to its end, with a prompt, an edit, a command and a stop in each turn."""
        name = str(uuid.uuid4())
        edit = {"tool_name": "Edit", "tool_input": {"file_path": f"{FOLDER}/main.go"}}
        costs = [self.hook("session-start", name, {})]
        for turn in range(turns):
            costs += [
                self.hook("user-prompt-submit", name, {"prompt": f"Rename flag number {turn}."}),
                self.hook("post-tool-use", name, edit),
                self.hook("post-tool-use", name, ai_memory.shell_call("go build", "")),
                self.hook("stop", name, {"last_assistant_message": f"Renamed flag {turn}."}),
            ]
        costs.append(self.hook("session-end", name, {}))
        return sum(own for own, _ in costs), sum(left for _, left in costs)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1000


def time_commands(stores: dict[int, Loaded], runs: int, is_mid_turn: bool) -> None:
    """An agent calls one in mid-turn, when its own session is ahead of the index."""
    session = str(uuid.uuid4())
    samples: dict[tuple[str, int], list[float]] = {}
    floors = []
    for _ in range(runs):
        for copies, store in stores.items():
            floors.append(store.run([BUILDS / "empty" / "empty"]))
            for name, words in COMMANDS.items():
                if is_mid_turn:
                    store.hook("user-prompt-submit", session, {"prompt": f"Run {name} for me."})
                command = [store.launcher, name, *words, "--project", "cli"]
                samples.setdefault((name, copies), []).append(store.run(command))
    floor = statistics.median(floors)
    print(f"{'In mid-turn' if is_mid_turn else 'At rest'}. The empty program: {floor:.1f} ms")
    for (name, copies), times in sorted(samples.items()):
        median = statistics.median(times)
        print(f"{name:<10}{copies:3} x history {median:7.1f} ms {median / floor:6.2f} x floor")


def time_background(stores: dict[int, Loaded]) -> None:
    for copies, store in stores.items():
        for turns in (1, TURNS_IN_SESSION):
            costs = [store.session(turns) for _ in range(5)]
            hooks, left = map(statistics.median, zip(*costs, strict=True))
            about = f"A session of {turns} turns, {copies} x history"
            print(
                f"{about}: hooks {hooks:.0f} ms, background {left:.0f} ms, {1 + left / hooks:.2f} x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    freeze("build.spec", "--", "--floor")
    ctypes.CDLL(None).prctl(BECOME_SUBREAPER, 1)
    history = options.shared / "histories" / "cli"
    with tempfile.TemporaryDirectory() as folder:
        stores = {n: Loaded(Path(folder, str(n)), history, n) for n in options.copies}
        time_commands(stores, options.runs, is_mid_turn=False)
        time_background(stores)
        time_commands(stores, options.runs, is_mid_turn=True)


if __name__ == "__main__":
    main()
