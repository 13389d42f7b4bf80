"""Session pages, pages that people write, and the commands that read them."""

import random
import re
import shutil
import time
import unicodedata

import portalocker
import pytest
import yaml

from tests.support.harness import WINDOWS, snapshot
from tests.support.remembering import call_tools, hits_for, memories, page_of, paths, remember, tool
from tests.support.serving import eventually

BACKGROUND = {"AI_MEMORY_BACKGROUND": None}
TOKEN = "ghp_" + "a1B2c3D4e5" * 4


def session_pages(world):
    return sorted(world.data.glob("pages/*/sessions/*.md"))


def parts_of(file):
    _, matter, body = file.read_text("utf-8").split("---\n", 2)
    return yaml.safe_load(matter), body


def write(world, path, body, *options):
    return world.run("write-page", "--path", path, "--body", "-", *options, stdin=body.encode())


def wiki_with(world, files):
    """The project's folder in the wiki, with these files put there by hand."""
    write(world, "home.md", "Welcome.")
    [folder] = world.data.glob("pages/shop-*")
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def found(world, query, *options, **where):
    return paths(world.json("search", query, *options, **where))


def worked(world, prompt="Fix the cart total.", **options):
    session = world.session(**options)
    session.prompt(prompt)
    session.reply("Rounding now happens once.")
    return session


def background_page(world, pattern):
    """Wait until the detached `maintain` has written this page and let go of the store."""
    deadline = time.monotonic() + 60
    while not (pages := [*world.data.glob(f"pages/*/sessions/{pattern}.md")]):
        assert time.monotonic() < deadline, "no page was written"
        time.sleep(0.05)
    with (world.data / "local" / "indexing.lock").open("r+b") as lock:
        assert eventually(lambda: takes(lock))
        portalocker.unlock(lock)
    return pages[0]


