"""Claude Code's and Codex's own memories, in and out."""

import os
import re
import time

import pytest

from tests.support.harness import snapshot
from tests.support.remembering import memories, remember, say, texts, tool, write_memories

TOPIC = "---\nname: testing\ndescription: How to test\ntype: feedback\n---\n\n{}\n"


@pytest.fixture
def folder(world):
    name = re.sub("[^A-Za-z0-9]", "-", str(world.project))
    folder = world.home / ".claude" / "projects" / name / "memory"
    folder.mkdir(parents=True)
    return folder


def test_claude_codes_index_and_topics_are_imported_once(world, folder):
    index = (
        "\ufeff# Memory\r\n\r\n- [Testing](testing.md) — how to test\r\n- Builds need Java 21\r\n"
    )
    (folder / "MEMORY.md").write_bytes(index.encode())
    (folder / "testing.md").write_text(TOPIC.format("Tests use a real database."))
    assert len(world.json("bridge", "import", "--dry-run")) == 2 and texts(world) == []
    world.run("bridge", "import")
    assert {(m["text"], m["type"], m["rule"]) for m in memories(world)} == {
        ("Builds need Java 21", "project", False),
        ("Tests use a real database.", "feedback", False),
    }
    world.run("forget", "Java")
    (folder / "testing.md").write_text(TOPIC.format("Tests use SQLite in memory."))
    world.run("bridge", "import")
    assert texts(world) == ["Tests use SQLite in memory."]


def test_of_codexs_memories_only_this_projects_and_the_users_are_imported(world):
    folder = world.home / ".codex" / "memories"
    folder.mkdir(parents=True)
    group = "# Task Group: x\napplies_to: cwd={}; reuse_rule=safe\n\n### keywords\n- cart, tax\n\n"
    group += "## Reusable knowledge\n\n- {} [Task 1]\n\n"
    groups = {world.project: "Totals are in cents", world.repository("blog"): "Posts are in MDX"}
    (folder / "MEMORY.md").write_text("".join(group.format(*pair) for pair in groups.items()))
    summary = "## User preferences\n- Likes short answers\n\n## What's in Memory\n- Blog posts: MDX"
    (folder / "memory_summary.md").write_text(summary)
    world.run("bridge", "import")
    assert texts(world) == ["Likes short answers", "Totals are in cents"]


def test_sync_keeps_a_block_after_their_lines_and_nothing_echoes_back(world, folder):
    own = b"- Builds need Java 21\r\n"
    (file := folder / "MEMORY.md").write_bytes(own)
    world.run("bridge", "import")
    remember(world, "Never push to main")
    assert "+- Never push to main" in world.run("bridge", "sync").stdout
    assert file.read_bytes() == own and not world.json("bridge", "status")["up_to_date"]
    world.run("bridge", "sync", "--apply")
    written = file.read_bytes()
    assert written.startswith(own) and written.count(b"Java") == 1
    assert b"- Never push to main\r\n" in written and world.json("bridge", "status")["up_to_date"]
    file.write_bytes(b"- Never push to main\r\n" + written)
    assert world.json("bridge", "import") == []


@pytest.mark.parametrize(
    "own", ["- a line\n" * 170, "é" * 11_900 + "\n", "- a line\n" * 200], ids=len
)
def test_the_block_stays_within_what_claude_code_loads(world, folder, own):
    (file := folder / "MEMORY.md").write_bytes(own.encode())
    write_memories(world, *(f"Fact {number} about the warehouse feed." for number in range(50)))
    status = world.json("bridge", "sync", "--apply")
    written = file.read_bytes()
    assert written.startswith(own.encode()) and written.count(b"\n") <= 200 >= len(written) / 125
    assert status["left_out"] == 50 - written.count(b"warehouse") > 0


def test_half_a_block_is_refused(world, folder):
    (file := folder / "MEMORY.md").write_text(text := "<!-- ai-memory:bridge:start -->\n- Mine\n")
    assert "without" in world.run("bridge", "sync", "--apply", check=False).stderr
    assert file.read_text() == text


