"""Which memory a folder belongs to, and what may be captured there."""

import json
import shutil
import subprocess
import time

import pytest

from tests.support.harness import WINDOWS, snapshot
from tests.support.transcript_builders import BUILDERS, Claude

GOAL = "Fix the rounding of the cart total."
ORIGIN = "https://git.example/team/shop.git"
HANDOFF = "ai-memory: pending handoff from"
CAPTURE_OFF = "[capture]\nenabled = false\n"
GIT = shutil.which("git")
needs_git = pytest.mark.skipif(not GIT or WINDOWS, reason="needs git on the scratch PATH")


def folder(parent, name):
    (parent / name).mkdir(parents=True, exist_ok=True)
    return parent / name


def mark(root, text):
    (root / ".ai-memory.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def project_of(world, cwd):
    """The project under which a session in this folder is filed."""
    session = world.session(cwd=cwd)
    session.prompt(GOAL)
    [log] = world.data.glob(f"journal/*/*/*{session.fields['session_id']}.jsonl")
    return log.parent.parent.name


def set_origin(root, url):
    (root / ".git" / "config").write_text(f'[remote "origin"]\n\turl = {url}\n', encoding="utf-8")


def git(world, cwd, *arguments):
    identity = ("-c", "user.name=Dev", "-c", "user.email=dev@shop.example")
    command = [GIT, *identity, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=world.env, check=True, capture_output=True).stdout


@pytest.fixture
def checkout(world):
    root = folder(world.folder, "real")
    git(world, root, "init", "-b", "main")
    (root / "cart.py").write_bytes(b"total = 0\n")
    git(world, root, "add", ".")
    git(world, root, "commit", "-m", "Start")
    return root


# Identity


def test_folders_with_one_name_stay_apart(world):
    places = [world.repository("a/app"), world.repository("b/app")]
    places += [folder(world.folder, "c/app"), folder(world.folder, "d/app")]
    assert len({project_of(world, place) for place in places}) == 4
    assert world.handoff(cwd=world.repository("e/app")) == ""


def test_a_sub_folder_belongs_to_its_repository_and_a_nested_repository_does_not(world):
    world.session(cwd=folder(world.project, "web/src")).prompt(GOAL)
    assert world.handoff(cwd=world.repository("shop/vendor/lib")) == ""
    assert GOAL in world.handoff()


def test_every_spelling_of_an_origin_is_one_project(world):
    urls = [
        ORIGIN,
        "https://git.example/team/shop/",
        "https://me:" + "hunter22@Git.Example/Team/Shop.git",
        "git@git.example:team/shop.git",
        "ssh://git@git.example:2222/team/shop.git",
        f'"{ORIGIN}" ; the main one',
    ]
    clones = [world.repository(f"clone{n}", url) for n, url in enumerate(urls)]
    assert len({project_of(world, clone) for clone in clones}) == 1
    assert b"hunter22" not in world.stored_bytes()


def test_another_owner_or_host_is_another_project(world):
    urls = [ORIGIN, "https://git.example/fork/shop.git", "https://other.example/team/shop.git"]
    clones = [world.repository(f"{n}/shop", url) for n, url in enumerate(urls)]
    assert len({project_of(world, clone) for clone in clones}) == 3


def test_only_the_origins_own_url_counts(world):
    other = "https://git.example/other/thing.git"
    config = (
        f'[remote "upstream"]\r\n\turl = {other}\r\n[remote "origin"]\r\n\t# url = {other}\r\n'
        f"\tpushurl = {other}\r\n\turl = {ORIGIN}\r\n"
    )
    (world.project / ".git" / "config").write_bytes(config.encode())
    assert project_of(world, world.project) == project_of(world, world.repository("b", ORIGIN))


def test_a_markers_name_outranks_the_origin(world):
    named = [world.repository("a", ORIGIN), world.repository("b", "git@git.example:x/y")]
    [project] = {project_of(world, mark(root, 'project = "Store"')) for root in named}
    assert project != project_of(world, world.repository("c", ORIGIN))


def test_one_name_in_two_workspaces_is_two_projects(world):
    roots = [mark(folder(world.folder, w), f'workspace = "{w}"\nproject = "api"') for w in "ab"]
    assert project_of(world, roots[0]) != project_of(world, roots[1])


def test_the_nearest_marker_makes_a_project_inside_a_repository(world):
    mark(world.project, 'project = "whole"')
    billing = mark(folder(world.project, "billing"), "")
    world.session(cwd=folder(billing, "src")).prompt(GOAL)
    assert world.handoff() == ""
    assert GOAL in world.handoff(cwd=billing)


def test_a_marker_gathers_the_folders_below_it_without_git(world):
    notes = mark(folder(world.folder, "notes"), "")
    world.session(cwd=folder(notes, "a")).prompt(GOAL)
    assert GOAL in world.handoff(cwd=folder(notes, "b"))


def test_a_repository_at_home_does_not_swallow_the_folders_below_it(world):
    world.repository("home", "git@git.example:me/dotfiles.git")
    places = [world.home, folder(world.home, "taxes"), folder(world.home, "novel")]
    assert len({project_of(world, place) for place in places}) == 3


def test_settings_in_a_marker_at_home_do_not_make_one_project_of_everything(world):
    mark(world.home, '[capture]\nignore_paths = [".env"]')
    places = [folder(world.home, "taxes"), folder(world.home, "novel")]
    places += [world.repository("home/a"), world.repository("home/b")]
    assert len({project_of(world, place) for place in places}) == 4


@pytest.mark.skipif(WINDOWS, reason="links need a privilege")
def test_a_link_to_a_checkout_is_that_checkout(world):
    link = world.folder / "link"
    link.symlink_to(world.project)
    session = world.session(cwd=link)
    session.prompt(GOAL)
    session.edit("cart.py")
    assert GOAL in world.handoff()
    assert world.events("edit")[0]["paths"] == ["cart.py"]


def test_the_spellings_of_a_windows_folder_are_one_project(world):
    spellings = ["C:\\Dev\\Shop", "c:/dev/shop/", "\\\\?\\C:\\dev\\shop"]
    assert len({project_of(world, spelling) for spelling in spellings}) == 1


def test_a_session_stays_in_the_project_where_it_began(world):
    other, session = world.repository("other"), world.session()
    session.start()
    session.prompt(GOAL)
    session.fields["cwd"] = str(other)
    session.prompt("Never use floats for money.")
    assert world.handoff(cwd=other) == ""
    assert "Never use floats for money." in world.handoff()
    assert world.json("audit-contamination")["findings"] == []


def test_memory_follows_a_project_that_gains_a_remote(world):
    world.session().prompt(GOAL)
    set_origin(world.project, ORIGIN)
    receiver = world.session("codex")
    assert GOAL in receiver.start()
    receiver.prompt("Go on with the rounding.")
    assert len(world.json("handoff", "--list", cwd=world.repository("clone", ORIGIN))) == 2
    assert world.json("audit-contamination")["findings"] == []


def test_a_session_that_adds_the_remote_is_handed_over_whole(world):
    session = world.session()
    session.prompt(GOAL)
    set_origin(world.project, ORIGIN)
    session.prompt("Never use floats for money.")
    handoff = world.handoff()
    assert GOAL in handoff and "Never use floats for money." in handoff


def test_memory_follows_a_project_with_a_remote_that_gains_a_name(world):
    set_origin(world.project, ORIGIN)
    world.session().prompt(GOAL)
    mark(world.project, 'project = "store"')
    assert GOAL in world.handoff()


def test_another_repository_in_the_same_folder_inherits_nothing(world):
    world.session().prompt(GOAL)
    set_origin(world.project, ORIGIN)
    assert GOAL in world.handoff()
    world.pass_time(hours=1)
    set_origin(world.project, "https://git.example/other/thing.git")
    assert world.handoff() == ""


# Real git


@needs_git
def test_worktrees_and_clones_share_a_project_but_not_its_handoff(world, checkout):
    worktree, clone = world.folder / "elsewhere", world.folder / "clone"
    git(world, checkout, "worktree", "add", "-b", "coupons", worktree)
    git(world, checkout, "clone", checkout, clone)
    world.session(cwd=worktree).prompt(GOAL)
    for other in (checkout, clone):
        pointer = world.handoff(cwd=other)
        assert "in another checkout" in pointer and GOAL not in pointer
    handoff = world.handoff(cwd=worktree)
    assert GOAL in handoff and "coupons" in handoff


@needs_git
def test_a_removed_worktrees_handoff_goes_to_the_checkout_on_its_branch(world, checkout):
    worktree = world.folder / "elsewhere"
    git(world, checkout, "worktree", "add", "-b", "coupons", worktree)
    world.session(cwd=worktree).prompt(GOAL)
    git(world, checkout, "worktree", "remove", worktree)
    assert HANDOFF not in world.handoff(cwd=checkout)
    git(world, checkout, "switch", "coupons")
    assert GOAL in world.handoff(cwd=checkout)


@needs_git
def test_the_worktrees_of_a_bare_repository_are_one_project(world, checkout):
    bare = world.folder / "bare.git"
    git(world, checkout, "clone", "--bare", checkout, bare)
    git(world, bare, "remote", "remove", "origin")
    for name in "ab":
        git(world, bare, "worktree", "add", world.folder / name)
    assert project_of(world, world.folder / "a") == project_of(world, world.folder / "b")


@needs_git
def test_a_submodule_is_a_project_of_its_own(world, checkout):
    outer = folder(world.folder, "outer")
    git(world, outer, "init")
    git(world, outer, "-c", "protocol.file.allow=always", "submodule", "add", checkout, "lib")
    assert project_of(world, outer / "lib") == project_of(world, checkout)
    assert project_of(world, outer / "lib") != project_of(world, outer)


@needs_git
def test_files_changed_by_a_command_are_found_without_writing_in_the_repository(world, checkout):
    (checkout / "older.txt").write_bytes(b"changed before the session")
    time.sleep(0.05)
    session = world.session(cwd=checkout)
    session.prompt(GOAL)
    (checkout / "cart.py").write_bytes(b"total = 1\n")
    session.shell("sed -i s/0/1/ cart.py")
    before = snapshot(checkout)
    session.end()
    world.run("maintain")  # which asks git again if it was too slow for the hook
    assert {path for event in world.events("edit") for path in event["paths"]} == {"cart.py"}
    assert snapshot(checkout) == before


@needs_git
def test_a_file_that_a_command_renamed_is_listed_under_its_new_name(world, checkout):
    time.sleep(0.05)
    session = world.session(cwd=checkout)
    session.prompt(GOAL)
    git(world, checkout, "mv", "cart.py", "basket.py")
    session.shell("git mv cart.py basket.py")
    session.end()
    world.run("maintain")
    assert "basket.py" in {path for event in world.events("edit") for path in event["paths"]}


# Capture off


def work(session):
    session.start()
    session.prompt("Price the zebracorn.")
    session.shell("make zebracorn")
    session.reply("The zebracorn is priced.")
    session.end()


@pytest.mark.parametrize("value", ["false", "0", "OFF"])
def test_a_variable_turns_capture_off(world, value):
    work(world.session(env={"AI_MEMORY_PERSIST": value}))
    assert not world.data.exists()


def test_a_marker_turns_capture_off_below_it_and_nowhere_else(world):
    world.session().prompt(GOAL)
    client = mark(folder(world.folder, "client"), CAPTURE_OFF)
    work(world.session(cwd=client))
    work(world.session(cwd=world.repository("client/app")))
    assert b"zebracorn" not in world.stored_bytes()
    assert GOAL in world.handoff()


def test_a_session_that_walks_into_a_folder_with_capture_off_stores_nothing_from_there(world):
    log = Claude(world)
    log.hooks.start()
    log.prompt(GOAL)
    log.cwd = str(mark(world.repository("client"), CAPTURE_OFF))
    call = {"tool_name": "Bash", "tool_input": {"command": "make zebracorn"}}
    log.hooks.send("post-tool-use", cwd=log.cwd, **call)
    log.shell("make zebracorn")
    log.hooks.end()
    assert b"zebracorn" not in world.stored_bytes()


def test_a_session_with_capture_off_is_not_read_from_its_transcript_later(world):
    world.session().prompt(GOAL)
    log = Claude(world)
    log.hooks.env = {"AI_MEMORY_PERSIST": "false"}
    log.prompt("Price the zebracorn.")
    work(log.hooks)
    world.run("import", "sessions")
    assert b"zebracorn" not in world.stored_bytes()


def test_a_session_with_capture_off_reads_the_handoff_and_leaves_it_pending(world):
    world.session().prompt(GOAL)
    assert GOAL in world.handoff(env={"AI_MEMORY_PERSIST": "false"})
    assert GOAL in world.handoff()


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf[capture]\r\nenabled = false\r\n",
        b"[Capture]\nENABLED = false",
        b'[capture]\nenabled = "False"',
        b"capture.enabled = false  # a client's code",
    ],
    ids=["BOM and CRLF", "other case", "a string", "dotted"],
)
def test_a_marker_is_read_however_it_was_saved(world, text):
    mark(world.project, text).joinpath("src").mkdir()
    world.session(cwd=world.project / "src").prompt(GOAL)
    assert not world.events("prompt")


