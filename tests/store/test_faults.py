"""A full disk, a read-only or damaged store, a wrong clock: hooks carry on, commands say why.

test_hook.py has the faults that concern hooks alone, and ci/torture/run.py has crowds and kills.
"""

import ctypes
import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from ai_memory import Store, Wiki, exclusively
from tests.support.harness import WINDOWS, assert_fits_a_hook, snapshot, without_notice
from tests.support.remembering import memories, page_of, remember, say, texts, write_memories
from tests.support.serving import Server
from tests.support.system_tools import need, output_of
from tests.support.transcript_builders import Claude

GOAL, LATER, FACT = "Fix the cart total.", "Rename the coupon module.", "The cache is Redis."
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX limits and modes")


@pytest.fixture
def used(world):
    """A store with a session, a page, a memory, a value and an index."""
    say(world, GOAL)
    world.run("write-page", "--path", "notes.md", "--body", "Amounts are pennies.")
    world.run("memory", "store", "style", "REST")
    remember(world, FACT)
    return world


def hook(world, event, session_id="one", **options):
    payload = {"session_id": session_id, "cwd": str(world.project), "prompt": LATER}
    arguments = ("hook", "--event", event, "--agent", "codex")
    stdin = json.dumps(payload).encode()
    return world.run(*arguments, stdin=stdin, **options)


def failure(world, *arguments, **options):
    done = world.run(*arguments, check=False, **options)
    assert done.returncode == 1, (arguments, done.stdout, done.stderr)
    return done.stderr


def found(world, word):
    return [hit["path"] for hit in world.json("search", word)]


# A full disk, and a read-only store


def room_for(size):
    """No file may grow past this size, so that a write fails partway."""
    import resource

    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


@posix_only
def test_an_event_that_only_half_fits_costs_only_itself(world):
    world.session("codex", session_id="one").prompt(GOAL)
    [log] = world.data.glob("journal/*/*/codex-one.jsonl")
    done = hook(world, "user-prompt-submit", **room_for(log.stat().st_size + 30))
    assert without_notice(done.stdout) == "{}\n" and "too large" in done.stderr
    assert not log.read_bytes().endswith(b"\n")
    world.session("codex", session_id="one").prompt("Keep the invoice format.")
    handoff = world.handoff("claude-code")
    assert GOAL in handoff and "Keep the invoice format." in handoff


@posix_only
def test_a_write_that_fails_partway_names_the_cause_and_replaces_nothing(used):
    settings = used.home / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_text('{"model": "theirs"}')
    used.run("init")
    [page] = used.data.glob("pages/*/notes.md")
    before = settings.read_bytes(), page.read_bytes()
    for command in (
        ("install-hooks", "--agent", "claude-code", "--apply"),
        ("write-page", "--path", "notes.md", "--body", "Pounds. " * 100),
        ("memory", "store", "style", "GraphQL " * 100),
        ("backup", "--to", used.folder / "out.tar.gz"),
    ):
        assert "File too large" in failure(used, *command, **room_for(400)), command
    assert (settings.read_bytes(), page.read_bytes()) == before
    assert used.run("memory", "get", "style").stdout.strip() == "REST"
    assert [*used.folder.rglob("*.ai-memory-tmp"), *used.folder.glob("out.tar.gz")] == []


@pytest.fixture
def small_disk(world):
    need(sys.platform == "linux" and os.geteuid() == 0, "root, to mount a tmpfs")
    world.data.mkdir()
    output_of("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", world.data)
    yield
    output_of("umount", world.data)


@pytest.mark.system
def test_a_disk_that_is_really_full_is_named_and_needs_only_room(small_disk, used):
    used.run("backup", "--to", archive := used.folder / "backup.tar.gz")
    say(used, "Drop the invoice table.")
    (used.data / "film.mkv").write_bytes(bytes(shutil.disk_usage(used.data).free))
    for event in ("session-start", "user-prompt-submit"):
        done = hook(used, event)
        assert "No space left" in json.loads(done.stdout)["systemMessage"]
        assert "No space left" in done.stderr
    for command in (("maintain",), ("remember", "Tabs."), ("search", "invoice")):
        complaint = failure(used, *command)
        assert "No space left" in complaint or "disk is full" in complaint, command
    assert "No space left" in failure(used, "restore", "--from", archive, "--force")
    (used.data / "film.mkv").unlink()
    assert "invoice" in used.handoff()
    assert len(found(used, "invoice")) == 1 and texts(used) == [FACT]


