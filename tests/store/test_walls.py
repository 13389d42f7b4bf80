"""Between projects and around private folders: what is parted stays so, and erasing asks first."""

import shutil

import pytest

from tests.support.harness import WINDOWS, snapshot, traces
from tests.support.remembering import texts
from tests.support.repositories import RULE, git, new_repository, work_in
from tests.support.syncing import needs_git, two_machines
from tests.support.tasks import COUPONS, OAUTH, leave
from tests.support.transcript_builders import BUILDERS, Claude

ALPHA, BETA = "git@example.com:acme/alpha.git", "git@example.com:other/beta.git"
OFF, ON = "[capture]\nenabled = false", "[capture]\nenabled = true"
HIDDEN = "Price the zebracorn"
LEAVINGS = {
    "set-url": [("set-url", "origin", BETA)],
    "remove": [("remove", "origin")],
    "upstream": [("rename", "origin", "upstream"), ("add", "origin", BETA)],
    "by way of none": [("remove", "origin"), ("add", "origin", BETA)],
}


def mark(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".ai-memory.toml").write_text(text)
    return folder


def titles(world, folder):
    return {entry["title"] for entry in world.json("sessions", cwd=folder)}


def clone(world, source, name):
    git(world, world.folder, "clone", "-q", source, name)
    git(world, world.folder / name, "remote", "set-url", "origin", ALPHA)
    return world.folder / name


def assert_apart(world, alpha, beta):
    """Alpha has a task and a rule. Beta is told neither, and purging it takes neither."""
    told = world.handoff(cwd=beta)
    assert RULE not in told and OAUTH not in told
    leave(world, HIDDEN, cwd=beta)
    leave(world, COUPONS, cwd=alpha)
    assert not world.json("search", "oauth", cwd=beta)
    assert not world.json("search", "zebracorn", cwd=alpha)
    world.run("purge-project", "--confirm", cwd=beta)
    assert titles(world, alpha) >= {OAUTH, COUPONS} and RULE in world.handoff(cwd=alpha)
    assert traces(world.data, "zebracorn") == []


@needs_git
@pytest.mark.parametrize(
    ("made_by", "leaving"),
    [*(("clone", way) for way in LEAVINGS), ("copy", "set-url"), ("copy", "remove")],
)
def test_a_spin_off_is_a_project_of_its_own(world, made_by, leaving):
    work_in(world, alpha := new_repository(world, "alpha", ALPHA))
    beta = world.folder / "beta"
    clone(world, alpha, "beta") if made_by == "clone" else shutil.copytree(alpha, beta)
    for words in LEAVINGS[leaving]:
        leave(world, "Look around", cwd=beta)
        git(world, beta, "remote", *words)
    assert_apart(world, alpha, beta)


@needs_git
def test_so_is_the_first_checkout_when_it_is_the_one_that_leaves(world):
    leave(world, "Look around", cwd=(beta := new_repository(world, "beta", ALPHA)))
    work_in(world, alpha := clone(world, beta, "alpha"))
    git(world, beta, "remote", "set-url", "origin", BETA)
    assert_apart(world, alpha, beta)


@needs_git
def test_so_is_a_copy_of_a_repository_without_a_remote(world):
    work_in(world, alpha := new_repository(world, "alpha"))
    assert_apart(world, alpha, shutil.copytree(alpha, world.folder / "beta"))


@needs_git
def test_so_is_one_whose_origin_has_moved_to_another_folder_meanwhile(world):
    work_in(world, alpha := new_repository(world, "alpha", ALPHA))
    leave(world, "Look around", cwd=(beta := clone(world, alpha, "beta")))
    alpha = alpha.rename(world.folder / "alpha-moved")
    git(world, beta, "remote", "set-url", "origin", BETA)
    leave(world, "Look around again", cwd=beta)
    leave(world, "Back at the first", cwd=alpha)
    assert_apart(world, alpha, beta)