def takes(lock):
    try:
        portalocker.lock(lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.LockException:  # its own waiting misreads Wine's "busy"
        return False
    return True


def gain_remote(checkout):
    config = '[remote "origin"]\n\turl = git@example.com:acme/shop.git\n'
    (checkout / ".git" / "config").write_text(config, encoding="utf-8")


def test_a_session_becomes_a_readable_page_with_no_server_and_no_command(world):
    session = worked(world, 'Fix the cart: "total" is #wrong')
    session.edit("src/cart.py")
    session.env = BACKGROUND
    session.end()
    page = background_page(world, "*")
    fields, body = parts_of(page)
    assert page.parent.parent.name.startswith("shop-")
    assert re.match(r"\d{4}-\d\d-\d\d-claude-code-[0-9a-f]{8}\.md", page.name)
    assert fields["title"] == 'Fix the cart: "total" is #wrong'
    assert fields["agent"] == "claude-code"
    assert "Rounding now happens once." in body
    assert "src/cart.py" in body


def test_a_crashed_session_gets_its_page_and_the_next_one_links_to_it(world):
    crashed = world.session()
    crashed.prompt("Migrate the orders table.")
    crashed.shell("pytest", "E   KeyError: 'order_id'", status=1)
    heir = world.session("codex", env=BACKGROUND)
    heir.start()
    heir.prompt("Finish the migration.")
    heir.reply("It is finished.")
    second = background_page(world, "*-codex-*")
    first = background_page(world, "*-claude-code-*")
    assert "KeyError: 'order_id'" in parts_of(first)[1]
    assert f"[[{first.stem}]]" in parts_of(second)[1]
    newer, older = world.json("sessions")
    assert (newer["agent"], newer["handed_from"]) == ("codex", older["id"])
    assert older["page"] == f"sessions/{first.name}"
    assert found(world, "table") == [older["page"], newer["page"]]  # which has its title


def test_a_session_without_a_prompt_gets_no_page(world):
    session = world.session()
    session.start()
    session.end()
    assert world.json("sessions") == []
    assert session_pages(world) == []


def test_a_page_follows_its_session_and_is_otherwise_left_alone(world):
    session = worked(world)
    world.run("maintain")
    session.prompt("Now add coupons.")
    assert len(found(world, "coupons")) == 1
    [page] = session_pages(world)
    written = page.stat().st_mtime_ns
    shutil.rmtree(world.data / "local")
    assert len(found(world, "coupons")) == 1
    assert [p.stat().st_mtime_ns for p in session_pages(world)] == [written]


def test_any_first_prompt_gives_a_page_that_can_be_read_by_its_name(world):
    prompts = ["修复购物车的总价", "Why is sk-learn slow?", "Open ../../CON: <b>|*?"]
    for prompt in prompts:
        world.session().prompt(prompt)
    names = [session["page"] for session in reversed(world.json("sessions"))]
    assert all(re.fullmatch(r"sessions/[\d-]+claude-code-\w{8}\.md", name) for name in names)
    pages = call_tools(world, [("memory_read_page", {"path": name}) for name in names])
    assert [page if isinstance(page, str) else page["title"] for page in pages] == prompts


def test_what_was_said_makes_no_html_images_or_broken_links(world):
    session = world.session()
    session.prompt("Explain <img src=x> and [[ -f x ]] in `Vec<u8>`.")
    session.reply("See [the guide](docs/guide.md) and ![plot](plot.png).")
    assert world.json("lint") == []
    body = parts_of(*session_pages(world))[1]
    assert re.findall(r"(?<!\\)(?:<img|\[\[|!\[)", body) == []
    assert "`Vec<u8>`" in body


def test_an_edited_session_page_is_never_overwritten_and_new_work_is_still_found(world):
    session = worked(world)
    world.run("maintain")
    [page] = session_pages(world)
    page.write_bytes(edited := page.read_bytes() + b"\nAsk Marguerite.\n")
    session.end()
    shutil.rmtree(world.data / "local")
    assert found(world, "Marguerite") == [f"sessions/{page.name}"]
    assert session_pages(world) == [page]
    session.prompt("Now add coupons.")
    assert len(found(world, "coupons")) == 1
    assert page.read_bytes() == edited


def test_session_pages_that_were_removed_moved_or_rewritten_stay_so(world):
    for prompt in ("Add alpacas.", "Add badgers.", "Add camels."):
        world.session().prompt(prompt)
    world.run("maintain")
    removed, moved, rewritten = sorted(session_pages(world), key=lambda page: page.read_text())
    removed.unlink()
    moved.rename(moved.parent.parent / "kept.md")
    rewritten.write_bytes(b"Only dromedaries.")
    before = snapshot(world.data / "pages")
    shutil.rmtree(world.data / "local")
    assert "2 pages" in world.run("reindex").stdout
    assert found(world, "alpacas badgers") == ["kept.md"]
    after = snapshot(world.data / "pages")
    changed = {path.name for path, _ in before.items() ^ after.items()}
    assert changed == {"_overview.md"}  # whose links follow them


def test_pages_added_edited_and_removed_by_hand_are_picked_up(world):
    folder = wiki_with(world, {"a.md": "Otters.", "b.md": "Otters.", ".obsidian/c.md": "Otters."})
    assert sorted(found(world, "otters")) == ["a.md", "b.md"]
    (folder / "a.md").write_bytes(b"Only beavers.")
    (folder / "b.md").unlink()
    (folder / "My new page.md").write_bytes(b"Otters.")
    hits = hits_for(world, ["otters", "beavers"])
    assert [*map(paths, hits.values())] == [["My new page.md"], ["a.md"]]


@pytest.mark.frozen
def test_a_page_is_read_however_an_editor_saved_it(world):
    text = "---\ntitle: Café\n---\n\nOtters.\n"
    saved = {
        "bom.md": text.encode("utf-8-sig"),
        "crlf.md": text.replace("\n", "\r\n"),
        "cr.md": text.replace("\n", "\r"),
        "powershell.md": text.replace("\n", "\r\n").encode("utf-16"),
        "CAPITALS.MD": text.replace("title", "Title"),
    }
    wiki_with(world, saved)
    hits = {hit["path"]: (hit["title"], hit["snippet"]) for hit in world.json("search", "otters")}
    assert hits == dict.fromkeys(saved, ("Café", "Otters."))


def test_no_front_matter_keeps_a_page_from_being_found(world):
    odd = [
        *("title: [unclosed", "title: {a: b}\ntags: {a: b}\ndate: [1]", "date: 2024-13-45"),
        *('title: "\\ud83d"', 'title: "\\UFFFFFFFF"', "tags: &a [*a]", "- a list", "title: \0"),
    ]
    files = {f"{n}.md": f"---\n{matter}\n---\nOtters." for n, matter in enumerate(odd)}
    wiki_with(world, files)
    assert sorted(found(world, "otters")) == [*files]


def test_a_written_page_has_front_matter_and_reads_back(world):
    body = "# 認証: tokens\n\nSee [[home]].\n\n    indented code\n"
    write(world, "notes/auth", body, "--kind", "decision", "-t", "api", "-t", "no", "--pinned")
    fields, _ = parts_of(*world.data.glob("pages/shop-*/notes/auth.md"))
    wanted = {"title": "認証: tokens", "kind": "decision", "tags": ["api", "no"], "pinned": True}
    assert wanted.items() <= fields.items()
    assert (
        world.run("read-page", "--path", "notes/auth.md").stdout.splitlines() == body.splitlines()
    )
    assert world.json("read-page", "indented")["path"] == "notes/auth.md"


def test_replacing_or_deleting_a_page_archives_its_text(world):
    folder = wiki_with(world, {"plan.md": "Otters, by hand."})
    write(world, "plan.md", "Beavers.")
    world.run("delete-page", "--path", "plan.md")
    archived = [file.read_text("utf-8") for file in sorted(folder.glob(".archive/*/plan.md"))]
    assert [text.splitlines()[-1] for text in archived] == ["Otters, by hand.", "Beavers."]
    assert found(world, "otters beavers") == []
    done = world.run("read-page", "--path", "plan.md", check=False)
    assert done.returncode == 1
    assert "no page plan.md" in done.stderr


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b" \n", "some text"), (b"caf\xe9", "UTF-8"), (b"word " * 300_000, "1 MiB")],
    ids=["empty", "not UTF-8", "too long"],
)
def test_a_body_that_cannot_be_kept_is_refused(world, body, cause):
    done = world.run("write-page", "--path", "a.md", "--body", "-", stdin=body, check=False)
    assert done.returncode == 1
    assert cause in done.stderr
    assert [*world.data.rglob("*.md")] == []