@pytest.mark.system
def test_a_read_only_mount_is_named_and_its_handoff_can_be_read(small_disk, used):
    output_of("mount", "-o", "remount,ro", used.data)
    done = hook(used, "session-start")
    assert "Read-only file system" in json.loads(done.stdout)["systemMessage"]
    assert "Read-only file system" in done.stderr
    for command in (("maintain",), ("remember", "Tabs.")):
        assert "Read-only file system" in failure(used, *command)
    assert "Amounts are pennies." in used.run("search", "pennies").stdout
    assert GOAL in used.run("handoff").stdout


def obey_file_modes():
    """Root ignores modes unless it gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0 and sys.platform == "linux":
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP


@posix_only
def test_commands_name_a_store_that_they_may_not_write(used):
    for path in (used.data, *used.data.rglob("*")):
        path.chmod(0o500 if path.is_dir() else 0o400)
    if not hook(used, "user-prompt-submit", preexec_fn=obey_file_modes).stderr:
        pytest.skip("this user can write anywhere")
    for command in (("remember", "Tabs."), ("memory", "store", "a", "b")):
        complaint = failure(used, *command, preexec_fn=obey_file_modes)
        assert "Permission denied" in complaint and str(used.data) in complaint
    assert GOAL in used.run("handoff", preexec_fn=obey_file_modes).stdout
    assert "notes.md" in used.run("search", "pennies", preexec_fn=obey_file_modes).stdout


# Damage


def test_a_torn_line_in_any_log_costs_only_itself(used):
    used.run("forget", "--purge", "--confirm", "--text", "the zanzibar acquisition")
    logs = [*used.data.glob("journal/**/*.jsonl")]
    assert {log.stem for log in logs} > {"ledger", "wiki", "memory", "values"}
    for log in logs:
        log.write_bytes(log.read_bytes() + log.read_bytes()[:40])
    used.run("memory", "store", "port", "8080")
    say(used, f"{LATER} It is for the zanzibar acquisition.")
    assert {entry["key"] for entry in used.json("memory", "list")} == {"style", "port"}
    assert len(used.json("sessions")) == 2 and texts(used) == [FACT]
    assert LATER in used.handoff() and b"zanzibar" not in used.stored_bytes()


@pytest.mark.parametrize("first_hook", [None, "session-start"])
def test_a_session_is_handed_over_though_its_prompts_hook_died_halfway(world, first_hook):
    """The event was appended, and then neither the ledger nor the session's state was written."""
    say(world, LATER)
    agent = Claude(world)
    if first_hook:
        agent.hooks.start()
    before = snapshot(world.data)
    agent.hooks.prompt(GOAL)
    for path in (*world.data.glob("local/sessions/*"), *world.data.rglob("ledger.jsonl")):
        path.write_bytes(before.get(path, b""))
    agent.prompt(GOAL)
    agent.hooks.reply("Fixed.")
    assert GOAL in world.handoff()
    assert world.texts("prompt").count(GOAL) == 1


def test_a_consolidation_that_died_between_two_pages_is_finished_by_the_next(world):
    superseded = ("The runtime is Node 18.", "The runtime is now Node 20.")
    merged = ("Never use floats for money.", "Please don't use floats for money")
    folder = write_memories(world, *superseded, *merged, FACT, "The cache is Memcached.")
    rule = folder / "m0.md"
    rule.write_bytes(rule.read_bytes().replace(b"date:", b"rule: true\ndate:"))
    before = snapshot(folder)
    world.run("consolidate")
    after = snapshot(folder)
    [revision] = (e for e in world.events("revision") if e["report"]["job"] == "consolidate")
    in_order = [folder.parent / path for _, path, _ in revision["pages"]]
    for written in range(1, len(in_order)):
        for path in in_order[written:]:
            path.write_bytes(before[path])
        world.run("consolidate")
        assert snapshot(folder) == after


