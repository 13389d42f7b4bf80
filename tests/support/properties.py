"""What must hold for any input. Each property draws its input from a source of chance.

test_module.py runs each on a few seeds, and `make fuzz` on as many as it has time for. Both
call `check` with the environment of a scratch home.
"""

import contextlib
import copy
import gzip
import io
import json
import os
import random
import re
import shutil
import string
import subprocess
from pathlib import Path

import ai_memory as m
from tests.support.harness import RECORDINGS
from tests.support.made_up_secrets import HEX, MARKS, ORDINARY, SECRETS

AGENTS = {"claude-code": "claude-code", "codex": "codex", "gemini": "gemini-cli"}
PIECES = (
    *" \n\t\r\0\"'`\\/.:;,=|&<>()[]{}*#?!%$@^~-_+",
    *"\x1b\x9b\ufeff\u2028\u0301\u202e\ud83d\udc80İßǆ²٣🛒。？",
    *("```", "---\n", "<<EOF\n", "\x1b[31m", "<private>", "</private>", "<system-reminder>"),
    *("password", "token: ", "Bearer ", "://", "-----BEGIN PRIVATE KEY-----", "[REDACTED]"),
    *("Don't use ", "Fix the cart", "yes", "option 2", "instead of ", "It ", "# ", "- ", "1. "),
    *("git commit -m ", "pytest ", "Exit code 1\n", "2 failed", "*** Begin Patch\n", "../"),
    *("NEAR(", " OR ", "14 March 2026", "0000-00-00", "9999-12-31T23:59:59Z", "[[", "]]"),
    *("認証を修正して", "不要", "กข", "title: ", "tags: ", "date: ", "&a ", "*a", m.FENCE_END),
)


def any_text(chance, most=12):
    def piece():
        return chance.choice(PIECES) if chance.randrange(8) else chr(chance.randrange(0x110000))

    return "".join(piece() for _ in range(chance.randrange(most)))


def any_value(chance):
    nested = "deep"
    for _ in range(chance.choice((1, 50, 700))):
        nested = [nested]
    odd = (None, True, 0, -1, 10**30, 1e300, "", [], {}, [None], [{}], {"text": 7}, nested)
    return chance.choice(odd) if chance.randrange(2) else any_text(chance)


def mutated(chance, value):
    """A copy of a JSON value in which one part is gone, longer or of another type."""
    if isinstance(value, dict | list) and value and chance.randrange(8):
        key = chance.choice([*value] if isinstance(value, dict) else range(len(value)))
        value = copy.copy(value)
        if chance.randrange(6):
            value[key] = mutated(chance, value[key])
        else:
            del value[key]
        return value
    if isinstance(value, str) and chance.randrange(2):
        cut = chance.randrange(len(value) + 1)
        return value[:cut] + any_text(chance) + value[cut:]
    return any_value(chance)


def recorded(pattern):
    return [
        (AGENTS[path.parent.name], [*map(json.loads, path.read_bytes().splitlines())])
        for path in sorted(RECORDINGS.glob(f"*/{pattern}"))
    ]


HOOKS, TRANSCRIPTS = recorded("hooks-*"), recorded("transcript-*")


def new_store(folder):
    shutil.rmtree(folder / "data", ignore_errors=True)
    return m.Store(str(folder / "data"))


def assert_is_handoff(text):
    assert len(m.json_line(text)) < 9500
    assert text.count(m.FENCE_START) == text.count(m.FENCE_END) == 1


def payloads(chance, folder):
    """A hook takes or refuses any payload, and the session can still be handed over."""
    store, (agent, calls) = new_store(folder), chance.choice(HOOKS)
    agent = agent if chance.randrange(4) else chance.choice([*m.AGENTS])
    where = {"session_id": "one", "cwd": str(folder / "shop"), "transcript_path": ""}

    def send(event, agent, payload):
        flags = {"--event": event, "--agent": agent}
        return m.AnsweringHook(
            store, m.HookFlags(flags), m.parse_object(json.dumps(payload)), is_remote=True
        ).run()

    send("user-prompt-submit", agent, where | {"prompt": "Rename the zebra module."})
    for call in (chance.choice(calls) for _ in range(4)):
        payload = m.as_dict(mutated(chance, mutated(chance, call["stdin"]))) | where
        for key in where if chance.randrange(4) == 0 else ():  # paths stay in the scratch folder
            payload[key] = f"{folder}/shop/{any_text(chance, 4).replace('..', '')}"
        try:
            send(call["event"], agent, payload)
        except (m.AiMemoryError, OSError, ValueError):  # a path that this system can't hold
            assert any(payload[key] != where[key] for key in ("cwd", "transcript_path"))
    scope = m.find_scope(store, cwd=where["cwd"])
    cards = scope.sessions()
    assert cards
    for card in cards:
        assert_is_handoff(m.handoff_text(store, [card], scope.checkout))
        assert m.session_page(card, m.split_turns(m.read_events(store, card)), "a.md", "")
        assert m.observations(store, card)


