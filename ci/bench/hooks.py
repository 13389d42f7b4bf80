"""Time hooks against the floors, interleaved in one run: `make bench`.

The floors are an empty program frozen by our own recipe, the same module as a stock one-file
build, and `node -e 0`. docs/figures.md has the method and the figures.
"""

import argparse
import itertools
import json
import random
import re
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import ai_memory
from tests.support.harness import BINARY, RECORDINGS, ROOT

BUILDS = ROOT / "build" / "bench"
RECORDING = RECORDINGS / "claude-code" / "hooks-injected.jsonl"
FLOOR = "empty program, unpacked"
Case = Callable[[], float]  # runs once, and returns milliseconds


def freeze(*arguments: object) -> None:
    places = ["--distpath", BUILDS, "--workpath", BUILDS / "work"]
    command = [sys.executable, "-m", "PyInstaller", "-y", *places, *arguments]
    subprocess.run([*map(str, command)], check=True, capture_output=True, cwd=ROOT)


def build_floors() -> dict[str, list[str]]:
    """Stock builds as PyInstaller makes them, with no tuning, for scale."""
    freeze("build.spec", "--", "--floor")
    empty = BUILDS / "stock_empty.py"
    empty.write_text("")
    freeze("--specpath", BUILDS, empty)
    # Frozen, the module expects build.spec's parts, so this copy runs as it does from source.
    stock = BUILDS / "stock.py"
    source = (ROOT / "ai_memory.py").read_text(encoding="utf-8")
    stock.write_text(source.replace('hasattr(sys, "frozen")', "False"), encoding="utf-8")
    freeze("--specpath", BUILDS, "--onefile", stock)
    floors = {FLOOR: [BUILDS / "empty" / "empty"]}
    floors["empty program, unpacked, stock recipe"] = [BUILDS / "stock_empty" / "stock_empty"]
    floors |= {"node -e 0": [node, "-e", "0"]} if (node := shutil.which("node")) else {}
    return {name: [*map(str, command)] for name, command in floors.items()}


def recorded(event: str, tool: str = "") -> dict:
    calls = map(json.loads, RECORDING.read_text(encoding="utf-8").splitlines())
    payloads = (call["stdin"] for call in calls if call["event"] == event)
    return next(payload for payload in payloads if payload.get("tool_name", "") == tool)


def log_with_secret() -> str:
    rng = random.Random(1)
    lines = [
        f"12:{n % 60:02}:07 INFO {rng.choice(ai_memory.MADE_UP_NOUNS)}.worker: GET"
        f" https://example.com/v1/items/{rng.getrandbits(32):x} status=200 took={n}ms"
        for n in range(84)
    ]
    lines[40] = "ERROR retrying with ANTHROPIC_API_KEY=sk-" + "ant-api03-" + "aB3x" * 20
    return "\n".join(lines).ljust(8192)


