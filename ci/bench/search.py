"""Time search in the server, and `reindex`, with 500 and 5,000 sessions: part of `make bench`.

Sessions are made of random words that are as unevenly common as those of real text.
docs/figures.md has the method and the figures.
"""

import contextlib
import http.client
import itertools
import random
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import ai_memory
from tests.support.harness import BINARY

TURNS, QUERIES = 10, 300
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aiou"]
WORDS = ["".join(parts) for parts in itertools.product(SYLLABLES, repeat=3)][::5]
ZIPF = [*itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1))]


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=count))


def turn(rng: random.Random) -> Iterator[dict]:
    """A prompt, ten tool calls, two remarks on the way and a reply."""
    yield {"kind": "prompt", "text": words(rng, 30) + "."}
    for _ in range(2):
        yield {"kind": "reply", "text": words(rng, 20) + "."}
        done = {"ok": True, "call": uuid.uuid4().hex[:30]}
        for kind in ("tool", "tool", "edit"):
            yield {"kind": kind, "paths": [f"src/{words(rng, 2).replace(' ', '/')}.py"], **done}
        yield {"kind": "command", "text": f"rg -n {words(rng, 3)} src tests", **done}
        yield {"kind": "command", "text": "pytest -q", "output": "41 passed in 2.3s", **done}
    yield {"kind": "reply", "text": " ".join(words(rng, 15) + "." for _ in range(8))}
    yield ai_memory.stop_event("done")


class Wiki:
    def __init__(self, folder: Path, sessions: int) -> None:
        self.sessions, self.trial = sessions, ai_memory.ScratchStore(folder)
        self.command = [BINARY, "--data-dir", self.trial.store.folder]
        project = ai_memory.Project(self.trial.store, self.trial.cwd)
        for _ in range(sessions):
            self.record(project)
        self.seconds("maintain")

    def record(self, project: ai_memory.Project) -> None:
        agent, session_id = ai_memory.AGENTS["codex"], str(uuid.uuid4())
        name = ai_memory.session_name(agent, session_id)
        with ai_memory.Session(self.trial.store, name) as session:
            session.begin(agent, session_id, project)
            for event in (event for _ in range(TURNS) for event in turn(self.trial.rng)):
                session.add(event)
            session.card["ended"] = True
            session.save()

    def seconds(self, *arguments: str) -> float:
        began = time.perf_counter()
        command = [*self.command, *arguments]
        subprocess.run(command, check=True, capture_output=True, cwd=self.trial.cwd)
        return time.perf_counter() - began

    def kilobytes_a_session(self) -> float:
        folders = (Path(self.trial.store.path(name)) for name in ("journal", "pages", "local"))
        files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
        return sum(path.stat().st_blocks * 512 for path in files) / 1000 / self.sessions

    @contextlib.contextmanager
    def served(self) -> Iterator[None]:
        command = [*self.command, "serve", "--no-auth", "--bind", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = urlsplit(server.stdout.readline().split()[-1]).netloc
                self.connection, self.launcher = http.client.HTTPConnection(address), server.pid
                self.query("warm")
                yield
            finally:
                server.terminate()

    def query(self, text: str) -> float:
        began = time.perf_counter()
        self.connection.request(
            "GET", "/api/v1/search?" + urlencode({"q": text, "project": "shop"})
        )
        response = self.connection.getresponse()
        if response.read() == b"[]\n" and text != "warm" or response.status != 200:
            raise SystemExit(f"the query {text!r} found nothing (status {response.status})")
        return (time.perf_counter() - began) * 1000

    def server_megabytes(self) -> float:
        child = Path(f"/proc/{self.launcher}/task/{self.launcher}/children").read_text().strip()
        status = Path(f"/proc/{child}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        wikis = [Wiki(Path(folder, str(sessions)), sessions) for sessions in (500, 5000)]
        alone = [(w.seconds("reindex"), w.seconds("search", WORDS[99])) for w in wikis]
        for wiki in wikis:
            servers.enter_context(wiki.served())
        rng = random.Random(1)
        queries = [words(rng, rng.randint(2, 8)) for _ in range(QUERIES)]
        samples = zip(*([wiki.query(query) for wiki in wikis] for query in queries), strict=True)
        for wiki, times, (reindex, search) in zip(wikis, samples, alone, strict=True):
            print(
                f"{wiki.sessions:,} sessions: a query in the server {statistics.median(times):.1f}"
                f" ms (p95 {statistics.quantiles(times, n=20)[-1]:.1f}), the `search` command"
                f" {search:.2f} s, reindex {reindex:.1f} s, {wiki.kilobytes_a_session():.0f} KB a"
                f" session, the server {wiki.server_megabytes():.0f} MB"
            )


if __name__ == "__main__":
    main()
