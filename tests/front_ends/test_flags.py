"""A flag does what it says or is refused, and a read neither waits nor writes."""

import json
import shutil

import pytest

from tests.support.harness import WINDOWS, World, snapshot
from tests.support.remembering import remember, say

FACT = "The cache is Redis."


@pytest.fixture(scope="module")
def shop(tmp_path_factory, runtime):
    world = World(tmp_path_factory.mktemp("flags").resolve(), runtime)
    say(world, "Fix the cart total.")
    say(world, "Fix the tax. Never round twice. Then commit.")
    remember(world, FACT)
    remember(world, "Never push to main.")
    world.run("write-page", "--path", "plan.md", "--body", "Ship it.")
    world.run("memory", "store", "style", "REST")
    world.run("maintain")
    return world


def stored(world):
    return snapshot(world.data / "journal") | snapshot(world.data / "pages")


@pytest.mark.parametrize(
    "command",
    [
        "forget --text Redis",
        "forget Redis --confirm",
        "forget Redis --global --project shop",
        "remember Text --global --workspace acme",
        "remember Text --rule --fact",
        "rules --target AGENTS.md",
        "search cart --all-projects --project shop",
        "stats --all-projects --workspace acme",
        "log --all --project shop",
        "handoff --list --full",
        "read-page cart --path plan.md",
        "suggestions list 0123abcd",
        "projects list shop",
        "bridge status --apply",
        "import sessions somewhere",
        "install-instructions --print --apply",
        "uninstall --only hooks --target AGENTS.md",
    ],
)
def test_an_argument_that_would_do_nothing_is_refused(shop, command):
    before = stored(shop)
    done = shop.run(*command.split(), check=False)
    assert done.returncode and done.stderr, done.stdout
    assert stored(shop) == before


def test_a_session_is_named_once(shop):
    one, other = (session["id"] for session in shop.json("sessions"))
    assert shop.run("session", "restore", one, "-s", other, check=False).returncode


def test_with_json_every_mode_prints_json_and_nothing_else(shop, world):
    shutil.copytree(shop.data, world.data)
    world.project = shop.project
    task, other = (session["id"] for session in world.json("sessions"))
    [suggestion] = world.json("suggestions")
    unreadable = {}
    for command in (
        *("rules --write", "rules --write", "rules --write --target CLAUDE.md"),
        *("memory export values.json", "handoff --export -", "handoff --export task.md"),
        *("handoff --import task.md", f"handoff --use {task}", f"session restore {task} --use"),
        *("consolidate --dry-run", "forget-sweep --dry-run", "redact --dry-run"),
        *("redact --confirm", "import sessions --dry-run", "bridge sync", "bridge sync --apply"),
        *("bridge import --dry-run", f"suggestions accept {suggestion['id']}", "why nothing.py"),
        *("projects rename shop store", "projects undo", f"session erase {other} --confirm"),
        "forget Redis --purge --confirm",
    ):
        printed = world.run(*command.split(), "--json").stdout
        try:
            json.loads(printed)
        except ValueError:
            unreadable[command] = printed
    assert unreadable == {}


@pytest.mark.parametrize(
    ("moment", "is_good"),
    [
        *((text, True) for text in ("2026-1-5 10:00", "2026-1-5")),
        *((text, False) for text in ("2026-2-30", "2026-1-5 25:00", "2026-13", "0000-1-1")),
    ],
)
def test_a_date_is_understood_or_named_as_bad(shop, moment, is_good):
    done = shop.run("log", "--since", moment, check=False)
    assert "cart total" in done.stdout if is_good else moment in done.stderr


def test_a_date_at_the_end_of_the_calendar_is_no_crash(shop):
    for moment in ("9999-12-31", "0001-1-1 0:00", "99999999999 days ago"):
        done = shop.run("search", "cart", "--until", moment, check=False)
        assert done.returncode == 0 or moment in done.stderr


def test_a_repeated_read_in_mid_turn_writes_nothing(world):
    remember(world, FACT)
    world.session().prompt("Fix the cart total.")
    reads = (("search", "cart"), ("log",), ("memories",), ("sessions",), ("why", "cart.py"))
    states = []
    for _ in range(2):
        for read in reads:
            world.run(*read)
        states.append({p: data for p, data in snapshot(world.data).items() if "-shm" not in p.name})
    assert [path for path in states[1] if states[1][path] != states[0].get(path)] == []


@pytest.mark.skipif(WINDOWS, reason="takes the lock with flock")
def test_reads_answer_while_upkeep_holds_its_lock(world):
    import fcntl

    remember(world, FACT)
    (session := world.session()).prompt("Fix the cart total.")
    [hit] = world.json("search", "cart")
    session.prompt("Now round it.")
    world.run("log")
    [lock] = world.data.rglob("indexing.lock")
    with lock.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Now round it." in world.run("read-page", hit["path"]).stdout
        for read in (("search", "Redis"), ("memories",), ("read-page", "Redis")):
            assert FACT in world.run(*read).stdout
        for read in ("log", "sessions", "rules", "suggestions", "status", "stats", "lint"):
            assert world.json(read) is not None


def test_a_project_that_has_gained_a_remote_can_be_purged(world):
    (world.project / ".git" / "description").write_bytes(b"Unnamed repository\n")
    say(world, "Plan the walrus merger.")
    remote = b'[remote "origin"]\n\turl = https://example.com/acme/shop.git\n'
    (world.project / ".git" / "config").write_bytes(remote)
    assert len(world.json("sessions")) == 1
    world.run("purge-project", "--confirm")
    assert world.json("sessions") == [] and b"walrus" not in world.stored_bytes()