@pytest.mark.frozen
@pytest.mark.parametrize(
    "text",
    [
        b"[capture]\nenabled = False",
        CAPTURE_OFF.encode("utf-16"),
        b"[capture]\nignore_paths = 7",
        b"[capture]\nenable = false",
        b'[capture]\nenabled = "disabled"',
        b"capture = false",
        b"enabled = false",
    ],
    ids=["not TOML", "UTF-16", "no list", "misspelt", "odd value", "no table", "no heading"],
)
def test_a_marker_that_cannot_be_understood_is_named_and_stops_capture(world, text):
    data = json.dumps({"cwd": str(mark(world.project, text)), "prompt": GOAL}).encode()
    done = world.run("hook", "--event", "user-prompt", stdin=data)
    assert ".ai-memory.toml" in done.stderr
    assert not world.events("prompt")


def test_the_rust_programs_keys_in_a_marker_are_accepted(world):
    keys = 'project_strategy = "repo-root"\n[briefing]\nmax_chars = 2000\n[recall]\nx = 2026-01-01'
    world.session(cwd=mark(world.project, keys)).prompt(GOAL)
    assert GOAL in world.handoff()


def test_a_change_to_the_marker_counts_from_the_next_hook(world):
    session = world.session()
    for enabled in ("true", "false", "true"):
        mark(world.project, f"[capture]\nenabled = {enabled}")
        session.prompt(f"Capture is {enabled} now.")
    assert world.texts("prompt") == ["Capture is true now."] * 2