def transcript_turn(rng: random.Random, cwd: str) -> bytes:
    """One Claude Code turn of about 100 KB, most of it files that were read."""

    def line(role: str, content: object) -> dict:
        return {
            "type": role,
            "uuid": str(uuid.uuid4()),
            "cwd": cwd,
            "message": {"content": content},
        }

    steps = dict(ai_memory.made_up_turn(rng, cwd))
    records = [line("user", steps["user-prompt-submit"]["prompt"] + f" ({rng.random():.4f})")]
    for name in ("Read",) * 7 + ("Edit", "Edit", "Bash"):
        call = {"file_path": f"{cwd}/src/{rng.choice(ai_memory.MADE_UP_NOUNS)}.py"}
        use = {"type": "tool_use", "id": uuid.uuid4().hex, "name": name, "input": call}
        call.update({"command": "pytest -q"} if name == "Bash" else {})
        output = "12 passed" if name == "Bash" else "total = price * quantity\n" * 420
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": output}
        records += [line("assistant", [use]), line("user", [result])]
    records.append(line("assistant", steps["stop"]["last_assistant_message"]))
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def make_repository(folder: Path) -> None:
    """A real one, so that git's answers are timed too: 200 files, 3 of them changed."""
    (folder / "src").mkdir()
    for number in range(200):
        (folder / "src" / f"module_{number}.py").write_text("total = 0\n" * 100)
    git = ["git", "-C", folder, "-c", "user.name=Bench", "-c", "user.email=bench@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *words], check=True)
    for number in range(3):
        (folder / "src" / f"module_{number}.py").write_text("total = 1\n" * 100)
    time.sleep(1)  # git compares the contents of files that are as new as its index
    subprocess.run([*git, "status"], check=True, capture_output=True)


class Scene:
    """A scratch store with the frozen program installed in it."""

    def __init__(self, folder: Path, sessions: int) -> None:
        self.trial = ai_memory.ScratchStore(folder)
        self.trial.fill(sessions)
        make_repository(Path(self.trial.cwd))
        data = ["--data-dir", self.trial.store.folder]
        environment = self.trial.environment | {"HOME": str(folder)}
        subprocess.run([BINARY, *data, "init"], check=True, capture_output=True, env=environment)
        self.programs = {
            "installed": [str(ai_memory.Runtime(self.trial.store).launcher), *data],
            "single file": [str(BINARY), *data],
            "stock one-file": [str(BUILDS / "stock"), *data],
        }

    def case(self, event: str, payload: dict, route: str = "installed") -> Case:
        return lambda: self.trial.time_hook(self.programs[route].__add__, event, payload)

    def peak_megabytes(self, event: str, payload: dict) -> float:
        """By GNU time, since a child of this large process would inherit its high-water mark."""
        with tempfile.NamedTemporaryFile("r") as report:
            timed = ["/usr/bin/time", "-f", "%M", "-o", report.name, *self.programs["installed"]]
            self.trial.time_hook(timed.__add__, event, payload)
            return int(report.read()) / 1024


class LongSession(Scene):
    """One session whose transcript is already 50 MB, and grows by a turn before each stop."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, sessions=1)
        self.path = folder / "transcript.jsonl"
        self.grow(520)
        self.first_read = self.stop()
        subprocess.run([*self.programs["installed"], "maintain"], check=True, capture_output=True)

    def grow(self, turns: int) -> None:
        with self.path.open("ab") as file:
            file.writelines(transcript_turn(self.trial.rng, self.trial.cwd) for _ in range(turns))

    def stop(self) -> float:
        self.grow(1)
        hook = [*self.programs["installed"], "hook", "--event", "stop", "--agent", "claude-code"]
        payload = self.trial.payload("long", {"transcript_path": str(self.path)})
        return self.trial.time(hook, payload)[0]


class ManyMemories(Scene):
    """5,000 memories of 14 words each, from 8,000 words of which a few are common."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, sessions=500)
        rng, store = self.trial.rng, self.trial.store
        words = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(8000)]
        words[:0] = re.findall(r"[a-z]{4,}", recorded("UserPromptSubmit")["prompt"])
        shares = [*itertools.accumulate(1 / (rank + 10) for rank in range(len(words)))]
        self.texts = [" ".join(rng.choices(words, cum_weights=shares, k=14)) for _ in range(5000)]
        self.misses = 0
        pages = Path(store.path("pages", ai_memory.Project(store, self.trial.cwd).id, "memories"))
        pages.mkdir(parents=True)
        for number, text in enumerate(self.texts):
            (pages / f"{number}.md").write_text(text, encoding="utf-8")
        subprocess.run([*self.programs["installed"], "maintain"], check=True, capture_output=True)

    def recall(self) -> float:
        """A new session's first prompt, with ten words of one memory. Only a hit counts."""
        hook = [*self.programs["installed"], "hook", "--event", "user-prompt-submit"]
        text = self.trial.rng.choice(self.texts)
        payload = self.trial.payload(str(uuid.uuid4()), {"prompt": f"Check {text[:80]}"})
        elapsed, printed = self.trial.time(hook, payload | {"cwd": self.trial.cwd + "/../other"})
        if text.encode() in printed:
            return elapsed
        self.misses += 1
        return self.recall()