def transcripts(chance, folder):
    """Any lines can be read and summarised, and reading them in two parts gives the same."""
    agent, records = chance.choice(TRANSCRIPTS)
    lines = [json.dumps(r if chance.randrange(3) else mutated(chance, r)) + "\n" for r in records]
    data = "".join(lines).encode()
    project = m.Project(m.Store(str(folder / "data")), str(folder / "shop"))

    def read(size, cursor):
        events = m.AGENTS[agent].transcript(project, cursor).read(io.BytesIO(data[:size]), size)
        cursor.update(m.parse_object(m.json_line(cursor)))  # as it is between two hooks
        return json.loads(m.json_line(events))

    def outcomes(events):
        return [(e["kind"], e.get("text")) for e in events if e["kind"] not in ("call", "usage")]

    events, cursor = read(len(data), {}), {}
    in_parts = read(chance.randrange(len(data)), cursor) + read(len(data), cursor)
    assert outcomes(in_parts) == outcomes(events)
    card = {"agent": agent, "worked": 0}
    assert_is_handoff(m.write_handoff([m.split_turns(events)], card, m.Budget(6000)))


def dialogues(chance, folder):
    """Any words and commands give a handoff within its budget."""
    tools, events = m.ToolCalls(m.Project(m.Store(str(folder / "data")), str(folder / "shop"))), []
    for _ in range(chance.randrange(1, 5)):
        events += m.prompt_events(any_text(chance, 30))
        ok = chance.choice((True, False, None))
        events.append(tools.finish(tools.command(any_text(chance), {}), ok, any_text(chance)))
        events += m.reply_events(any_text(chance, 30))
    events = [{**event, "id": str(at), "at": at} for at, event in enumerate(events)]
    budget, card = chance.randrange(500, 2000), {"agent": "codex", "worked": 0}
    text = m.write_handoff([m.split_turns(events)], card, m.Budget(budget))
    assert_is_handoff(text)
    assert len(text) <= budget


def queries(chance, folder):
    """Any text is a query, and no page, however broken, hides itself or another from one."""
    pages = folder / "wiki" / "pages" / m.GLOBAL
    pages.mkdir(parents=True, exist_ok=True)
    matter = f"---\n{any_text(chance)}\n---\n" * chance.randrange(2)
    matter = matter.replace("<private>", "").replace("-----BEGIN", "")  # these hide what follows
    text = f"{matter}\nbeavers {any_text(chance, 30)}".encode("utf-8", "surrogatepass")
    (pages / "odd.md").write_bytes(text)
    if not (pages / "plain.md").exists():
        (pages / "plain.md").write_bytes(b"Otters.")
    library = m.Wiki(m.Store(str(folder / "wiki")))
    query = m.utf8(any_text(chance)).decode()
    hits = library.search([], f"otters beavers {query}", 5, m.Filters())
    assert sorted(hit.path for hit in hits) == ["odd.md", "plain.md"]
    for hit in hits:
        assert m.highlighted(hit.snippet, query)
    library.search([], query, 5, m.Filters())


def with_secret(chance):
    """A secret on a line of its own, between any two texts."""
    return f"{any_text(chance)}\n.\n{chance.choice(SECRETS)}\n{any_text(chance)}"


def marks_in(text):
    return [mark for mark in MARKS if mark.lower() in text.lower()]


def redaction(chance, folder):
    """Whatever surrounds a secret and wherever the text is clipped, no part of it is kept."""
    text, limit = with_secret(chance), chance.randrange(4, 400)
    kept = m.scrub(text, limit)
    assert not marks_in(kept), text
    assert len(m.utf8(kept)) <= limit
    assert not re.search(r"[\x00-\x08\x1b\x7f-\x9f]", kept), text


