"""Time and memory at the usual size and at ten times that. Name one part, or run all three.

`linear` gives each reader of users' text awkward shapes, and fails if ten times the text costs
far more than ten times the CPU time. `sizes` runs the frozen program on large input, and
`refusals` on input of ten times each limit. It needs Linux or macOS.
docs/figures.md has the method and the figures.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ai_memory as m
from tests.support.harness import World
from tests.support.serving import rpc
from tests.support.transcript_builders import Claude

MOST_GROWTH = 35  # linear is 10, and quadratic 100
NOISE_SECONDS = 0.005
GIVE_UP_SECONDS = 10
KIB, MIB = 1 << 10, 1 << 20
SERIAL = itertools.count()

UNITS = (
    *" \n\ta1A.-/:;\"'`#*<>[({=@_\\!,|&“「あ\x1b",
    *("a ", "a.", "a/", "aA", ". ", "!.", "\n ", "a\n", "a:\n", "- a\n", " -a", "a=", "a@", '\\"'),
    *("and ", "no ", "```", "```\n", "<<a\n", "[[", "](", "**", "[Task 1]", "\x1b[", "a=b ", "1. "),
    *("<private>", "<skill>", "<skill ", "-----BEGIN PRIVATE KEY-----", "ai-memory: ", "://a:"),
    *("password=", "password ", "key:", "token:a", "bearer ", "cookie:", "mysql ", "curl -u "),
    *("user a pass ", "a@a / ", "passphrase is '", 'key":', "secret "),
    *("eyJ", "eyJaaaaaaaa.", "SG.", "sk-", "--a-", "<command-name>", "::a{", "step:'", "test/"),
    *('{"', '{"a":', '{"a":1,'),
    *("Don't use x. ", "It is. ", "14 March ", "error ", m.ClaudeMemoryFile.START, m.FENCE_START),
)
OPENINGS = ("password=", "https://", "git -C ", "npm ", "python ", "sed ", "# ", "Never ", "---\n")
RUNS = (" ", "a", "1", "/", "a ", " -a", "\n", "@")
SHAPES = [("", unit) for unit in UNITS] + [(o, run) for o in OPENINGS for run in RUNS]


def readers(world: World) -> dict[str, tuple[int, Callable[[str], object]]]:
    """Each with the larger of its two sizes: where it has a limit, that is just inside it."""
    project = m.Project(m.Store(str(world.data)), str(world.project))
    tools, card = m.ToolCalls(project), {"agent": "codex", "worked": 0, "began": 0}
    card |= {"session": "a", "project": "a", "status": "done"}

    def summarise(*events: dict) -> None:
        events = (*m.prompt_events("Fix the cart total."), *events)
        turns = m.split_turns([{**e, "id": str(at), "at": at} for at, e in enumerate(events)])
        m.write_handoff([turns], card, m.Budget(m.DEFAULT_BUDGET))
        m.session_page(card, turns, "", "")
        list(m.sightings_in(turns, False))

    def command(text: str, output: str) -> None:
        summarise(tools.finish(tools.command(text, {}), False, m.exit_status(output)[1]))

    def page(text: str) -> None:
        with contextlib.suppress(ValueError):
            m.split_front_matter(text)
        m.PAGE_LINK.findall(text)
        m.as_literal(text)
        for passage in m.passages_of(text):
            m.terms_in(passage)

    def query(text: str) -> None:
        m.highlighted(m.snippet_at(text, 0), [*m.query_terms(text)])
        list(m.dates_in(text))

    def memory(text: str) -> None:
        m.stated_memory(text, is_rule=False)
        m.files_named(text)
        m.subjects_of(text)

    def notes(text: str) -> None:
        list(m.Bridge.notes_in(m.ClaudeMemoryFile.BLOCK.sub("", text)))

    def settings(text: str) -> None:
        m.CommentedFile.blanked(m.CommentedFile.COMMENT, text)

    def answer(text: str) -> None:
        m.answer_in(text)
        m.comparable(text)

    return {
        "Redactor": (100_000, lambda text: m.scrub(text, MIB)),
        "Prompt, as it is stored": (100_000, m.prompt_events),
        "Reply, as it is stored": (100_000, m.reply_events),
        "Command, as it is stored": (100_000, lambda text: tools.command(text, {})),
        "Command output": (100_000, lambda text: command("pytest", text)),
        "Prompt: sentences, cues, handoff": (16_000, lambda t: summarise(*m.prompt_events(t))),
        "Reply: sentences, cues, handoff": (16_000, lambda t: summarise(*m.reply_events(t))),
        "Prompt: lessons": (1_400, lambda text: summarise(*m.prompt_events(text))),
        "Command: checks, handoff": (990, lambda text: command(text, "1 failed")),
        "Page: front matter, links, terms": (50_000, page),
        "Query and snippet": (2_000, query),
        "Memory": (4_000, memory),
        "A model's answer": (100_000, answer),
        "Agents' own memory files": (200_000, notes),
        "Git remote": (20_000, m.remote_identity),
        "Settings with comments": (200_000, settings),
    }


def cpu_seconds(reader: Callable[[str], object], shape: tuple[str, str], size: int) -> float:
    ending = f" {next(SERIAL)} ~"  # no text is given twice, since the last ones are cached
    text = (shape[0] + shape[1] * (size // len(shape[1])))[: size - len(ending)] + ending
    signal.alarm(GIVE_UP_SECONDS)  # a timer on CPU time would make that clock coarse
    try:
        began = time.process_time()
        reader(text)
        return time.process_time() - began
    except TimeoutError:
        return float("inf")
    finally:
        signal.alarm(0)


def give_up(*_: object) -> None:
    raise TimeoutError


def growth(reader: Callable[[str], object], shape: tuple[str, str], size: int) -> tuple[float, ...]:
    """The time at `size`, and its ratio to that at a tenth. A high ratio is measured again."""
    large = small = float("inf")
    for _ in range(3):
        large = min(large, cpu_seconds(reader, shape, size))
        if large < NOISE_SECONDS:
            return large, 0
        small = min(small, cpu_seconds(reader, shape, size // 10))
        if large < MOST_GROWTH / 2 * small or large > 1:
            break
    return large, large / min(small, GIVE_UP_SECONDS)


def linear(world: World) -> bool:
    signal.signal(signal.SIGALRM, give_up)
    print(f"{len(SHAPES)} shapes\n| Reader | Characters | Slowest shape | Largest growth |")
    is_linear = True
    for name, (size, reader) in readers(world).items():
        reader("Warm up: password=x, `pytest`. 不要。")
        results = {shape: growth(reader, shape, size) for shape in SHAPES}
        slowest, steepest = map(max, zip(*results.values(), strict=True))
        grew = f"{steepest:.0f}" if steepest else "too quick to tell"
        worst = "".join(max(results, key=results.__getitem__))
        print(f"| {name} | {size:,} | {slowest * 1000:,.0f} ms, {worst!r} | {grew} |", flush=True)
        for shape, (seconds, ratio) in results.items():
            if ratio > MOST_GROWTH:
                print(f"  NOT LINEAR on {shape!r}: {seconds * 1000:,.0f} ms, {ratio:.0f} times")
                is_linear = False
    return is_linear


def prose(size: int) -> str:
    """Words that seldom repeat, so that no cache flatters the figures."""
    lines = (f"The total of order{n} is wrong in cart_{n}.py. Fix it.\n" for n in range(size // 40))
    return "".join(lines)[:size]


def hook(world: World, event: str, **fields: object) -> tuple[list[str], bytes]:
    payload = {"session_id": "one", "cwd": str(world.project), **fields}
    return ["hook", "--event", event, "--agent", "claude-code"], json.dumps(payload).encode()


def tool_output(world: World, size: int) -> tuple[list[str], bytes]:
    call = {"tool_name": "Bash", "tool_input": {"command": "pytest"}}
    return hook(world, "post-tool-use", **call, tool_response={"stdout": prose(size)})


def transcript(world: World, size: int) -> Claude:
    log = Claude(world)
    while not log.path.exists() or log.path.stat().st_size < size:
        log.prompt(prose(200))
        for _ in range(8):
            log.shell("pytest -q", prose(5000))
        log.reply(prose(1000))
    return log


def imported_transcript(world: World, size: int) -> tuple[list[str], bytes]:
    transcript(world, size)
    return ["import", "sessions"], b""


def indexed_page(world: World, size: int) -> tuple[list[str], bytes]:
    world.run("write-page", "--path", "a", "--body", "-", stdin=prose(size).encode())
    return ["search", "order7"], b""


def query(world: World, size: int) -> tuple[list[str], bytes]:
    indexed_page(world, 10 * KIB)
    world.run("maintain")
    return ["search", prose(size)], b""


def message(world: World, size: int) -> tuple[list[str], bytes]:
    page = {"path": "a", "body": prose(size)}
    return ["mcp"], json.dumps(rpc("tools/call", name="memory_write_page", arguments=page)).encode()


def marker(world: World, size: int) -> tuple[list[str], bytes]:
    (world.project / m.MARKER).write_text(re.sub("(?m)^", "#", prose(size)), "utf-8")
    return hook(world, "user-prompt-submit", prompt="Fix the cart.")


def agent_settings(world: World, size: int) -> tuple[list[str], bytes]:
    world.run("init")
    projects = {f"/src/{n}": {"history": [prose(80)] * 10} for n in range(size // 1000)}
    (world.home / ".claude.json").write_text(json.dumps({"projects": projects}, indent=2), "utf-8")
    return ["install-mcp", "--client", "claude-code", "--apply"], b""


def export(world: World, size: int) -> tuple[list[str], bytes]:
    values = [{"key": f"key{n}", "value": prose(200)} for n in range(size // 240)]
    (world.temp / "export.json").write_text(json.dumps({"default": values}), "utf-8")
    return ["memory", "import", str(world.temp / "export.json")], b""


CASES = {
    "Prompt hook": (100 * KIB, lambda w, n: hook(w, "user-prompt-submit", prompt=prose(n))),
    "Tool hook": (MIB, tool_output),
    "Stop hook, unread transcript": (
        5 * MIB,
        lambda w, n: hook(w, "stop", transcript_path=str(transcript(w, n).path)),
    ),
    "`import sessions`": (5 * MIB, imported_transcript),
    "Indexing a page, and a search": (100 * KIB, indexed_page),
    "Query": (200, query),
    "`remember`": (400, lambda w, n: (["remember", prose(n)], b"")),
    "`memory store`": (6 * KIB, lambda w, n: (["memory", "store", "a", "-"], prose(n).encode())),
    "`memory import`": (MIB, export),
    "MCP message that writes a page": (100 * KIB, message),
    "Hook with a new marker": (6 * KIB, marker),
    "`install-mcp`, by size of settings": (MIB, agent_settings),
}


def empty_file(path: Path, size: int) -> str:
    with path.open("wb") as file:
        file.truncate(size)
    return str(path)


def oversized_settings(world: World, size: int) -> tuple[list[str], bytes]:
    empty_file(world.home / ".claude.json", size)
    return ["install-mcp", "--client", "claude-code"], b""


REFUSALS = {
    "Hook payload": (m.PAYLOAD_BYTES, lambda w, n: (hook(w, "stop")[0], b"x" * n)),
    "Marker": (m.TOML_BYTES, marker),
    "Page": (m.PAGE_BYTES, lambda w, n: (["write-page", "--path", "a", "--body", "-"], b"x" * n)),
    "Value": (m.VALUE_BYTES, lambda w, n: (["memory", "store", "a", "-"], b"x" * n)),
    "MCP message": (m.MESSAGE_BYTES, lambda w, n: (["mcp"], b"x" * n)),
    "`memory import`": (
        m.Values.IMPORT_BYTES,
        lambda w, n: (["memory", "import", empty_file(w.temp / "a", n)], b""),
    ),
    "An agent's settings": (m.SettingsFile.MOST_BYTES, oversized_settings),
}
# A child's peak memory starts from its parent's, so a small parent stands between.
MEASURE = """
import os, sys
_, _, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n", used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def measure(first: World, prepare: Callable, size: int, is_refused: bool = False) -> str:
    """The median CPU time and peak memory of three runs, each in a new store."""
    runtime, runs = first.install_program(), []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=first.temp) as folder:
            world = World(Path(folder), runtime)
            arguments, stdin = prepare(world, size)
            done = world.run(
                "-ISc", MEASURE, runtime, *arguments, stdin=stdin, program=sys.executable
            )
        has_error = bool(done.stderr) or '"error"' in done.stdout or '"isError":true' in done.stdout
        assert has_error == is_refused, done.stdout + done.stderr
        runs.append([*map(float, done.stdout.splitlines()[-1].split())])
    cpu, peak = map(statistics.median, zip(*runs, strict=True))
    return f"{cpu * 1000:,.0f} ms, {peak / (MIB if sys.platform == 'darwin' else KIB):.0f} MiB"


def shown(size: int) -> str:
    unit, step = ("MiB", MIB) if size >= MIB else ("KiB", KIB) if size >= KIB else ("bytes", 1)
    return f"{size // step} {unit}"


def sizes(world: World) -> bool:
    print("| Input | Usual size | At that size | At ten times |")
    for name, (usual, prepare) in CASES.items():
        figures = (measure(world, prepare, size) for size in (usual, 10 * usual))
        print(f"| {name} | {shown(usual)} | {' | '.join(figures)} |", flush=True)
    return True


def refusals(world: World) -> bool:
    print("| Input | Size | Refused in |")
    for name, (limit, prepare) in REFUSALS.items():
        figures = measure(world, prepare, 10 * limit, is_refused=True)
        print(f"| {name} | {shown(10 * limit)} | {figures} |", flush=True)
    return True


def main() -> int:
    parts = {"linear": linear, "sizes": sizes, "refusals": refusals}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    with tempfile.TemporaryDirectory(prefix="ai-memory-limits-") as scratch:
        world = World(Path(scratch).resolve())
        os.environ.update(world.env)
        passed = [part(world) for name, part in parts.items() if chosen in (None, name)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