class ManyTasks(Scene):
    """50 unfinished tasks wait in the checkout where prompts are timed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, sessions=1)
        trial = self.trial
        trial.cwd, own = str(folder / "other"), trial.cwd
        for number in range(50):
            prompt = (
                f"Migrate the {trial.rng.choice(ai_memory.MADE_UP_NOUNS)} module, part {number}."
            )
            edit = {"tool_name": "Edit", "tool_input": {"file_path": f"{trial.cwd}/{number}.py"}}
            trial.record("claude-code", "user-prompt-submit", f"task-{number}", {"prompt": prompt})
            trial.record("claude-code", "post-tool-use", f"task-{number}", edit)
        for number in range(50):  # only now, so that none could take another's task
            trial.record("claude-code", "session-end", f"task-{number}", {})
        trial.cwd = own


def hook_payloads() -> dict[str, tuple[str, dict]]:
    secret = log_with_secret()
    return {
        "prompt": ("user-prompt-submit", recorded("UserPromptSubmit")),
        "tool: command": ("post-tool-use", recorded("PostToolUse", "Bash")),
        "tool: failure": ("post-tool-use-failure", recorded("PostToolUseFailure", "Bash")),
        "tool: edit": ("post-tool-use", recorded("PostToolUse", "Edit")),
        "prompt, 8 KB with a secret": ("user-prompt-submit", {"prompt": secret}),
        "tool, 8 KB with a secret": ("post-tool-use", ai_memory.shell_call("./sync", secret)),
        "stop": ("stop", recorded("Stop")),
        "session start, 300 events": ("session-start", {}),
    }


def cases(
    usual: Scene, large: Scene, long: LongSession, knowing: ManyMemories, busy: ManyTasks
) -> Iterator[tuple[str, Case]]:
    for name, command in build_floors().items():
        yield name, lambda command=command: usual.trial.time(command, {})[0]
    payloads = hook_payloads()
    yield from ((name, usual.case(*call)) for name, call in payloads.items())
    for name in ("prompt", "tool: command", "session start, 300 events"):
        yield f"{name}; single file", usual.case(*payloads[name], "single file")
        yield f"{name}; 5,000 sessions", large.case(*payloads[name])
    yield "prompt; 50 tasks pending", busy.case(*payloads["prompt"])
    yield "prompt; 5,000 memories", knowing.case(*payloads["prompt"])
    yield "first prompt, recalling; 5,000 memories", knowing.recall
    yield "session start, 300 events; 5,000 memories", knowing.case("session-start", {})
    yield "tool: command; stock one-file", usual.case(*payloads["tool: command"], "stock one-file")
    yield "stop; 50 MB transcript", long.stop
    yield "session start; 50 MB transcript", long.case("session-start", {})


def report(samples: dict[str, list[float]]) -> None:
    floor = statistics.median(samples[FLOOR])
    rows = [("", "MEDIAN MS", "P95 MS", "x FLOOR")]
    for name, times in samples.items():
        timing = ai_memory.timing_of(name, "", times)
        ratio = statistics.median(times) / floor
        rows.append((name, str(timing.median_ms), str(timing.p95_ms), f"{ratio:.2f}"))
    ai_memory.print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        usual, long = Scene(Path(folder, "500"), 500), LongSession(Path(folder, "long"))
        large, knowing = Scene(Path(folder, "5000"), 5000), ManyMemories(Path(folder, "memories"))
        timed = dict(cases(usual, large, long, knowing, ManyTasks(Path(folder, "tasks"))))
        samples: dict[str, list[float]] = {name: [] for name in timed}
        for run in range(runs + 1):
            for name in random.Random(run).sample([*timed], len(timed)):
                samples[name].append(timed[name]())
        report({name: times[1:] for name, times in samples.items()})  # the first run warms up
        print(f"Prompts that missed their memory, and were drawn again: {knowing.misses}")
        print(f"First read of the 50 MB transcript: {long.first_read:.0f} ms")
        if Path("/usr/bin/time").exists():
            peak = max(usual.peak_megabytes(*call) for call in hook_payloads().values())
            after_long = long.peak_megabytes("session-start", {})
            print(f"Peak memory: {peak:.1f} MB; {after_long:.1f} MB after the 50 MB transcript")
    print(f"The file: {BINARY.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
