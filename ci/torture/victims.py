"""What the run kills. Each victim sets a scene, names a run, and checks what that run left."""

import contextlib
import json
import shutil
import sqlite3
import tomllib
from collections import Counter

from tests.support.harness import PROGRAM
from tests.support.remembering import write_memories
from tests.support.transcript_builders import Claude

LETTERS = str.maketrans("0123456789", "bcfhjkmpqv")  # search would split a word at its digits


def stored(folder):
    """How often each text is in the logs below a folder. A repeated id is the same event."""
    texts = {}
    for log in folder.rglob("*.jsonl"):
        for line in log.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a torn line
                if (event := json.loads(line)).get("kind") in ("prompt", "reply", "command"):
                    texts[log.name, event["id"]] = event["text"]
    return Counter(texts.values())


def files_in(folder, pattern="*"):
    """Without the drafts that killed writers leave, which nothing reads."""
    paths = (p for p in folder.rglob(pattern) if p.is_file() and p.suffix != ".ai-memory-tmp")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


class Victim:
    stdin = b""
    runs_for, writes_for = 0.4, 0.03  # first guesses, in seconds

    def __init__(self, world):
        self.world, self.number = world, 0

    def prepare(self):
        """The arguments of the next run."""
        self.number += 1
        self.word = f"zebra{self.number:04}".translate(LETTERS)
        self.arguments = self.scene()
        return self.arguments

    def run(self, *arguments):
        done = self.world.run(*arguments, program=self.world.program)
        assert not done.stderr, done.stderr
        return done.stdout

    def finish(self):
        """Check what must hold after all the runs."""
        assert not (self.world.data / "local" / "errors.jsonl").exists(), "a hook warned"


class Hooks(Victim):
    """One of a session's hooks. Those after it must work, and hand everything over."""

    EVENTS = ("session-start", "user-prompt-submit", "post-tool-use", "stop", "session-end")
    runs_for, writes_for = 0.015, 0.0005

    def __init__(self, world):
        super().__init__(world)
        self.expected = []

    def scene(self):
        self.event, self.agent = self.EVENTS[self.number % 5], Claude(self.world)
        self.goal, self.text = f"Rename the {self.word} module.", f"make {self.word}"
        if self.event not in ("session-start", "user-prompt-submit"):
            self.agent.hooks.prompt(self.goal)
        if self.event != "session-start":
            self.agent.prompt(self.goal)
            self.agent.reply(f"Looking at {self.word} first.")
            self.expected.append(f"Looking at {self.word} first.")
        fields = {
            "session-start": {"source": "startup"},
            "user-prompt-submit": {"prompt": self.goal},
            "post-tool-use": {"tool_name": "Bash", "tool_input": {"command": self.text}},
            "stop": {"last_assistant_message": self.text},
        }
        self.stdin = json.dumps(self.agent.hooks.fields | fields.get(self.event, {})).encode()
        return "hook", "--event", self.event, "--agent", "claude-code"

    def check(self, acknowledged):
        if self.event == "session-start":
            self.agent.hooks.prompt(self.goal)
        elif acknowledged and self.event in ("post-tool-use", "stop"):
            self.expected.append(self.text)
        self.agent.hooks.end()
        self.expected.append(self.goal)  # from its own hook, or from the transcript
        receiver = self.world.session("codex")
        assert self.goal in receiver.start(), f"no handoff after a kill in {self.event}"
        receiver.prompt(f"Go on with {self.word}.")  # which the next session is then handed

    def finish(self):
        counts = stored(self.world.data / "journal")
        assert not (lost := [text for text in self.expected if not counts[text]]), f"lost {lost}"
        assert not (twice := [text for text in counts if counts[text] > 1]), f"doubled {twice}"
        super().finish()


class Maintain(Victim):
    """Writing a session's page and indexing it, and every third time the whole index."""

    def scene(self):
        session = self.world.session()
        session.prompt(f"Rename the {self.word} module.")
        session.end()
        return ("maintain",) if self.number % 3 else ("reindex",)

    def check(self, acknowledged):
        hits = json.loads(self.run("search", self.word, "--json"))
        assert len(hits) == 1, f"{len(hits)} pages for one session"

    def finish(self):
        self.run("maintain")  # the last one was killed, and a search writes no page
        pages = files_in(self.world.data / "pages", "sessions/*.md").values()
        assert len(pages) == self.number, f"{len(pages)} pages for {self.number} sessions"
        assert all(b"## Conversation" in page for page in pages), "a page is cut short"
        with contextlib.closing(sqlite3.connect(self.world.data / "local/index.sqlite")) as index:
            assert index.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        super().finish()


