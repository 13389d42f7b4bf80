"""Which tasks are unfinished, where they are listed, and which of them "continue" means."""

import os
import re
import time
from datetime import timedelta

import pytest

from tests.support.harness import section, task_in
from tests.support.players import IMPORTED, Claude, Codex, settle
from tests.support.repositories import git, new_repository
from tests.support.serving import eventually
from tests.support.syncing import GIT, needs_git
from tests.support.tasks import (
    COUPONS,
    OAUTH,
    fate_of,
    leave,
    leave_at_limit,
    leave_open,
    listed,
)

LATER = "Resize the avatars"
ROUTES = pytest.mark.parametrize("is_hooked", [True, False], ids=["hooks", "import"])


@pytest.fixture
def real(world):
    """The project as a real repository. With no reflog, since only the store can be made older."""
    world.project = new_repository(world, "store")
    world.env["PATH"] += os.pathsep + os.path.dirname(GIT)
    (world.project / ".git" / "logs" / "HEAD").unlink()
    return world


def unfinished(world, **options):
    """The lines of the bare command that name a task."""
    return re.findall(r"(?m)^  \w{8} \(.*", world.run(**options).stdout)


def told_of(world, title):
    """A hook gives git a tenth of a second, which a busy machine can miss."""
    return eventually(lambda: told if title in (told := world.handoff()) else "")


def commit(world):
    git(world, world.project, "add", ".")
    git(world, world.project, "commit", "-m", "Coupons")


def edit(agent, name="coupons.py"):
    (agent.world.project / name).write_text("x")
    agent.edit(name)


def add_worktree(world):
    git(world, world.project, "worktree", "add", "-b", "coupons", tree := world.folder / "beside")
    return tree


def run_out(agent):
    agent.reply("API Error: limit reached", isApiErrorMessage=True, error="rate_limit")
    agent.fire("StopFailure", error="rate_limit")


def leave_items(agent, status):
    agent.use("TodoWrite", {"todos": [{"content": "Reject expired ones", "status": status}]})
    agent.finish("They apply.")


ENDINGS = {
    "unfinished": lambda agent: agent.shell("make"),
    "stopped by a usage or rate limit": run_out,
    "ended on a question": lambda agent: agent.finish("They apply. Should they stack?"),
    "to-do items open": lambda agent: leave_items(agent, "pending"),
    "edits that it did not commit": lambda agent: (edit(agent), agent.finish("They apply.")),
}
FINISHES = {
    "answered": lambda agent: agent.finish("They are there already."),
    "ticked off": lambda agent: leave_items(agent, "completed"),
    "committed": lambda agent: (edit(agent), agent.finish("They apply."), commit(agent.world)),
    "question answered": lambda agent: (
        agent.finish("Should they stack?"),
        agent.ask("Never mind, leave it."),
        agent.finish("Left as it is."),
    ),
}


def work(world, ending, is_hooked=True, player=Claude):
    agent = player(world, is_hooked).begin()
    agent.ask(COUPONS)
    ending(agent)
    settle(agent)


# What is unfinished


@needs_git
@ROUTES
@pytest.mark.parametrize("why", ENDINGS)
def test_an_unfinished_task_is_listed_with_the_reason_after_later_work(real, why, is_hooked):
    work(real, ENDINGS[why], is_hooked)
    leave(real, LATER, "They are resized.")
    [line] = unfinished(real)
    assert COUPONS in line and why in line
    assert told_of(real, COUPONS)


@needs_git
@ROUTES
@pytest.mark.parametrize("how", FINISHES)
def test_a_finished_task_is_only_in_the_log_after_later_work(real, how, is_hooked):
    work(real, FINISHES[how], is_hooked)
    leave(real, LATER, "They are resized.")
    assert unfinished(real) == [] and COUPONS in real.run("log").stdout
    assert LATER in task_in(told := real.handoff()) and COUPONS not in told


@pytest.mark.parametrize("player", IMPORTED, ids=lambda player: player.agent)
def test_an_imported_session_that_was_cut_off_goes_to_the_next_agent(world, player):
    work(world, lambda agent: agent.edit("coupons.py"), False, player)
    assert COUPONS in task_in(world.handoff("qwen-code"))