def test_settings_are_read_however_they_were_saved(world):
    session = world.session()
    session.prompt(GOAL)
    session.plan({f"Port the widget number {n} to grid{n}": "pending" for n in range(40)})
    (world.data / "settings.toml").write_bytes(b'\xef\xbb\xbf[Handoff]\r\nBudget = "600"\r\n')
    assert 0 < len(world.handoff()) <= 600


@needs_git
def test_a_worktree_follows_the_main_checkouts_uncommitted_marker(world, checkout):
    git(world, mark(checkout, "[capture]\nenabled = false"), "worktree", "add", "../wt")
    work(world.session(cwd=checkout.parent / "wt"))
    assert b"zebracorn" not in world.stored_bytes()


@needs_git
def test_a_marker_above_a_worktree_wins_over_the_main_checkouts(world, checkout):
    private = mark(folder(world.folder, "private"), "[capture]\nenabled = false")
    git(world, mark(checkout, 'project = "shop"'), "worktree", "add", private / "wt")
    work(world.session(cwd=private / "wt"))
    assert b"zebracorn" not in world.stored_bytes()


def test_a_session_that_began_with_capture_off_stays_so_in_another_folder(world):
    world.run("init")
    session = world.session(cwd=mark(world.project, "[capture]\nenabled = false"))
    session.start()
    session.fields["cwd"] = str(world.repository("other"))
    session.prompt("Price the zebracorn.")
    assert world.events("prompt") == []


