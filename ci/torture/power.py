"""Power cuts. A store on a stick works and syncs, and is pulled again and again.

After an operation, each file that it wrote without `fsync` is left whole, or has what was written
cut off or zeroed from some point on. What is whole after that must never be lost or hidden.
strace tells which files those are.
"""

import os
import re
import shlex
import shutil
from collections import Counter

from ai_memory import is_sealed
from ci.torture.victims import LETTERS, stored
from tests.support.syncing import two_machines

CUTS_PER_STORE = 20
CALLS = "write,pwrite64,fsync,fdatasync,/^rename,/^link"
CALL = re.compile(r'(?m)^\d+ +(\w+)\((?:\d+<([^>]*)>|[^"\n]*"([^"]*)"[^"\n]*"([^"]*)")')


def synced_files(trace):
    """Those that were synced after their last write, under the names that they then got."""
    synced = set()
    for call, file, old, new in CALL.findall(trace):
        is_synced = call.endswith("sync") or old in synced
        (synced.add if is_synced else synced.discard)(file or new)
    return synced


def files_of(machine):
    paths = (path for path in machine.data.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


def torn(data, start, chance):
    """A cut between two lines leaves no sign, so it gets a share of its own."""
    ends = [start, *(found.end() for found in re.finditer(b"\n", data) if found.end() > start)]
    point = chance.choice(ends) if chance.randrange(2) else chance.randint(start, len(data))
    return data[:point].ljust(chance.choice((0, len(data))), b"\0")


class Stick:
    def __init__(self, folder, runtime, chance):
        self.stick, self.laptop = two_machines(folder, runtime)
        self.trace, self.traced = folder / "trace", folder / "traced"
        strace = ["strace", "-fqqy", "-s0", "--seccomp-bpf", f"--trace={CALLS}", "-o", self.trace]
        self.traced.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [*strace, runtime]))} "$@"\n')
        self.traced.chmod(0o700)
        self.chance, self.sessions, self.number = chance, [], 0
        self.whole, self.prompts, self.notes, self.tally = set(), set(), set(), Counter()

    def text(self, form):
        self.number += 1
        return form.format(f"zebra{self.number:03}".translate(LETTERS))

    def session(self):
        if not self.sessions or self.chance.randrange(4) == 0:
            self.sessions.append(self.stick.session(self.chance.choice(("claude-code", "codex"))))
        return self.chance.choice(self.sessions[-2:])

    def prompt(self):
        self.prompts.add(text := self.text("Why is {} slow on the settings page?"))
        self.session().prompt(text)

    def remember(self):
        self.notes.add(text := self.text("Staging has a host called {}."))
        self.stick.run("remember", text)

    def sync(self):
        self.stick.sync()
        self.laptop.sync()
        for path, (_, data) in files_of(self.laptop).items():
            if path.relative_to(self.laptop.data).parts[0] in ("journal", "pages"):
                assert data and b"\0" not in data, f"{path} arrived blank"
                assert path.parent.name != "sessions" or is_sealed(data), f"{path} arrived cut"
                assert ".conflict-" not in path.name, f"damage made {path}"

    def operate(self):
        operations = {
            self.prompt: 30,
            lambda: self.session().reply(self.text("It waits for {}.")): 20,
            lambda: self.session().shell(self.text("make {}")): 10,
            lambda: self.session().end(): 15,
            lambda: self.stick.session("codex").start(): 10,
            lambda: self.stick.run("maintain"): 8,
            self.remember: 3,
            self.sync: 4,
        }
        [operation] = self.chance.choices([*operations], [*operations.values()])
        self.stick.program = self.traced
        operation()
        self.stick.program = self.laptop.program

    def cut_power(self):
        before = files_of(self.stick)
        self.operate()
        synced = synced_files(self.trace.read_text())
        for path, (inode, data) in sorted(files_of(self.stick).items()):
            old_inode, old = before.get(path, (None, b""))
            start = len(os.path.commonprefix([old, data])) if inode == old_inode else 0
            if start < len(data) and str(path) not in synced and self.chance.randrange(2):
                path.chmod(0o600)  # git's objects are read-only
                path.write_bytes(left := torn(data, start, self.chance))
                self.tally["files"] += left != data
        self.check_logs(self.stick)

    def check_logs(self, machine):
        now = {*stored(machine.data / "journal")}
        assert not (lost := self.whole - now), f"{machine.folder} lost {lost}"
        self.whole |= now

    def hidden(self, machine):
        """The whole prompts that no listed session's page shows, and the missing memories."""
        listed = [entry["page"] for entry in machine.json("sessions")]
        pages = (data for name, data in machine.pages().items() if name in listed)
        shown = b"".join(filter(is_sealed, pages))
        prompts = {prompt for prompt in self.prompts & self.whole if prompt.encode() not in shown}
        return prompts | self.notes - {memory["text"] for memory in machine.json("memories")}

    def damage(self, *flags):
        report = self.stick.json("doctor", *flags, check=False, program=self.stick.program)
        return [finding for finding in report["findings"] if finding["check"] == "damage"]

    def finish(self):
        """Damage that leaves no sign may wait for `doctor`, which must then see it."""
        self.sync()
        if hidden := self.hidden(self.stick):
            assert self.damage(), f"doctor sees nothing, though {self.stick.folder} hides {hidden}"
            assert not self.damage("--fix"), f"doctor leaves damage in {self.stick.folder}"
            assert not (hidden := self.hidden(self.stick)), f"{self.stick.folder} hides {hidden}"
            self.tally["doctor"] += 1
            self.sync()
        self.check_logs(self.stick)
        self.check_logs(self.laptop)
        assert not (hidden := self.hidden(self.laptop)), f"{self.laptop.folder} hides {hidden}"


def cut_power(world, cuts, chance):
    assert shutil.which("strace"), "the power cuts need strace; install it"
    tally, stores = Counter(), cuts // CUTS_PER_STORE
    for number in range(stores):
        stick = Stick(folder := world.folder / f"store{number}", world.program, chance)
        for _ in range(CUTS_PER_STORE):
            stick.cut_power()
        stick.finish()
        tally += stick.tally
        shutil.rmtree(folder)
    return (
        f"{cuts:,} power cuts tore {tally['files']:,} files;"
        f" {tally['doctor']} of {stores} stores needed doctor --fix"
    )