def test_a_finished_task_still_goes_to_a_prompt_that_names_it(world):
    leave(world, OAUTH, "The callback works.")
    leave(world, LATER)
    session = world.session("codex")
    assert OAUTH not in session.start()
    assert "The callback works." in task_in(session.prompt("continue the OAuth migration"))


def test_work_that_finished_a_cut_off_task_goes_to_the_next_agent(world):
    leave_at_limit(world, COUPONS)
    leave(world, "continue", "Coupons apply at checkout.")
    assert unfinished(world) == []
    assert "Coupons apply at checkout." in task_in(world.handoff())


@needs_git
def test_edits_that_a_later_task_took_further_are_that_ones(real):
    work(real, ENDINGS["edits that it did not commit"])
    commit(real)
    agent = Claude(real, True).begin()
    agent.ask(OAUTH)
    (real.project / "coupons.py").write_text("y")
    agent.edit("coupons.py")
    agent.finish("It is migrated.")
    settle(agent)
    [line] = unfinished(real)
    assert OAUTH in line


@needs_git
def test_after_fourteen_days_it_is_one_line_for_as_long_as_its_edits_are_uncommitted(real):
    work(real, lambda agent: (edit(agent), run_out(agent)))
    real.pass_time(days=16)
    told = told_of(real, COUPONS)
    assert COUPONS in section(told, "Other open tasks") and "coupons.py" not in told
    assert len(unfinished(real)) == 1
    commit(real)
    assert real.handoff() == "" and unfinished(real) == []


@needs_git
@pytest.mark.parametrize("prompt", ["continue", "continue the percentage coupons"])
def test_after_a_holiday_a_prompt_takes_it_whole(real, prompt):
    work(real, lambda agent: (edit(agent), run_out(agent)))
    real.pass_time(days=16)

    def ask():
        (session := real.session("codex")).start()
        told = session.prompt(prompt)
        session.reply("Done.")
        return COUPONS in section(told, "Current task")

    assert eventually(ask)


@needs_git
def test_many_later_sessions_do_not_crowd_out_an_old_task_with_uncommitted_edits(real):
    work(real, lambda agent: (edit(agent), run_out(agent)))
    real.pass_time(days=16)
    for number in range(18):
        leave(real, f"Repaint page {number} of the catalogue")
    assert [*real.data.glob("local/projects/*.json")], "the checkpoint was never used"
    [line] = unfinished(real)
    assert COUPONS in line


@needs_git
@pytest.mark.parametrize("left", [".", "api"])
def test_edits_count_in_a_submodule_and_beside_it_alike(real, left):
    api = new_repository(real, "api", "", "First")
    git(real, real.project, "-c", "protocol.file.allow=always", "submodule", "add", api, "api")
    commit(real)
    names = ("coupons.py", "api/orders.py")
    work(real, lambda agent: ([edit(agent, name) for name in names], agent.finish("They apply.")))
    for folder in ({".", "api"} - {left}).pop(), left:
        assert len(unfinished(real)) == 1
        git(real, real.project / folder, "add", "*.py")
        git(real, real.project / folder, "commit", "-m", "Coupons")
    assert unfinished(real) == []


@needs_git
def test_a_task_in_a_worktree_is_listed_with_that_folder_and_pointed_to_from_the_main_one(real):
    tree = add_worktree(real)
    work(real, lambda agent: (agent.enter(tree).edit("cart.py"), run_out(agent)))
    assert f"in {tree.as_posix()}" in real.run().stdout
    assert "in another checkout" in real.handoff()
    assert COUPONS in task_in(real.handoff(cwd=tree))


@needs_git
def test_a_taker_that_edits_nothing_is_unfinished_while_the_edits_are_uncommitted(real):
    work(real, lambda agent: (edit(agent), run_out(agent)))
    leave(real, "continue", "I looked, and half of it is there.", "codex")
    [line] = unfinished(real)
    assert COUPONS in line and "codex" in line.lower()
    commit(real)
    assert unfinished(real) == []


@needs_git
@pytest.mark.parametrize(
    ("commands", "count"),
    [(["stash -u", "stash pop"], 1), (["checkout -b next"], 1), (["add .", "commit -m Done"], 0)],
    ids=["stash", "branch", "commit"],
)
def test_only_a_commit_finishes_edits_though_the_file_changes_again(real, commands, count):
    work(real, ENDINGS["edits that it did not commit"])
    real.pass_time(minutes=10)
    for command in commands:
        git(real, real.project, *command.split())
    (file := real.project / "coupons.py").write_text("by hand")
    os.utime(file, (time.time() + 2,) * 2)  # git records a commit's time to the second
    assert len(unfinished(real)) == count