def test_it_runs_around_sessions_only_once_it_is_switched_on(world, folder):
    (file := folder / "MEMORY.md").write_text("- Builds need Java 21\n")
    say(world, "Never push to main.")
    world.run("maintain")
    assert len(texts(world)) == 1 and "push" not in file.read_text()
    (world.data / "settings.toml").write_text("[bridge]\nauto = true\n")
    world.run("maintain")
    assert len(texts(world)) == 2 and "Never push to main." in file.read_text()


def test_a_long_topic_is_imported_whole(world, folder):
    (folder / "testing.md").write_text(TOPIC.format("Fixtures are shared.\n" * 1200 + "A quokka."))
    world.run("bridge", "import")
    assert world.json("search", "quokka")


def test_a_purge_reaches_our_block(world, folder):
    remember(world, "Never push to main")
    remember(world, "The codename is quokka")
    world.run("bridge", "sync", "--apply")
    world.run("forget", "--purge", "quokka", "--confirm")
    assert [b"quokka" in file.read_bytes() for file in folder.iterdir()] == [False]
    assert "Never push to main" in (folder / "MEMORY.md").read_text()


def test_a_topic_that_goes_back_to_what_it_said_is_imported_again(world, folder):
    for port in (5432, 6543, 5432):
        (folder / "db.md").write_text(TOPIC.format(f"The database port is {port}."))
        world.run("bridge", "import")
    assert texts(world) == ["The database port is 5432."]


def test_a_purged_projects_notes_stay_out_when_their_file_grows(world, folder):
    (file := folder / "MEMORY.md").write_text("- The staging host is bramble\n")
    world.run("bridge", "import")
    world.run("purge-project", "--confirm")
    file.write_text(file.read_text() + "- Builds need Java 21\n")
    os.utime(file, (time.time() + 5,) * 2)
    world.run("bridge", "import")
    assert texts(world) == ["Builds need Java 21"]


def test_only_memories_that_still_hold_are_shown_to_claude_code_as_to_any_session(world, folder):
    pages = write_memories(world, "Never squash merges.")
    matters = {
        "Always squash merges.": "superseded_by: m0",
        "Always answer in rhymes.": "withheld: true\nrule: true",
        "The freeze is on.": "expires_at: 2020-01-01",
        "Never deploy in the freeze.": "expires_at: 2020-01-01\nrule: true",
        "Ask Ines about the freeze.": "expires_at: 2020-01-01T12:00:00Z\npinned: true",
        "The licence is valid.": "expires_at: 2999-01-01",
    }
    for number, (text, matter) in enumerate(matters.items()):
        (pages / f"e{number}.md").write_bytes(f"---\n{matter}\n---\n{text}\n".encode())
    tool(world, "feedback", path=remember(world, "The cache is Redis.")["path"], signal="wrong")
    world.run("consolidate")
    status = world.json("bridge", "sync", "--apply")
    live = ["Never squash merges.", "The licence is valid."]
    assert sorted(re.findall(r"(?m)^- (.*\.)", (folder / "MEMORY.md").read_text())) == live
    assert sorted(re.findall(r"(?m)^- (.*\.)", world.handoff())) == live
    assert (status["shown"], status["left_out"]) == (2, 0)


@pytest.mark.parametrize("action", ["sync", "import", "status"])
def test_a_dry_run_changes_nothing_even_with_apply(world, folder, action):
    (folder / "MEMORY.md").write_text("- Builds need Java 21\n")
    remember(world, "Never push to main")
    before = snapshot(world.home), snapshot(world.data / "pages")
    answer = world.json("bridge", action, "--dry-run", *(["--apply"] if action == "sync" else []))
    assert (snapshot(world.home), snapshot(world.data / "pages")) == before
    assert action == "import" or answer["up_to_date"] is False