# ignore_paths


@pytest.mark.parametrize(
    ("glob", "ignored", "kept"),
    [
        ("vault/**", "vault/a/b.txt", "src/vault.py"),
        ("vault/", "vault/b.txt", "vaults/b.txt"),
        ("*.pem", "deep/down/Site.PEM", "pem.py"),
        ("/vault", "src/../vault/b.txt", "src/vault/b.txt"),
        ("docs/*/draft?.md", "docs/a/draft1.md", "docs/a/b/draft1.md"),
        ("docs\\hr\\**", "docs/hr/pay.md", "docs/api.md"),
        ("~/diary/**", "../home/diary/may.md", "diary/may.md"),
    ],
)
def test_ignore_paths_takes_globs(world, glob, ignored, kept):
    session = world.session(cwd=mark(world.project, f"[capture]\nignore_paths = ['{glob}']"))
    session.edit(ignored)
    session.edit(kept)
    assert [event["paths"] for event in world.events("edit")] == [[kept]]


def test_an_ignored_folder_may_begin_with_an_at_sign(world):
    mark(world.project, '[capture]\nignore_paths = ["@corp/**"]')
    world.session().shell("lint @corp/a.js")
    assert world.events("command") == []


def test_an_ignored_path_is_left_out_of_every_kind_of_tool_event(world):
    mark(world.project, '[capture]\nignore_paths = ["zebra*/**", "top secret/**"]')
    session = world.session(cwd=folder(world.project, "src"))
    session.tool("Read", file_path="../zebracorn/a.txt")
    session.shell("wc -l ../zebracorn/a.txt")
    for path in ("HEAD:../zebracorn/a.txt", "@../zebracorn/a.txt", "$PWD/../zebracorn/a.txt"):
        session.shell(f"send {path}")
    session.shell("lint --config=../zebracorn/a.toml")
    session.shell('lint "../top secret/zebracorn.txt"')
    session.shell("lint", "../zebracorn/a.py:1:1: bad\nb.py:1:1: bad", status=1)
    patch = "*** Begin Patch\n*** Add File: ../zebracorn/a.py\n+x\n*** Add File: b.py\n+x"
    session.tool("apply_patch", command=patch)
    assert b"zebracorn" not in world.stored_bytes()
    assert [event["output"] for event in world.events("command")] == ["b.py:1:1: bad"]
    assert world.events("edit")[0]["paths"] == ["src/b.py"]