def test_secrets_reach_no_page_name_or_index(world):
    world.session().prompt(f"{TOKEN} is the key to deploy with.")
    pages = [
        {"path": "a", "body": f"# Use {TOKEN}\npassword = hunter2hunter2", "tags": [TOKEN]},
        {"path": "b", "body": "<private>\n# Layoffs\n</private>\nPublic."},
        {"path": "c", "body": "Public.", "title": "password: hunter2hunter2"},
        {"path": TOKEN, "body": "Public."},
    ]
    *_, refusal = call_tools(world, [("memory_write_page", page) for page in pages])
    assert "secret" in refusal
    assert world.json("lint") == []
    stored = world.stored_bytes().decode("latin-1") + str([*world.data.rglob("*")])
    assert re.findall(f"(?i){TOKEN[4:24]}|hunter2|layoff", stored) == []


def test_different_names_never_share_a_file_on_any_file_system(world):
    chance = random.Random(5)
    pieces = [*'aAéÉßſsK\u212a:?*<|". ~%1', "e\u0301", "ss", "%41", "%3A", "con", "NUL"]

    def part():
        return "".join(chance.choices(pieces, k=chance.randint(1, 2)))

    drawn = (f"{part()}/" * chance.randint(0, 1) + f"{part()}.md" for _ in range(70))
    names = {name for name in drawn if not re.match(r"\.\.?/|\w:/", name)}
    names |= {"a.md", "A.md", "a.MD", "a.Md", "%41.md", "é.md", "e\u0301.md", "É.md", ".md"}
    names |= {"x/a.md", "X/a.md", "x./a.md", "x /a.md", "con.md", "a:b.md", ".archive/a.md"}
    bodies = {name: f"Otters {n}.\n" for n, name in enumerate(sorted(names))}
    calls = [("memory_write_page", {"path": name, "body": bodies[name]}) for name in bodies]
    calls += [("memory_read_page", {"path": name}) for name in bodies]
    *replies, listed = call_tools(world, [*calls, ("memory_recent", {"limit": 100})])
    assert [reply for reply in replies if isinstance(reply, str)] == []
    assert {page["path"]: page["body"] for page in replies[len(names) :]} == bodies
    assert {*paths(listed["hits"])} == names
    entries = [*world.data.glob("pages/*/**/*")]
    assert len({unicodedata.normalize("NFD", str(e)).casefold() for e in entries}) == len(entries)
    forbidden = re.compile(r'(?i)[<>:"|?*]|[. ]$|^(con|nul) *(\.|$)')
    assert [entry.name for entry in entries if forbidden.search(entry.name)] == []