@needs_git
def test_a_fresh_clone_of_the_old_remote_parts_what_looked_like_a_rename(world):
    work_in(world, beta := new_repository(world, "beta", ALPHA))
    git(world, beta, "remote", "set-url", "origin", BETA)
    leave(world, HIDDEN, cwd=beta)
    leave(world, COUPONS, cwd=(alpha := clone(world, beta, "alpha")))
    assert HIDDEN not in titles(world, alpha)
    world.run("purge-project", "--confirm", cwd=beta)
    assert COUPONS in titles(world, alpha)


@needs_git
def test_two_checkouts_that_both_follow_a_renamed_remote_keep_their_memory(world):
    work_in(world, first := new_repository(world, "alpha", ALPHA))
    leave(world, COUPONS, cwd=(second := clone(world, first, "second")))
    for checkout in (first, second):
        git(world, checkout, "remote", "set-url", "origin", BETA)
        leave(world, "Look around", cwd=checkout)
    for checkout in (first, second):
        assert titles(world, checkout) >= {OAUTH, COUPONS} and RULE in world.handoff(cwd=checkout)


@needs_git
def test_a_spin_off_on_one_machine_takes_nothing_from_a_checkout_on_another(tmp_path, runtime):
    desktop, laptop = two_machines(tmp_path.resolve(), runtime)
    work_in(desktop, desktop.project)
    leave(laptop, "Look around")
    for machine in (desktop, laptop):
        machine.sync()
    (laptop.project / ".git" / "config").write_text(f'[remote "origin"]\n\turl = {BETA}\n')
    leave(laptop, HIDDEN)
    laptop.run("purge-project", "--confirm")
    for machine in (laptop, desktop):
        machine.sync("--confirm")
    assert OAUTH in titles(desktop, desktop.project) and texts(desktop) == [RULE]


def test_purging_one_of_two_projects_of_one_name_leaves_the_others_pages(world):
    alpha, beta = (world.repository(f"{who}/app", f"git@example.com:{who}/app") for who in "ab")
    (page := world.data / "pages" / "app" / "otter.md").parent.mkdir(parents=True)
    page.write_text("# Otters\nThey hold hands.\n")
    work_in(world, alpha)
    assert world.json("search", "otters", cwd=alpha)
    assert_apart(world, alpha, beta)
    assert page.exists()


@needs_git
@pytest.mark.parametrize("first", ["", BETA], ids=["added", "changed"])
def test_a_purge_takes_what_was_stored_before_the_remote_was(world, first):
    leave(world, HIDDEN, cwd=(app := new_repository(world, "app", first)))
    git(world, app, "remote", "set-url" if first else "add", "origin", ALPHA)
    world.run("purge-project", "--confirm", cwd=app)
    assert traces(world.data, "zebracorn") == []


def test_whatever_erases_names_what_it_would_take_and_takes_nothing_unasked(world):
    session = leave(world, HIDDEN)
    world.run("remember", "The zebracorn ships in May.", cwd=world.repository("depot"))
    world.run("maintain")
    (next(world.data.glob("pages/shop-*")) / "keys.md").write_text("DB_PASSWORD=Lantern2005x\n")
    erasers = {
        ("purge-project",): "1 session",
        ("session", "erase", session.fields["session_id"]): HIDDEN,
        ("forget", "--purge", "--text", "zebracorn"): "depot",
        ("redact",): "keys.md",
    }
    before = [snapshot(world.data / top) for top in ("journal", "pages")]
    for words, named in erasers.items():
        done = world.run(*words, check=False)
        assert done.returncode and named in done.stdout and "--confirm" in done.stderr, words
        assert world.run(*words, "--confirm", env={"CLAUDECODE": "1"}, check=False).returncode
    assert [snapshot(world.data / top) for top in ("journal", "pages")] == before


def test_a_password_of_eight_characters_can_be_erased(world):
    leave(world, "Log in with kiwi-fig and look around")
    world.run("forget", "--purge", "--text", "kiwi-fig", "--confirm")
    assert traces(world.data, "kiwi") == [] and "look around" in world.handoff()


# Markers


@pytest.mark.parametrize(
    "inner", ['project = "api"', "[capture]", '[capture]\nignore_paths = ["x"]', ""]
)
def test_an_inner_marker_turns_capture_on_only_by_saying_so(world, inner):
    api = mark(mark(world.project, OFF) / "api", inner)
    leave(world, HIDDEN, cwd=api)
    Claude(world, api).prompt(HIDDEN)
    world.run("import", "sessions")
    mark(api, ON)
    leave(world, OAUTH, cwd=api)
    assert world.texts("prompt") == [OAUTH]


