"""Crowd, kill and unplug the frozen program, and check that nothing is lost: `make torture`.

It needs Linux. docs/testing.md has the method, and docs/figures.md the figures.
"""

import argparse
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ci.torture.power import cut_power
from ci.torture.victims import VICTIMS
from tests.support.harness import BINARY, World, unpacked
from tests.support.serving import Server

FULL = {"events": 10_000, "rounds": 25, "kills": 1000, "cuts": 1000}
QUICK = {"events": 400, "rounds": 2, "kills": 40, "cuts": 40}
HOOKS, STARTS = 16, 20
PARTS = ["power", "crowd", "rush", *VICTIMS]


def crowd(world, events):
    """Parallel hooks, four to a session, while a server and `maintain` work on the same store."""
    sessions = [world.session() for _ in range(HOOKS // 4)]
    texts = [f"make part-{number:05}" for number in range(events)]
    finished = threading.Event()

    def send(number):
        session = sessions[number % len(sessions)]
        [session.prompt, session.reply, *[session.shell] * 7][number % 9](texts[number])

    def maintain():
        runs = 0
        while not runs or not finished.wait(0.2):
            world.run("maintain")
            runs += 1
        return runs

    with Server(world), ThreadPoolExecutor(HOOKS + 1) as pool:
        maintaining = pool.submit(maintain)
        try:
            [*pool.map(send, range(events))]
        finally:
            finished.set()
        runs = maintaining.result()
    world.run("maintain")
    sent, stored = Counter(texts), Counter(world.texts("prompt", "reply", "command"))
    assert stored == sent, f"{(sent - stored).total()} lost, {(stored - sent).total()} too many"
    assert len(world.events("open")) == len(sessions), "a session was opened twice"
    assert len([*world.data.glob("pages/*/sessions/*.md")]) == len(sessions), "not one page each"
    return f"{events:,} events from {HOOKS} hooks beside {runs} runs of maintain, each stored once"


def rush(world, rounds):
    """Sessions that start at the same instant. One of them gets the handoff."""
    together = threading.Barrier(STARTS)

    def start(session):
        together.wait()
        return session.start()

    for number in range(rounds):
        cwd, goal = world.repository(f"rush{number}"), f"Rename the module{number} package."
        world.session(cwd=cwd).prompt(goal)
        with ThreadPoolExecutor(STARTS) as pool:
            told = [*pool.map(start, [world.session("codex", cwd) for _ in range(STARTS)])]
        deliveries = sum(goal in text for text in told)
        assert deliveries == 1, f"{deliveries} deliveries"
    return f"{rounds} rounds of {STARTS} simultaneous starts, one delivery each"


def has_written(process):
    """Only root may read the counters of a process that has ended, and by then it has written."""
    try:
        return b"syscw: 0\n" not in Path(f"/proc/{process.pid}/io").read_bytes()
    except (PermissionError, ProcessLookupError):
        return True


def attempt(victim, delay, after_write):
    """Kill one run and check what it left. Says if it died of that, and if it had written."""
    world, arguments = victim.world, victim.prepare()
    with tempfile.TemporaryFile(dir=world.temp) as stdin:
        stdin.write(victim.stdin)
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [world.program, *arguments]
        with subprocess.Popen(command, cwd=world.project, env=world.env, **streams) as process:
            deadline = time.monotonic() + 60
            while after_write and not has_written(process) and time.monotonic() < deadline:
                time.sleep(0.00005)
            time.sleep(delay)
            wrote = has_written(process)
            process.kill()
            reply, complaint = process.communicate(timeout=60)
    was_killed = process.returncode == -signal.SIGKILL
    assert (was_killed or not process.returncode) and not complaint, complaint
    assert time.monotonic() < deadline, f"{arguments} hung"
    victim.check(acknowledged=not was_killed or (arguments[0] == "hook" and bool(reply)))
    return was_killed, wrote


def kill_at_random(victim, kills, chance):
    """A run spends most of its time starting up, so most delays count from its first write."""
    spans, hits, late = {True: victim.writes_for, False: victim.runs_for}, 0, 0
    while hits < kills:
        assert victim.number < 50 + 20 * kills, f"only {hits} kills hit a live process"
        after_write = chance.random() < 0.75
        was_killed, wrote = attempt(victim, chance.uniform(0, spans[after_write]), after_write)
        hits, late = hits + was_killed, late + (was_killed and wrote)
        spans[after_write] *= 1.07 if was_killed else 0.75  # so that some runs get to their end
    victim.finish()
    return f"{hits} kills in {victim.number} runs, {late} of them after the first write"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small part of each, for CI")
    parser.add_argument("--seed", type=int, default=1, help="for the moments of the kills and cuts")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    options = parser.parse_args()
    size = QUICK if options.quick else FULL
    folder = Path(tempfile.mkdtemp(prefix="ai-memory-torture-")).resolve()
    runtime = unpacked(folder / "runtime")

    def torture(name, world):
        chance = random.Random(f"{options.seed} {name}")
        if name == "power":
            return cut_power(world, size["cuts"], chance)
        if name in VICTIMS:
            kind, percent = VICTIMS[name]
            return kill_at_random(kind(world), -(-size["kills"] * percent // 100), chance)
        return crowd(world, size["events"]) if name == "crowd" else rush(world, size["rounds"])

    def passes(name):
        began = time.monotonic()
        try:
            world = World(folder / name, runtime)
            world.installer = BINARY
            report = torture(name, world)
        except Exception:
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
            return False
        print(f"{name}: {report} ({time.monotonic() - began:.0f} s)", flush=True)
        return True

    with ThreadPoolExecutor(2) as pool:
        passed = [*pool.map(passes, options.only or PARTS)]
    if not all(passed):
        sys.exit(f"{passed.count(False)} failed with seed {options.seed}; see {folder}")
    shutil.rmtree(folder)
    print(f"Nothing lost, with seed {options.seed}.")


if __name__ == "__main__":
    main()