def test_no_path_leaves_the_wiki(world):
    wiki_with(world, {})
    outside = world.data / "outside.md"
    outside.write_bytes(b"Not a page.")
    names = ["../../outside.md", "a/../../../outside.md", r"..\..\outside.md", str(outside)]
    names += [outside.as_posix(), "C:/outside.md", "//outside.md", "a/", "a\0.md"]
    tools = ("memory_write_page", "memory_read_page", "memory_delete_page")
    before = snapshot(world.data / "pages")
    replies = call_tools(world, [(t, {"path": n, "body": "x"}) for n in names for t in tools])
    assert [reply for reply in replies if "page name" not in reply] == []
    assert (snapshot(world.data / "pages"), outside.read_bytes()) == (before, b"Not a page.")
    write(world, "inside.md", "A page.", "--project", "../..")
    assert [p.parent.parent for p in world.folder.rglob("inside.md")] == [world.data / "pages"]


@pytest.mark.skipif(WINDOWS, reason="needs symbolic links")
def test_links_out_of_the_wiki_are_not_followed(world):
    folder = wiki_with(world, {})
    (world.home / "diary.md").write_bytes(b"Otters.")
    (folder / "out").symlink_to(world.home)
    (folder / "diary.md").symlink_to(world.home / "diary.md")
    tools = ("memory_write_page", "memory_read_page", "memory_delete_page")
    calls = [(t, {"path": n, "body": "x"}) for n in ("out/diary.md", "diary.md") for t in tools]
    *replies, search = call_tools(world, [*calls, ("memory_query", {"query": "otters"})])
    assert [reply for reply in replies if "out of the wiki" not in reply] == []
    assert search["hits"] == []
    assert snapshot(world.home) == {world.home / "diary.md": b"Otters."}