def innocence(chance, folder):
    """Code, prose, hashes and ids are left alone, in any order."""

    def some(letters, count):
        return "".join(chance.choices(letters, k=count))

    def line():
        digits = string.hexdigits[:16]
        made_up = (
            f"commit {some(digits, 40)}",
            f"image@sha256:{some(digits, 64)}",
            "request " + "-".join(some(digits, count) for count in (8, 4, 4, 4, 12)),
            f"toolu_01{some(string.ascii_letters + string.digits, 22)}",
            f'"integrity": "sha512-{some(string.ascii_letters + string.digits + "+/", 86)}=="',
            f"dist/app.{some(digits, 20)}.js:{chance.randrange(9999)}",
        )
        return chance.choice(chance.choice((ORDINARY, made_up)))

    text = "\n".join(line() for _ in range(6))
    assert m.scrub(text, len(text.encode())) == text


def secret_marks_on_disk(folder):
    """Hashes that we make can spell four hex digits by chance, so a longer run is looked for."""
    marks = [(HEX[:12] if mark in HEX else mark).lower().encode() for mark in MARKS]
    files = (path for path in folder.rglob("*") if path.is_file())
    stored = {path: (path.name.encode() + path.read_bytes()).lower() for path in files}
    return {(path, mark) for path, data in stored.items() for mark in marks if mark in data}


def storage(chance, folder):
    """By whichever way a secret comes in, no file has it: logs, pages, index, errors, backups."""
    store, cwd = new_store(folder), str(folder / "shop")
    library, transcript = m.Wiki(store), folder / "secrets.jsonl"

    def text():
        return m.utf8(f"Never feed the otters. {with_secret(chance)}").decode()

    def send(event, **fields):
        payload = {"session_id": "one", "cwd": cwd, "transcript_path": str(transcript), **fields}
        m.AnsweringHook(store, m.HookFlags({"--event": event}), payload, is_remote=True).run()

    def call(tool, **arguments):
        with contextlib.suppress(m.AiMemoryError):  # refusing it is as good
            m.Tool(f"memory_{tool}").call(library, arguments, cwd, {"agent": "codex"})

    lines = ({"type": kind, "message": {"content": text()}} for kind in ("user", "assistant"))
    transcript.write_bytes(b"".join(map(m.json_line, lines)))
    send("user-prompt-submit", prompt=text())
    send("post-tool-use-failure", tool_name="Bash", tool_input={"command": text()}, error=text())
    send("post-tool-use", tool_name="TodoWrite", tool_input={"todos": [{"content": text()}]})
    send("post-tool-use", tool_name="Task", tool_input={"description": text()})
    send("stop-failure", last_assistant_message=text())
    send("stop", last_assistant_message=text())
    secret = chance.choice(SECRETS)
    call("write_page", path="a.md", body=text(), title=secret, tags=[chance.choice(SECRETS)])
    call("write_page", path="a.md", body=f"---\nnote: {json.dumps(text())}\n---\n{text()}")
    call("remember", text=text())
    call("feedback", path="a.md", signal="wrong", reason=secret)
    call("handoff_begin", summary=text(), next_steps=[secret], files_touched=[secret])
    call("usage", action="store", key="a", value=text())
    call("usage", action="store", key="b", value={"note": chance.choice(SECRETS)})
    call("usage", action="store", key=secret, value="Otters.")
    with open(folder / "stderr", "wb") as file, standing_in_for_stderr(file):
        store.warn(text())
    m.maintain(library)
    assert library.search(m.all_scopes(store), "otters", 5, m.Filters())
    assert {"errors.jsonl", "a.md", m.VALUE_LOG} <= {p.name for p in folder.glob("data/**/*")}
    m.write_backup(store, str(folder / "backup.tar.gz"))
    backup = gzip.decompress((folder / "backup.tar.gz").read_bytes())
    (folder / "backup.tar.gz").unlink()
    (folder / "data" / "backup.tar").write_bytes(backup)
    assert not (found := secret_marks_on_disk(folder / "data")), found


@contextlib.contextmanager
def standing_in_for_stderr(file):
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