def test_an_index_that_is_deleted_or_overwritten_under_a_server_is_made_again(used):
    index = used.data / "local" / "index.sqlite"
    with Server(used) as server:
        damages = [lambda: index.write_bytes(b"not a database" * 99), index.unlink]
        for damage in damages[: 1 if WINDOWS else 2]:  # Windows can't delete a file in use
            assert "notes.md" in str(server.api("search", q="pennies"))
            damage()
            assert "notes.md" in str(server.api("search", q="pennies"))


def test_a_server_never_answers_from_a_half_built_index(used):
    with Server(used) as server:
        assert "notes.md" in str(server.api("search", q="pennies"))
        store = Store(str(used.data))
        with exclusively(store, "indexing"), Wiki(store).index() as index:
            index.clear()  # as `reindex` does first
        assert "notes.md" in str(server.api("search", q="pennies"))


def test_damage_to_any_part_of_the_index_is_mended_unasked(used):
    index = used.data / "local" / "index.sqlite"
    assert texts(used) == [FACT]
    with closing(sqlite3.connect(index)) as db, db:
        db.execute("UPDATE pages SET memory = x'c1' WHERE memory NOT NULL")
    assert texts(used) == [FACT]
    with closing(sqlite3.connect(index)) as db:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'links'"
        [(page,)], [(size,)] = db.execute(query).fetchall(), db.execute("PRAGMA page_size")
    with index.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    shutil.rmtree(used.data / "local" / "shelves")
    used.run("maintain")
    assert FACT in used.handoff()


def test_all_of_local_can_be_deleted(used):
    shutil.rmtree(used.data / "local")
    assert found(used, "pennies") == ["notes.md"]
    handoff = used.handoff()
    assert GOAL in handoff and FACT in handoff


def test_broken_pages_are_named_and_cost_no_other(used):
    folder = page_of(used, memories(used)[0]).parent
    [session_page] = used.data.glob("pages/*/sessions/*.md")
    broken = {
        folder / "binary.md": bytes(range(256)),
        folder / "yaml.md": b"---\nuses: [\n---\nDeploys are on Mondays.",
        session_page: session_page.read_bytes()[:60] + b"\xff" * 60,
    }
    for path, data in broken.items():
        path.write_bytes(data)
    used.run("maintain")
    used.run("consolidate")
    handoff = used.handoff()
    assert GOAL in handoff and FACT in handoff
    named = {finding["path"] for finding in used.json("lint") if finding["kind"] == "unreadable"}
    assert named == {f"{path.parent.name}/{path.name}" for path in broken}
    assert {path: path.read_bytes() for path in broken} == broken


@pytest.mark.parametrize("content", [b"[handoff\n", b"\xff\x00\x80"], ids=["syntax", "binary"])
def test_broken_settings_cost_no_event_handoff_or_page(used, content):
    (used.data / "settings.toml").write_bytes(content)
    done = hook(used, "session-start")
    assert GOAL in done.stdout and "settings.toml" in done.stderr
    hook(used, "user-prompt-submit")
    assert "settings.toml" in failure(used, "maintain")
    assert len(found(used, "coupon")) == 1


# A clock set back


def set_clock_back(world, days=30):
    """All that is stored then lies in the future."""
    world.pass_time(days=-days)
    for path in world.data.rglob("*.md"):
        os.utime(path, (time.time() + days * 86400,) * 2)


def test_after_the_clock_is_set_back_a_session_keeps_its_order_and_is_delivered_once(world):
    source, receiver = world.session(), world.session("codex")
    source.prompt(GOAL)
    assert GOAL in receiver.start()
    receiver.prompt("Go on with the cart.")
    set_clock_back(world)
    source.prompt(LATER)
    source.end()
    times = [event["at"] for event in world.events("prompt") if event["text"] in (GOAL, LATER)]
    assert times == sorted(times)
    assert LATER in world.handoff()
    assert LATER not in world.handoff()


def test_after_the_clock_is_set_back_memories_can_still_be_changed(used):
    set_clock_back(used)
    used.run("forget", "Redis")
    assert texts(used) == []
    used.run("undo")
    assert texts(used) == [FACT]


def test_after_the_clock_is_set_back_a_purge_takes_all_and_the_project_records_again(used):
    set_clock_back(used)
    used.run("purge-project", "--project", "shop", "--confirm")
    assert [word for word in (b"cart", b"pennies", b"Redis") if word in used.stored_bytes()] == []
    say(used, LATER)
    assert len(found(used, "coupon")) == 1
    assert used.texts("prompt") == [LATER] and LATER in used.handoff()