def test_a_damaged_index_is_made_again(world):
    folder = wiki_with(world, {f"{n}.md": f"Otters number{n}." for n in range(40)})
    world.run("reindex")
    index = world.data / "local" / "index.sqlite"
    whole = index.read_bytes()
    damaged = {
        "garbage": b"not a database" * 99,
        "cut short": whole[: len(whole) // 2],
        "zeroed": whole[:4096].ljust(len(whole), b"\0"),
        "bad stored terms": whole.replace(b"\x78\x9c", b"\0\0"),
    }
    for damage, data in damaged.items():
        index.write_bytes(data)
        (folder / "7.md").write_bytes(f"Beavers, {damage}.".encode())
        assert found(world, "beavers") == ["7.md"], damage


def test_lint_names_each_page_that_has_a_fault(world):
    fine = "[[home]] [[Home|start]] [[notes/b#top]] [b](notes/b.md) `[[code]]` ![[plot.png]]"
    files = {"a.md": fine, "notes/b.md": "# Twin\n[[nowhere]]", "twin.md": "# Twin\nAgain."}
    files |= {"bad.md": "---\ntitle: [\n---\nText.", "latin.md": b"caf\xe9", "empty.md": ""}
    files |= {"plot.png": "", "property.md": '---\nsee: ["[[home]]", "[[lost]]"]\n---\nText.'}
    wiki_with(world, files)
    assert {(finding["kind"], finding["path"]) for finding in world.json("lint")} == {
        ("broken_link", "notes/b.md"),
        ("broken_link", "property.md"),
        ("duplicate", "twin.md"),
        *(("unreadable", name) for name in ("bad.md", "latin.md")),
    }


def test_commands_act_on_this_folders_project_unless_another_is_named(world):
    blog = world.repository("blog")
    world.session(cwd=blog).prompt("Draft the launch post.")
    write(world, "plan.md", "For the shop.")
    write(world, "plan.md", "For the blog.", "--project", "Blog")
    assert world.json("read-page", "--path", "plan.md", cwd=blog)["body"] == "For the blog.\n"
    assert "Draft the launch post." in world.run("sessions", "--project", "blog").stdout
    world.run("delete-page", "--path", "plan.md", "--project", "blog")
    counts = {p["name"]: (p["sessions"], p["pages"]) for p in world.json("projects")}
    assert counts == {"blog": (1, 1), "shop": (0, 1)}
    done = world.run("lint", "--project", "blgo", check=False)
    assert done.returncode == 1
    assert "blog, shop" in done.stderr


def test_pages_follow_a_project_that_gains_a_remote_before_any_session(world):
    write(world, "plan.md", "Otters.")
    gain_remote(world.project)
    assert found(world, "otters") == ["plan.md"]


def test_pages_from_before_a_remote_are_found_from_a_clone_also_once_changed(world):
    world.session().prompt("Count the otters.")
    world.pass_time(minutes=2)  # before its page is written, since this moves no page's date
    folder = wiki_with(world, {"plan.md": "Nothing yet."})
    gain_remote(world.project)
    world.handoff()
    world.pass_time(minutes=1)
    (folder / "plan.md").write_bytes(b"Otters.")
    write(world, "home.md", "Otters.")
    clone = world.repository("clone", origin="https://example.com/acme/shop")
    names = sorted(path.partition("/")[0] for path in found(world, "otters", cwd=clone))
    assert names == ["home.md", "plan.md", "sessions"]
    assert [project["pages"] for project in world.json("projects")] == [3]


def test_a_link_with_a_folder_is_broken_unless_the_page_is_there(world):
    links = "[[z/index]] [[index]] [a](../a/index.md) [gone](nowhere/index.md)"
    wiki_with(world, {"a/index.md": "# A", "z/index.md": "# Z", "z/p.md": links})
    assert [f["detail"] for f in world.json("lint")] == ["no page is called nowhere/index.md"]


def test_a_comment_in_a_code_block_is_no_title(world):
    wiki_with(world, {"setup.md": "```sh\n# install deps\n```\n\n# Otter setup\n"})
    assert [hit["title"] for hit in world.json("search", "otter")] == ["Otter setup"]


def test_an_error_behind_a_pipe_can_be_found_after_it_is_fixed(world):
    session = world.session()
    session.prompt("Fix the cart.")
    session.shell("npm test 2>&1 | tail -20", "TypeError: zibble is not a function")
    session.shell("npm test", "9 passed")
    session.end()
    assert len(found(world, "zibble")) == 1


OWN_MATTER = """\
# Checked with the platform team.
Reviewer: Ines  # ask her first
reviewed: true
draft: false
priority: 3
weight: 0.5
ticket: '007'
due: 2027-01-31
successor:
note: ''
# Who is told.
owners:
  - ops
  - 42
limits: {Soft: 1, hard: null}
"""
STAGING = "The staging database listens on port 5433."


def assert_own_matter_is_kept(page):
    text, own = page.read_text("utf-8"), yaml.safe_load(OWN_MATTER)
    matter = text.split("---\n")[1]
    kept = {key: value for key, value in yaml.safe_load(matter).items() if key in own}
    assert repr(kept) == repr(own)  # which tells 1 from True, and has the order and letter case
    assert re.findall("# .*", matter) == re.findall("# .*", OWN_MATTER)
    keys = re.findall(r"(?m)^(\w+):", matter.lower())
    assert len(keys) == len(set(keys))


def annotated(world, text, matter=OWN_MATTER):
    """A memory's page, with front matter added by hand."""
    page = page_of(world, remember(world, text))
    page.write_bytes(page.read_bytes().replace(b"\nid:", f"\n{matter}id:".encode(), 1))
    world.run("maintain")
    return page


def test_consolidation_keeps_the_front_matter_that_a_person_wrote(world):
    statements = {
        STAGING: None,
        "The freeze starts tomorrow.": None,
        "Never use floats for money.": None,
        "Always squash merges.": "Never squash merges.",
        "The cache is Redis.": "The cache is Memcached.",
    }
    pages = [annotated(world, text) for text in statements]
    for text in filter(None, statements.values()):
        remember(world, text)
    (pages[2].parent / "twin.md").write_bytes(b"Never use floats for money.\n")
    world.run("maintain")
    assert STAGING in world.session().prompt("I can't reach the staging database")
    done = {change["kind"] for change in world.json("consolidate")["changes"]}
    assert done == {"counted", "merged", "flagged"}
    assert parts_of(pages[0])[0]["uses"] == 1
    for page in pages:
        assert_own_matter_is_kept(page)
    assert world.json("consolidate")["changes"] == []


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
def test_remembering_it_again_keeps_the_front_matter_that_a_person_wrote(world, newline):
    page = annotated(world, STAGING, OWN_MATTER + "Pinned: false\n")
    page.write_bytes(page.read_bytes().replace(b"\n", newline))
    remember(world, STAGING, "--pin")
    assert_own_matter_is_kept(page)
    assert parts_of(page)[0]["Pinned"] is True
    assert [memory["pinned"] for memory in memories(world)] == [True]


@pytest.mark.parametrize("front_end", ["command line", "mcp"])
def test_a_written_page_keeps_the_front_matter_that_it_was_given(world, front_end):
    text = f"---\nTitle: Rota\n{OWN_MATTER}---\nOtters."
    if front_end == "mcp":
        tool(world, "write_page", path="rota.md", body=text, tags=["people"])
    else:
        write(world, "rota.md", text, "--tag", "people")
    [page] = world.data.glob("pages/*/rota.md")
    assert_own_matter_is_kept(page)
    assert parts_of(page)[0]["Title"] == "Rota"
    shown = world.json("read-page", "--path", "rota.md")
    assert (shown["title"], shown["tags"], shown["body"]) == ("Rota", ["people"], "Otters.\n")


def test_no_part_of_front_matter_carries_a_secret_in(world):
    escaped = TOKEN.replace("g", "\\x67", 1)
    matter = f'# {TOKEN}\nowner: ops  # {TOKEN}\nkeys: [{{deploy: "{escaped}"}}]\n{TOKEN}: 1\n'
    write(world, "a.md", f"---\n{matter}---\nOtters.")
    assert TOKEN[4:].encode() not in world.stored_bytes()
    assert world.json("lint") == []


def test_a_read_finds_an_open_session_and_writes_no_page(world):
    session = world.session()
    session.prompt("Never use floats for money.")
    session.edit("cart.py")
    for turn, word in enumerate(("alpacas", "badgers"), 2):
        session.reply("Done.")
        session.prompt(f"Add {word} to the cart.")
        [hit] = world.json("search", word)
        assert hit["turn"] == turn and word in world.run("read-page", "--path", hit["path"]).stdout
    assert world.json("why", "cart.py") and world.json("log") and world.json("sessions")
    assert [*world.data.glob("pages/**/*.md")] == []
    world.run("maintain")
    assert [f"sessions/{page.name}" for page in session_pages(world)] == [hit["path"]]
