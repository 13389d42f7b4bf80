"""Backups: what they hold, what a restore refuses, and what a kill leaves."""

import io
import json
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest

from tests.support.harness import ROOT, World, snapshot
from tests.support.serving import Server, rpc

RUST_FILES = ("config.toml", "wiki/page.md", "db/memory.sqlite")
# Runs a restore that dies, with no clean-up, just before its Nth rename, or before it tidies up.
DIES = """
import itertools, os, sys, ai_memory
steps = itertools.count(1)
def watch(event, arguments):
    is_step = event == "os.rename" or (event == "os.remove" and str(arguments[0]).endswith("seed"))
    if is_step and next(steps) == int(sys.argv[1]):
        os._exit(9)
sys.addaudithook(watch)
sys.exit(ai_memory.main(sys.argv[2:]))
"""


def run(world, *arguments, **options):
    return world.run(*arguments, **options)


def back_up(world, *flags):
    return Path(json.loads(run(world, "backup", "--json", *flags).stdout)["path"])


def contents(archive):
    with tarfile.open(archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def stored(folder):
    files = (file for name in ("journal", "pages") for file in (folder / name).rglob("*"))
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in files if f.is_file()}


@pytest.fixture
def archive(world):
    world.session().prompt("Fix the cart total, and never use floats.")
    run(world, "write-page", "--path", "税/notes.md", "--body", "Amounts are pennies.")
    (world.data / "settings.toml").write_text("[handoff]\nbudget = 4000\n")
    for name in RUST_FILES:
        (world.data / name).parent.mkdir(exist_ok=True)
        (world.data / name).write_text("theirs")
    return back_up(world)


def test_a_backup_restores_on_another_machine(world, archive):
    assert archive.parent == world.data / "backups"
    assert (archive.parent / ".gitignore").read_text() == "*\n"
    tops = {name.partition("/")[0] for name in contents(archive)}
    assert tops == {"journal", "pages", "settings.toml", "ai-memory-backup.json"}
    other = World(world.folder / "other", world.program)
    run(other, "restore", "-i", archive)
    assert stored(other.data) == stored(world.data)
    assert "4000" in (other.data / "settings.toml").read_text()
    assert "floats" in other.handoff(cwd=world.project)
    assert "notes.md" in run(other, "search", "pennies", cwd=world.project).stdout


def test_a_restore_needs_force_keeps_what_it_replaces_and_starts_new_logs(world, archive):
    then, session = stored(world.data), world.session()
    session.prompt("Rename the invoice module.")
    muted = world.session(transcript_path=str(world.home / "t"), env={"AI_MEMORY_PERSIST": "off"})
    muted.prompt("Off the record.")
    assert "invoice" in run(world, "search", "invoice").stdout
    assert "--force" in run(world, "restore", "--from", archive, check=False).stderr
    with Server(world):
        assert "stop it" in run(world, "restore", "-i", archive, "--force", check=False).stderr
    later = stored(world.data)  # only now, since a server writes the pages that are due
    assert b"invoice" in b"".join(later.values())
    run(world, "restore", "--from", archive, "--force")
    [kept] = world.data.glob("backups/replaced-*")
    marks = {name: data for name, data in later.items() if name.startswith("journal/.private/")}
    assert marks and stored(world.data) == then | marks and stored(kept) == later
    assert [(world.data / name).read_text() for name in RUST_FILES] == ["theirs"] * 3
    assert [*world.data.glob("local/sessions/*.json")] == []
    muted.env = None
    muted.prompt("Still off the record.")
    assert b"off the record" not in world.stored_bytes().lower()
    assert "Nothing matches" in run(world, "search", "invoice").stdout
    session.prompt("Rename the coupon module too.")
    assert stored(world.data).items() >= then.items()
    assert "coupon" in world.handoff()