@pytest.mark.parametrize("builder", BUILDERS)
def test_ignore_paths_holds_for_transcripts(world, builder):
    log = builder(world, cwd=mark(world.project, '[capture]\nignore_paths = ["zebra*"]'))
    log.shell("lint zebracorn/a.py")
    log.shell("lint b.py")
    log.read()
    assert world.texts("command") == ["lint b.py"]
    assert b"zebracorn" not in world.stored_bytes()


# A marker with a slip in it stops capture, and one in a sub-folder holds for any session


SLIPS = {
    "captures": "[captures]\nenabled = false",
    "caputre": "[caputre]\nenabled = false",
    "ignore_paths": '[capture]\nignore_paths = "secrets/**, *.pem"',
    "enabled": "[capture]\nenable = false",
    "true or false": '[capture]\nenabled = "nope"',
    "under [capture]": "capture = false",
}


def refusal(world):
    payload = b'{"session_id": "one", "prompt": "Raise the salary of Zanzibar"}'
    arguments = ("hook", "--event", "user-prompt-submit", "--agent", "claude-code")
    done = world.run(*arguments, stdin=payload)
    assert b"Zanzibar" not in world.stored_bytes()
    return done.stderr


@pytest.mark.frozen
@pytest.mark.parametrize("named", SLIPS)
def test_a_slip_stops_capture_and_is_named(world, named):
    (world.project / ".ai-memory.toml").write_text(SLIPS[named])
    assert named in refusal(world)


@pytest.mark.parametrize("name", [".ai-memory.toml.txt", "ai-memory.toml", ".ai_memory.toml"])
def test_so_does_a_slip_in_the_files_name(world, name):
    (world.project / name).write_text("[capture]\nenabled = false")
    assert name in refusal(world)


def test_doctor_fails_on_it(world):
    (world.project / ".ai-memory.toml").write_text(SLIPS["caputre"])
    findings = world.json("doctor", check=False)["findings"]
    assert any(f["level"] == "broken" and "caputre" in f["detail"] for f in findings)


def mark_hr(world, text):
    (world.project / "hr" / "pay").mkdir(parents=True)
    (world.project / "hr" / ".ai-memory.toml").write_text(text)


@pytest.mark.parametrize(
    "text", ["[capture]\nenabled = false", '[capture]\nignore_paths = ["pay"]', SLIPS["caputre"]]
)
def test_a_sub_folders_marker_holds_for_a_session_at_the_root(world, text):
    mark_hr(world, text)
    session = world.session()
    session.prompt("Tidy the repository")
    session.edit("hr/pay/zanzibar.csv")
    session.tool("Read", file_path=str(world.project / "hr/pay/zanzibar.csv"))
    session.shell("python hr/pay/check.py", "ValueError: zanzibar earns 90000", status=1)
    session.shell("cd hr/pay && python check.py", "ValueError: zanzibar earns 90000", status=1)
    session.shell("pytest", "FAILED hr/pay/test_zanzibar.py::test_raise - 90000", status=1)
    session.edit("cart.py")
    stored = world.stored_bytes()
    assert b"cart.py" in stored and b"zanzibar" not in stored


@pytest.mark.parametrize("builder", BUILDERS)
def test_it_holds_for_a_transcript_too(world, builder):
    mark_hr(world, "[capture]\nenabled = false")
    log = builder(world)
    log.prompt("Tidy the repository")
    log.shell("cd hr && python check.py", "ValueError: zanzibar earns 90000", status=1)
    log.shell("make lint")
    log.read()
    stored = world.stored_bytes()
    assert b"make lint" in stored and b"zanzibar" not in stored