@needs_git
def test_a_start_in_the_main_checkout_points_to_a_worktree_when_work_here_is_finished(real):
    tree = add_worktree(real)
    leave(real, LATER, "They are resized.")
    work(real, lambda agent: (agent.enter(tree).edit("cart.py"), run_out(agent)))
    assert "in another checkout" in real.handoff()


@needs_git
@ROUTES
def test_a_worktrees_edits_stay_listed_after_a_commit_in_the_main_checkout(real, is_hooked):
    tree = add_worktree(real)
    agent = Claude(real, is_hooked).begin()
    agent.ask(COUPONS)
    edit(agent.enter(tree), tree / "cart.py")
    agent.cwd, agent.branch = str(real.project), "main"
    details = {"action": "keep", "originalCwd": agent.cwd, "worktreePath": str(tree)}
    agent.use("ExitWorktree", {"action": "keep"}, "Exited worktree", details)
    agent.finish("They apply.")
    agent.ask("Fix the typo in the guide")
    edit(agent, "guide.md")
    commit(real)
    agent.use("Bash", {"command": "git commit -am Typo"}, "[main 1a2b3c4] Typo")
    agent.finish("It is fixed.")
    settle(agent)
    assert len(unfinished(real)) == 1 and f"in {tree.as_posix()}" in real.run().stdout


@needs_git
@ROUTES
def test_an_edit_in_the_main_checkout_from_a_worktree_does_not_move_the_task(real, is_hooked):
    tree = add_worktree(real)
    files = (tree / "cart.py", real.project / "notes.md")
    work(real, lambda a: (a.enter(tree), [edit(a, file) for file in files], run_out(a)), is_hooked)
    assert f"in {tree.as_posix()}" in real.run().stdout


@needs_git
@ROUTES
@pytest.mark.parametrize("earlier", ["", "tool", "shell"])
def test_a_session_whose_only_edits_are_by_shell_in_a_worktree_is_there(real, is_hooked, earlier):
    tree = add_worktree(real)
    agent = Claude(real, is_hooked).begin()
    agent.ask(COUPONS)
    if earlier == "tool":
        edit(agent)
    elif earlier:
        agent.use("Bash", {"command": "sed -i s/a/b/ coupons.py"})
    (tree / "cart.py").write_text("x")
    agent.use("Bash", {"command": "cd ../beside && sed -i s/1/2/ cart.py"})
    agent.shell("cd ../beside && pytest", "FAILED cart.py::test_total\n1 failed", 1)
    run_out(agent)
    settle(agent)
    assert (f"in {tree.as_posix()}" in real.run().stdout) == (not earlier)
    if not earlier:
        told = section(real.run("handoff", cwd=tree).stdout, "Repository")
        assert "Branch `coupons`" in told and "cart.py (new)" in told and "pytest` FAILED" in told


@pytest.mark.parametrize(("file", "count"), [("coupons.py", 0), ("avatars.py", 1)])
def test_an_imported_task_is_taken_by_a_later_session_that_edits_its_files(world, file, count):
    first = Claude(world, False, ago=timedelta(hours=3))
    first.ask(COUPONS)
    first.edit("coupons.py")
    run_out(first)
    second = Codex(world, False)
    second.ask("Finish what is left to do")
    second.edit(file)
    second.shell("git commit -am Done", "[main 1a2b3c4] Done")
    second.finish("It is finished.")
    world.run("import", "sessions")
    assert len(unfinished(world)) == count


@pytest.mark.parametrize("player", [Claude, Codex])
def test_an_imported_task_is_taken_by_its_fork(world, player):
    first = player(world, False)
    first.ask(COUPONS)
    first.finish("Half of it is there. Shall I go on?")
    fork = first.fork()
    fork.ask("yes")
    fork.finish("It is finished.")
    world.run("import", "sessions")
    assert len(world.json("sessions")) == 2 and unfinished(world) == []


# "Continue"