class Routes:
    """Each way by which a text can enter a store, or return to it."""

    def __init__(self, chance, folder, phrase):
        self.chance, self.folder, self.phrase = chance, folder, phrase
        self.store, self.cwd = new_store(folder), str(folder / "shop")
        self.history = Path.home() / ".claude" / "projects" / "shop" / "old.jsonl"
        for place in (self.history.parent, folder / "shop", folder / "kept"):
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir(parents=True)
        self.kept = folder / "kept"

    def text(self):
        spelt = self.chance.choice((str.lower, str.upper, str.title))(self.phrase)
        spelt = spelt.replace(" ", self.chance.choice((" ", "  ", "\n", ", ")))
        return self.chance.choice(("{}", "Remember that {}.", "Otters: **{}** again")).format(spelt)

    def command(self, *words, data="data"):
        """Returns its status. To refuse a purged text is as good as to leave it out."""
        unheard = io.StringIO()
        with contextlib.redirect_stdout(unheard), contextlib.redirect_stderr(unheard):
            return m.main(["--data-dir", str(self.folder / data), *map(str, words)])

    def hooks(self):
        where = {"session_id": f"{self.chance.random()}", "cwd": self.cwd}
        calls = {
            "user-prompt-submit": {"prompt": self.text()},
            "post-tool-use": {"tool_name": "Bash", "tool_input": {"command": self.text()}},
            "stop": {"last_assistant_message": self.text()},
            "session-end": {},
        }
        for event, fields in calls.items():
            flags = {"--event": event, "--agent": "claude-code"}
            m.AnsweringHook(
                m.Store(self.store.folder), m.HookFlags(flags), where | fields, is_remote=True
            ).run()

    def transcript(self):
        common = {"cwd": self.cwd, "timestamp": "2026-01-05T10:00:00Z"}
        with self.history.open("ab") as file:
            for kind in ("user", "assistant"):
                line = {"type": kind, "uuid": f"{self.chance.random()}", **common}
                file.write(m.json_line(line | {"message": {"content": self.text()}}))
        self.command("import", "sessions")

    def page(self):
        self.command("write-page", "--path", "a.md", "--body", self.text(), "--title", self.text())

    def memory(self):
        self.command("remember", self.text())

    def forget(self):
        self.command("forget", self.phrase)

    def value(self):
        self.command("memory", "store", "note", self.text())

    def maintain(self):
        self.command("maintain")

    def keep_copies(self):
        assert self.command("handoff", "--export", self.kept / "task.md") == 0
        assert self.command("backup", "--to", self.kept / "backup.tar.gz") == 0
        shutil.copytree(self.store.folder, self.kept / "laptop")

    def task_file(self):
        assert self.command("handoff", "--import", self.kept / "task.md") == 0

    def backup(self):
        assert self.command("restore", "--from", self.kept / "backup.tar.gz", "--force") == 0

    def sync(self):
        if git := shutil.which("git"):
            remote = self.kept / "remote.git"
            subprocess.run([git, "init", "-q", "--bare", "--template=", remote], check=True)
            for data in self.chance.sample(("kept/laptop", "data"), 2) + ["data"]:
                assert self.command("sync", remote, "--confirm", data=data) == 0

    def undo(self):
        self.command("undo")

    def rebuild(self):
        shutil.rmtree(self.store.path("local"))
        m.mend_store(m.Wiki(m.Store(self.store.folder)), is_thorough=True)

    def holders(self):
        files = (path for path in Path(self.store.folder).rglob("*") if path.is_file())
        held = {path: (path.name.encode() + path.read_bytes()).lower() for path in files}
        return [path for path, data in held.items() if b"zanzibar" in data or b"quokka" in data]


def purging(chance, folder):
    """However a text came in, and whatever is done after its purge, no file has it again."""
    routes = Routes(chance, folder, "the zanzibar deal is called quokka")
    ways_in = "hooks transcript page memory forget value maintain".split()
    ways_back = "task_file backup sync undo rebuild".split()
    with contextlib.chdir(routes.cwd):
        for name in ("hooks", *chance.choices(ways_in, k=4), "keep_copies"):
            getattr(routes, name)()
        assert routes.holders()
        assert routes.command("forget", "--purge", "--text", routes.phrase, "--confirm") == 0
        for name in (*chance.sample(ways_in + 2 * ways_back, 5), "maintain"):
            getattr(routes, name)()
            assert not routes.holders(), f"after {name}"


PROPERTIES = {
    each.__name__: each
    for each in (payloads, transcripts, dialogues, queries, redaction, innocence, storage, purging)
}


def check(name, seed, folder):
    try:
        PROPERTIES[name](random.Random(f"{name} {seed}"), folder)
    except Exception as error:
        error.add_note(
            f"To repeat: python -m ci.torture.fuzz --only {name} --seed {seed} --seconds 0"
        )
        raise