# A newer format


@pytest.fixture
def newer(used):
    used.run("backup", "--to", used.folder / "backup.tar.gz")
    (used.data / "journal" / "FORMAT").write_bytes(b"2\n")
    return used


def test_hooks_leave_every_byte_of_a_newer_store(newer):
    (newer.project / ".ai-memory.toml").write_bytes(b'project = "shop"\n')  # hooks cache these
    before = snapshot(newer.data)
    for event in ("session-start", "user-prompt-submit", "stop", "session-end"):
        done = hook(newer, event, env={"AI_MEMORY_BACKGROUND": None})
        assert without_notice(done.stdout) == "{}\n" and "newer ai-memory" in done.stderr
    assert newer.run("hook", stdin=b"not JSON").stdout == "{}\n"
    assert snapshot(newer.data) == before


def test_commands_refuse_a_newer_store_and_leave_every_byte(newer):
    (staged := newer.data / "local" / "restoring" / "pages").mkdir(parents=True)
    (staged / "theirs.md").write_bytes(b"The newer program was killed in a restore.")
    before = snapshot(newer.data)
    for command in (
        *(("init",), ("maintain",), ("mcp",), ("search", "pennies"), ("remember", "Tabs.")),
        ("restore", "--from", newer.folder / "backup.tar.gz", "--force"),
    ):
        assert "has format 2" in failure(newer, *command), command
    assert "has format 2" in newer.run("doctor", check=False).stdout
    assert snapshot(newer.data) == before


# What is derived from the journal never costs a hook its reply, and never outlives its source


def work_on_totals(world):
    session = world.session()
    session.prompt("Fix compute_total in CartTotal for Zanzibar")
    (world.project / "cart.py").touch()
    session.edit("cart.py")
    session.reply("Done.")
    session.end()
    world.run("maintain")


def test_notices_full_of_quotes_fit_beside_a_handoff(world):
    quoted = ' "a"' * 18
    say(world, *(f"From now on always quote {word}{quoted}." for word in ("keys", "ids", "urls")))
    world.run("maintain")
    payload = json.dumps({"session_id": "next", "cwd": str(world.project), "source": "startup"})
    hook = ("hook", "--event", "session-start", "--agent", "claude-code")
    printed = world.run(*hook, stdin=payload.encode()).stdout
    assert_fits_a_hook(printed)
    notice = json.loads(printed)["systemMessage"]
    assert "kept the rule" in notice
    assert len(json.dumps(notice, ensure_ascii=False)[1:-1].encode()) <= 500


def test_a_rule_that_a_restore_took_away_is_not_announced(world):
    remember(world, "The cache is Redis.")
    backup = world.json("backup")["path"]
    say(world, "From now on always use tabs.")
    world.run("maintain")
    assert [*world.data.glob("local/notices/*")]
    world.run("restore", "-i", backup, "--force")
    assert not [*world.data.glob("local/notices/*")]


def test_an_erased_session_leaves_a_front_page_that_was_edited(world):
    work_on_totals(world)
    [page] = world.data.glob("pages/*/_overview.md")
    assert b"Zanzibar" in page.read_bytes()
    page.write_bytes(page.read_bytes() + b"\nAsk Maria first.\n")
    world.run("session", "erase", world.json("sessions")[0]["id"], "--confirm")
    assert b"zanzibar" not in world.stored_bytes().lower()
    assert b"Ask Maria first." in page.read_bytes()


def test_rules_that_a_formatter_rewrote_are_neither_lost_nor_doubled(world):
    file = world.project / "AGENTS.md"
    items = "* Use tabs,\n  even in YAML.\n* Never use floats\n  for money.  \n"
    marks = "<!-- ai-memory:rules:{} -->\n"
    text = f"{marks.format('start')}## Rules\n\n{items}{marks.format('end')}"
    file.write_bytes(text.encode())
    rule = remember(world, "Never use floats for money.")
    world.run("rules", "--write")
    assert file.read_text("utf-8") == text
    world.run("forget", rule["id"])
    world.run("rules", "--write")
    assert file.read_text("utf-8") == text.replace("* Never use floats\n  for money.  \n", "")