@pytest.mark.parametrize("days", [0, 3])
def test_continue_means_the_latest_task_that_was_cut_off_before_a_finished_one(world, days):
    leave_at_limit(world, OAUTH, edited="login.py")
    leave_at_limit(world, COUPONS)
    world.pass_time(days=days)
    leave(world, LATER, "They are resized.")
    session = world.session("gemini-cli")
    assert "coupons.py" in session.start() + session.prompt("continue")
    assert (fate_of(world, COUPONS), fate_of(world, OAUTH)) == ("taken", "pending")


def test_finished_work_gets_a_line_beside_the_earlier_task_that_was_cut_off(world):
    leave_at_limit(world, COUPONS)
    leave(world, LATER, "They are resized.")
    told = world.handoff("gemini-cli")
    assert COUPONS in task_in(told) and LATER in section(told, "Finished here since")
    assert not section(told, "Other open tasks")


def test_a_window_that_asks_goes_before_one_that_was_only_shown_it(world):
    leave_at_limit(world, COUPONS)
    idle, asking = world.session(), world.session("gemini-cli")
    assert COUPONS in task_in(idle.start())
    assert COUPONS in task_in(asking.start() + asking.prompt("continue"))
    assert "taken by another session" in idle.prompt("Make the logo bigger")
    assert [s["agent"] for s in world.json("sessions") if s["handed_from"]] == ["gemini-cli"]


# The bare command, `init`, and closing


def test_the_bare_command_lists_this_project_and_outside_any_all_with_their_folders(world):
    blog = world.repository("blog")
    leave_at_limit(world, COUPONS)
    leave_open(world, OAUTH, cwd=blog)
    (below := world.project / "web").mkdir()
    for folder in (world.project, below):
        [line] = unfinished(world, cwd=folder)
        assert COUPONS in line and listed(world, COUPONS)["id"] in line
    everywhere = world.run(cwd=world.home).stdout
    for part in (COUPONS, OAUTH, world.project.as_posix(), blog.as_posix(), " continue "):
        assert part in everywhere
    assert "Nothing is unfinished in new" in world.run(cwd=world.repository("new")).stdout


def test_a_session_in_the_home_folder_does_not_hide_the_projects_from_there(world):
    leave_at_limit(world, COUPONS)
    leave(world, LATER, cwd=world.home)
    assert COUPONS in world.run(cwd=world.home).stdout


@pytest.mark.parametrize("is_cut_off", [True, False])
def test_init_ends_by_naming_a_task_that_was_cut_off_and_its_command(world, is_cut_off):
    agent = Claude(world, False)
    agent.ask(COUPONS)
    run_out(agent) if is_cut_off else agent.finish("They apply.")
    ending = "\n".join(world.run("init", "--yes", cwd=world.home).stdout.splitlines()[-2:])
    assert (COUPONS in ending) == is_cut_off
    assert ending.endswith(f" continue {listed(world, COUPONS)['id']}") == is_cut_off


def test_a_closed_task_goes_to_nobody_until_it_is_reopened(world):
    leave_at_limit(world, COUPONS)
    task = listed(world, COUPONS)["id"]
    assert COUPONS in world.run("handoff", "--close", task).stdout
    session = world.session()
    assert unfinished(world) == [] and session.start() == session.prompt("continue") == ""
    session.reply("There is nothing to go on with.")
    world.run("handoff", "--reopen", task)
    assert COUPONS in unfinished(world)[0] and COUPONS in task_in(world.handoff())


def test_a_task_is_closed_and_reopened_from_wherever_it_was_listed(world):
    leave_at_limit(world, COUPONS)
    task = listed(world, COUPONS)["id"]
    world.run("handoff", "--close", task, cwd=world.home)
    assert unfinished(world) == []
    world.run("handoff", "--reopen", task, cwd=world.home)
    assert COUPONS in task_in(world.handoff())


def test_closing_is_undone_by_undo_or_by_more_work_in_its_session(world):
    session = leave_at_limit(world, COUPONS)
    task = listed(world, COUPONS)["id"]
    world.run("handoff", "--close", task)
    world.run("undo")
    assert len(unfinished(world)) == 1
    world.run("handoff", "--close", task)
    session.prompt("Try again.")
    assert len(unfinished(world)) == 1


def test_closing_an_unknown_task_fails_and_closes_nothing(world):
    leave_at_limit(world, COUPONS)
    refused = world.run("handoff", "--close", "0badf00d", check=False)
    assert refused.returncode and "0badf00d" in refused.stderr and len(unfinished(world)) == 1