class Installers(Victim):
    """Each of the agents' settings files is as it was or as it should be, and never between."""

    STEPS = ("install-hooks", "install-mcp", "uninstall")
    THEIRS = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "date"}]}]}}
    FILES = {
        ".claude/settings.json": THEIRS | {"env": {f"NAME_{n}": "value" for n in range(300)}},
        ".claude.json": {"mcpServers": {"theirs": {"command": "theirs"}}},
        ".codex/hooks.json": THEIRS,
        ".gemini/settings.json": THEIRS,
    }

    def __init__(self, world):
        super().__init__(world)
        self.run("init")
        for name, settings in self.FILES.items():
            (world.home / name).parent.mkdir(exist_ok=True)
            (world.home / name).write_text(json.dumps(settings, indent=2))
        (world.home / ".codex/config.toml").write_text('model = "theirs"  # a comment\n')
        self.original = self.settings()

    def settings(self):
        files = {name: json.loads((self.world.home / name).read_bytes()) for name in self.FILES}
        return files | {"toml": tomllib.loads((self.world.home / ".codex/config.toml").read_text())}

    def scene(self):
        self.before = self.settings()
        return self.STEPS[(self.number - 1) % 3], "--apply"

    def check(self, acknowledged):
        left = self.settings()
        self.run(*self.arguments)
        after = self.settings()
        for name, wanted in after.items():
            # `uninstall` takes hooks and then servers out of Gemini's one file.
            halfway = wanted | {"mcpServers": self.before[name].get("mcpServers")}
            allowed = [wanted] if acknowledged else [wanted, self.before[name], halfway]
            assert left[name] in allowed, f"{name} is damaged"
        assert (after == self.original) == (self.arguments[0] == "uninstall"), "settings differ"


class Upgrade(Victim):
    """Installed hooks work at every moment of an upgrade, and running it again finishes it."""

    OLDER = "lib-000000000000"
    runs_for, writes_for = 0.8, 0.3

    def __init__(self, world):
        super().__init__(world)
        self.run("init")
        self.launcher = next(world.data.glob(f"runtime/*/{PROGRAM}"))
        self.library = next(self.launcher.parent.glob("lib-*"))
        self.whole = files_in(self.library)
        shutil.copytree(self.library, self.library.with_name(self.OLDER))

    def scene(self):
        """An older build is this one with another name for its library folder."""
        shutil.rmtree(self.library)
        for path in (self.launcher, self.launcher.with_name("build.json")):
            older = path.read_bytes().replace(self.library.name.encode(), self.OLDER.encode())
            path.write_bytes(older)
        return ("init",)

    def check(self, acknowledged):
        payload = {"session_id": "upgrade", "cwd": str(self.world.project), "prompt": self.word}
        hook = ("hook", "--event", "user-prompt-submit")
        self.world.run(*hook, stdin=json.dumps(payload).encode(), program=self.launcher)
        assert stored(self.world.data / "journal")[self.word] == 1, "the installed hook failed"
        self.run("init")
        assert self.library.name.encode() in self.launcher.read_bytes(), "it is still the older"
        assert files_in(self.library).items() >= self.whole.items(), "the runtime is damaged"


class Consolidation(Victim):
    """Run again, it leaves the pages that an undisturbed run leaves, and the old ones archived."""

    MEMORIES = (
        *("Never use floats for money.", "Never use floats for money"),  # merged
        *("The runtime is Node 20.", "the runtime is Node 20"),
        *("Never squash merges.", "Always squash merges."),  # flagged
        *("The cache is Redis.", "The cache is Memcached."),
        *("Lint before formatting.", "Formatting before lint."),
    )

    def __init__(self, world):
        super().__init__(world)
        self.folder = write_memories(world, *self.MEMORIES)
        rule = self.folder / "m2.md"  # one of two equal texts is a rule
        rule.write_bytes(rule.read_bytes().replace(b"date:", b"rule: true\ndate:"))
        self.before = files_in(self.folder)
        self.run("consolidate")
        self.after = files_in(self.folder)
        assert self.after.keys() < self.before.keys(), "the scene gives it nothing to do"

    def scene(self):
        shutil.rmtree(self.folder.parent / ".archive")
        for name, page in self.before.items():
            (self.folder / name).write_bytes(page)
        return ("consolidate",)

    def check(self, acknowledged):
        self.run("consolidate")
        kept = files_in(self.folder.parent).values()
        assert all(page in kept for page in self.before.values()), "a page's old text is lost"
        different = dict(files_in(self.folder).items() ^ self.after.items())
        assert not different, f"{[*map(str, different)]} differ from an undisturbed run's"


class Restore(Victim):
    """It is finished by the next command or never began, and what it replaces is kept."""

    def __init__(self, world):
        super().__init__(world)
        for name in ("walrus", "otter", "beaver", "heron", "marten"):
            world.session().prompt(f"Rename the {name} module.")
        self.run("maintain")
        self.run("backup", "--to", archive := world.folder / "backup.tar.gz")
        self.archive, self.saved = archive, stored(world.data / "journal")

    def scene(self):
        for replaced in self.world.data.glob("backups/replaced-*"):
            shutil.rmtree(replaced)
        self.world.session().prompt(self.word)
        (self.world.data / "pages" / f"{self.word}.md").write_text(self.word)
        return "restore", "--from", self.archive, "--force"

    def check(self, acknowledged):
        data, page = self.world.data, f"{self.word}.md"
        self.world.session().prompt(f"After {self.word}")  # a hook, before any command
        assert len(self.world.json("search", "walrus")) == 1, "the backup's page is missing"
        events, everywhere = stored(data / "journal"), stored(data)
        assert events >= self.saved, "the backup's events are missing"
        assert (self.word in events) == (data / "pages" / page).exists(), "it is half restored"
        assert not (acknowledged and self.word in events), "nothing was restored"
        assert everywhere[self.word] and everywhere[f"After {self.word}"], "an event is lost"
        assert any(data.rglob(page)), "a page is lost"


VICTIMS = {  # each with its percentage of the kills, the slowest first
    "maintain": (Maintain, 15),
    "installers": (Installers, 10),
    "consolidation": (Consolidation, 10),
    "restore": (Restore, 10),
    "upgrade": (Upgrade, 5),
    "hooks": (Hooks, 50),
}