def test_the_ignored_paths_of_all_markers_add_up(world):
    mark(world.project, '[capture]\nignore_paths = ["api/hr/**", "**/*.pay"]')
    api = mark(world.project / "api", f'project = "api"\n{ON}\nignore_paths = ["own/**"]')
    session = world.session(cwd=api)
    session.prompt(OAUTH)
    for path in ("hr/zebracorn.csv", "zebracorn.pay", "own/zebracorn.txt", "cart.py"):
        session.edit(path)
    assert traces(world.data, "cart.py") and traces(world.data, "zebracorn") == []


@needs_git
@pytest.mark.parametrize("way", ["worktree", "nested repository", "link out", "link in", "home"])
def test_capture_stays_off_however_the_folder_is_reached(world, way):
    if WINDOWS and "link" in way:
        pytest.skip("needs links")
    client, cwd = mark(new_repository(world, "client"), OFF), world.folder / "elsewhere"
    if way == "worktree":
        git(world, client, "worktree", "add", "-q", cwd)
    elif way == "nested repository":
        cwd = mark(world.repository("client/vendor", ALPHA), 'project = "vendor"')
    elif way == "link out":
        (cwd := client / "link").symlink_to(world.project)
    elif way == "link in":
        cwd.symlink_to(mark(client / "api", 'project = "api"'))
    else:
        mark(world.home, OFF)
        cwd = mark(world.project, 'project = "shop"')
    leave(world, HIDDEN, cwd=cwd)
    Claude(world, cwd).prompt(HIDDEN)
    world.run("import", "sessions")
    assert traces(world.data, "zebracorn") == []


@pytest.mark.parametrize(
    ("agent", "event", "folders", "prompt"),
    [
        ("cursor", "user-prompt-submit", "workspace_roots", "prompt"),
        ("antigravity-cli", "PreInvocation", "workspacePaths", "lastUserInput"),
    ],
)
def test_one_private_folder_in_a_workspace_stops_capture(world, agent, event, folders, prompt):
    client = mark(world.repository("client"), OFF)
    for text, other in ((HIDDEN, client), (OAUTH, world.repository("depot"))):
        ids = dict.fromkeys(("conversationId", "conversation_id"), other.name)
        fields = {folders: [str(world.project), str(other)], prompt: text}
        world.hook(event, agent, ids | fields)
    assert world.texts("prompt") == [OAUTH]


@pytest.mark.parametrize(
    "glob", ["client[0-9].txt", "*.{pem,key}", "a|b", "!public/**", "^hr/.*$", "$HOME/hr/**"]
)
def test_a_glob_that_would_match_nothing_is_refused(world, glob):
    mark(world.project, f'[capture]\nignore_paths = ["{glob}"]')
    session = world.session()
    assert "ignore_paths" in session.notice("session-start", source="startup")
    session.notice("user-prompt-submit", prompt=HIDDEN)
    assert traces(world.data, "zebracorn") == []


@pytest.mark.parametrize("builder", BUILDERS)
def test_what_the_agent_says_of_an_ignored_file_is_dropped(world, builder):
    mark(world.project, '[capture]\nignore_paths = ["hr/**"]')
    (mark(world.project / "hr", "") / "pay.csv").write_text("ana@corp.example,187500\nZed,61\n")
    reply = "In `hr/pay.csv`, Zebracorn leads.\nThe top is $187,500.\nAsk ana@corp.example.\nDone."
    log = builder(world)
    log.prompt("Who earns most?")
    log.hooks.prompt("Who earns most?")
    log.shell("cat hr/pay.csv", "ana@corp.example,187500")
    log.reply(reply)
    log.hooks.reply(reply)
    log.hooks.end()
    world.run("maintain")
    assert [word for word in ("zebracorn", "187,500", "ana@corp") if traces(world.data, word)] == []
    [kept] = world.texts("reply")
    assert kept.endswith("Done.")