def test_a_damaged_or_foreign_archive_replaces_nothing(world, archive):
    def packed(files, link=False):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                if link and not data:
                    member.type, member.linkname = tarfile.SYMTYPE, str(world.home)
                tar.addfile(member, io.BytesIO(data))
        return buffer.getvalue()

    def with_listed(name, link=False):
        manifest = json.loads(files["ai-memory-backup.json"])
        manifest["files"][name] = sha256(b"").hexdigest()
        return packed(
            files | {name: b"", "ai-memory-backup.json": json.dumps(manifest).encode()}, link
        )

    whole, files = archive.read_bytes(), contents(archive)
    bad = [b"text", whole[: len(whole) // 2], whole[:-4], packed({})]
    bad += [packed(files | {"settings.toml": b"changed"}), with_listed("pages/link", link=True)]
    bad += map(with_listed, ("pages/../../../out", str(world.folder / "out"), "wiki/page.md"))
    file = world.folder / "bad.tar.gz"
    file.touch()
    run(world, "restore", "-i", file, "--force", check=False)  # makes its lock files
    before = snapshot(world.data)
    for data in bad:
        file.write_bytes(data)
        done = run(world, "restore", "-i", file, "--force", check=False)
        assert done.returncode == 1 and "Nothing was replaced" in done.stderr
        assert snapshot(world.data) == before and not (world.folder / "out").exists()


def test_a_restore_that_is_killed_at_any_step_is_finished_or_never_began(world, archive):
    then, outcomes = stored(world.data), []
    for step in range(1, 30):
        (world.data / "pages" / "later.md").write_text(f"Before step {step}")
        later = stored(world.data)
        command = [sys.executable, "-c", DIES, str(step), "restore", "-i", archive, "--force"]
        environment = world.env | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        status = subprocess.run(command, env=environment, capture_output=True).returncode
        run(world, "memory", "list")
        outcomes.append(stored(world.data) == then)
        assert outcomes[-1] or stored(world.data) == later
        everywhere = [file.read_text() for file in world.data.rglob("later.md")]
        assert f"Before step {step}" in everywhere
        if status != 9:
            break
    assert status == 0 and not outcomes[0] and sum(outcomes) > 6


@pytest.mark.frozen
def test_a_backup_is_consistent_while_hooks_run(world, archive):
    with ThreadPoolExecutor(1) as pool:
        hooks = [pool.submit(world.session().prompt, f"Fix bug {n}.") for n in range(40)]
        archives = [back_up(world, "-o", world.folder / f"{n}.tar.gz") for n in range(2)]
    assert [hook.exception() for hook in hooks] == [None] * 40
    for files in map(contents, archives):
        logs = {Path(n).stem: data for n, data in files.items() if n.endswith(".jsonl")}
        entries = [json.loads(line) for data in logs.values() for line in data.splitlines()]
        cards = [entry["card"] for entry in entries if entry["kind"] == "card"]
        assert cards and all(card["title"].encode() in logs[card["session"]] for card in cards)


def test_a_backup_never_overwrites_the_store_and_over_mcp_stays_in_its_folder(world, archive):
    assert run(world, "backup", "--to", world.data / "config.toml", check=False).returncode == 1
    refused = ["../config.toml", "../../out", str(world.folder / "out"), archive.name, "a\0"]
    calls = (
        json.dumps(rpc("tools/call", name="memory_backup", arguments={"path": path}))
        for path in ("", "daily/monday.tar.gz", *refused)
    )
    replies = run(world, "mcp", stdin="\n".join(calls).encode(), cwd=world.home).stdout.splitlines()
    assert [json.loads(r)["result"]["isError"] for r in replies] == [False] * 2 + [True] * 5
    assert contents(world.data / "backups/daily/monday.tar.gz").keys() == contents(archive).keys()
    assert (world.data / "config.toml").read_text() == "theirs"
    assert not (world.folder / "out").exists()


def test_a_restore_does_not_bring_purged_text_back(world, archive):
    run(world, "forget", "--purge", "--confirm", "--text", "Amounts are pennies")
    run(world, "restore", "-i", archive, "--force")
    run(world, "memory", "store", "money", "Amounts are pennies")
    assert "pages" in str(stored(world.data)) and b"are pennies" not in b"".join(
        stored(world.data).values()
    )
