"""Time every view of the web page on a real history, and on a made-up session of 500 turns.

    python -m ci.bench.web ../shared

The folder has the transcripts in histories/cli. Each view is asked for over one connection. "CPU"
is the time of the server's thread for that connection, which a busy machine changes little.
Linux only. docs/figures.md has the figures.
"""

import argparse
import http.client
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.harness import World
from tests.support.long_session import RARE_TURN, RARE_WORD, write_long_session
from tests.support.serving import Server

ROUNDS = 15
TARGET_MS = 100


def load(world: World, history: Path) -> None:
    claude, codex = world.home / ".claude/projects/history", world.home / ".codex/sessions"
    claude.mkdir(parents=True)
    codex.mkdir(parents=True)
    for file in history.glob("*.jsonl"):
        is_codex = b"session_meta" in file.read_bytes()[:300]
        shutil.copy(file, codex / f"rollout-{file.name}" if is_codex else claude)
    write_long_session(world, world.project)
    world.run("import", "sessions")
    world.run("maintain")


def views(world: World) -> dict[str, str]:
    """Of the history's sessions, the one with the most events."""
    sessions = world.json("sessions", "--project", "cli")
    logs = [*world.data.glob("journal/cli-*/*/*.jsonl")]
    sizes = {
        s["id"]: sum(log.stat().st_size for log in logs if s["id"] in log.name) for s in sessions
    }
    largest = max(sessions, key=lambda session: sizes[session["id"]])
    [long] = world.json("sessions")
    world.run("handoff", "--use", largest["id"], "--project", "cli")
    cli, shop = "/web/w/default/cli", "/web/w/default/shop"
    return {
        "home": "/web",
        "project": cli,
        "handoff": f"{cli}/handoff/{largest['id']}",
        "largest session": f"{cli}/s/{largest['id']}",
        "its page": f"{cli}/p/{largest['page']}",
        "front page": f"{cli}/p/_overview.md",
        "pages": f"{cli}/pages",
        "memories": f"{cli}/memories",
        "why, a file": f"{cli}/why?path=cmd/entire/cli/resume.go",
        "why, a folder": f"{cli}/why?path=cmd",
        "search": "/web/search?q=shadow+branch+cleanup&project=cli",
        "search everywhere": "/web/search?q=why+does+the+test+fail",
        "statistics": f"{cli}/stats",
        "health": "/web/health",
        "500 turns: start": f"{shop}/s/{long['id']}",
        "500 turns: a hit": f"{shop}/s/{long['id']}?turn={RARE_TURN}&q={RARE_WORD}",
        "500 turns: handoff": f"{shop}/handoff/{long['id']}",
        "500 turns: page": f"{shop}/p/{long['page']}",
        "500 turns: project": shop,
    }


class Visitor:
    def __init__(self, server: Server) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port)
        self.headers = {"Authorization": f"Bearer {server.token}"}
        self.get("/api/v1/workspaces")  # the newest thread is then this connection's
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        self.clock = max(threads, key=lambda thread: int(thread.name)) / "schedstat"

    def get(self, address: str) -> None:
        self.connection.request("GET", address, headers=self.headers)
        response = self.connection.getresponse()
        response.read()
        assert response.status == 200, f"{address}: {response.status}"

    def cpu_ms(self) -> float:
        time.sleep(0.01)  # the figure is renewed when the thread goes back to waiting
        return int(self.clock.read_text().split()[0]) / 1e6

    def timed(self, address: str) -> tuple[float, float]:
        """Milliseconds on the clock, and of CPU."""
        cpu, start = self.cpu_ms(), time.perf_counter()
        self.get(address)
        return (time.perf_counter() - start) * 1000, self.cpu_ms() - cpu


def report(server: Server, addresses: dict[str, str]) -> None:
    visitor = Visitor(server)
    print("| View | First, ms | Median, ms | First, CPU ms | Median, CPU ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    slow = []
    for name, address in addresses.items():
        clock, cpu = zip(*(visitor.timed(address) for _ in range(ROUNDS)), strict=True)
        figures = clock[0], statistics.median(clock), cpu[0], statistics.median(cpu)
        print(f"| {name} | {' | '.join(f'{ms:.0f}' for ms in figures)} |", flush=True)
        slow += [name] if max(figures) > TARGET_MS else []
    print(f"\nOver {TARGET_MS} ms in some column: {'; '.join(slow) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shared", type=Path, help="the folder that has histories/cli")
    history = parser.parse_args().shared / "histories" / "cli"
    if not history.is_dir():
        parser.error(f"{history} is not a folder")
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder).resolve())
        world.install_program()
        load(world, history)
        addresses = views(world)
        with Server(world) as server:
            time.sleep(2)  # about what a browser takes to open
            report(server, addresses)


if __name__ == "__main__":
    main()
