"""The repository in a handoff: each check's last result, commits, and what git has now."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import WINDOWS, assert_in_order, section, snapshot, task_in
from tests.support.stories import NEW_TASK

GOAL = "Fix the tax rules."
FAILURE = "FAILED tax.py::test_eu - assert 19 == 21\n1 failed"
PULL_REQUEST = "https://github.com/team/shop/pull/41"
GIT = shutil.which("git")


@pytest.fixture
def session(world):
    session = world.session()
    session.prompt(GOAL)
    return session


def repository(world):
    text = section(world.handoff(), "Repository")
    assert text
    return text


# Checks


@pytest.mark.parametrize(
    ("failing", "passing", "is_fixed"),
    [
        ("pytest tests/test_tax.py::test_eu", "pytest -q", True),
        ("go test ./tax -run TestEU", "go test ./...", True),
        ("CI=1 uv run pytest tests/test_tax.py", "make test", False),
        ("pytest -q", "pytest tests/test_cart.py", False),
        ("npm run test:e2e", "npm run test", False),
        ("pytest -q", "ruff check .", False),
        ("cd packages/api && npm test", "cd packages/web && npm test", False),
        ("cd packages/api && npm test", "cd ./packages/api/ && npm test", True),
        ("pytest", "cd plugins/foo && pytest", False),
        ("cd packages/api && npm test", "cd {project} && npm test", False),
        ("pytest cart.py tax.py", "pytest cart.py", False),
        ("pytest cart.py tax.py", "pytest tax.py", False),
        ("pytest -q", "pytest --collect-only -q", False),
        ("cargo test", "cargo test --no-run", False),
        ("tsc --noEmit", "tsc --noEmit --listFiles", True),
        ("pytest -q", "git stash && pytest -q; git stash pop", False),
        ("make test", "make test > log 2>&1 &", False),
        ("cargo build", "cargo test", False),
        ("cargo +nightly clippy", "cargo clippy", True),
        ("go test ./...", "cd ../main && go test ./...", False),
        ("go test ./tax", "go test ./tax -run TestUS", False),
        ("pytest tax.py", "pytest tax.py -k us", False),
        ("pytest tax.py", "pytest cart.py tax.py", True),
        ("pytest tests/test_tax.py", "pytest tests", True),
        ("pytest", "pytest -k us", False),
        ("npx jest src/tax.test.ts", "npm test", False),
        ("npm test", "npm run test", True),
        ("npx tsc --noEmit", "npm run typecheck", False),
        ("mvn -pl api test", "./mvnw clean verify", False),
        ("./mvnw clean test", "mvn test", True),
        ("pnpm --filter web test", "pnpm --filter api test", False),
        ("pytest", "pytest tax.py::test_eu", False),
        ("pytest", "pytest tax.py::test_us", False),
        ("docker compose exec web pytest", "npm test", False),
        ("pytest", "docker compose exec web pytest", True),
        ("pytest", "git commit -m 'run pytest'", False),
        ("pytest", "pushd ../coupons && pytest && popd", False),
        ("pytest", "cd $OTHER && pytest", False),
        ("go test ./...", "go test .", False),
        ("go test .", "go test ./...", True),
        ("go test ./...", "go test -short ./...", False),
        ("go test -short ./...", "go test ./...", True),
        ("cargo test", "cargo test --lib", False),
        ("cargo test --workspace", "cargo test", False),
        ("cargo test", "cargo test --workspace", True),
        ("mvn verify", "mvn verify -DskipTests", False),
    ],
)
def test_a_failure_stays_until_that_check_passes_in_its_folder(
    world, session, failing, passing, is_fixed
):
    session.shell(failing, FAILURE, status=1)
    session.shell(passing.format(project=world.project.as_posix()), "8 passed")
    assert ("assert 19 == 21" not in repository(world)) == is_fixed


@pytest.mark.parametrize(
    ("away", "back"), [("git stash", "git stash pop"), ("git checkout old", "git checkout main")]
)
def test_a_pass_on_other_code_clears_no_failure(world, session, away, back):
    session.edit("tax.py")
    session.shell("pytest", FAILURE, status=1)
    head = world.project / ".git" / "HEAD"
    for command, branch in ((away, "old"), ("pytest", "old"), (back, "main")):
        if "checkout" in away:
            head.write_bytes(f"ref: refs/heads/{branch}\n".encode())
        session.shell(command, "8 passed" if command == "pytest" else "")
    assert "`pytest` FAILED" in (text := repository(world)) and "8 passed" not in text


def test_four_failures_all_stand_beside_a_narrow_pass(world, session):
    for command in (failing := ("pytest", "npm test", "mypy .", "ruff check .")):
        session.shell(command, "1 failed", status=1)
    session.shell("pytest tax.py::test_us", "1 passed")
    text = repository(world)
    assert all(f"`{command}` FAILED" in text for command in failing) and "test_us` passed" in text


@pytest.mark.parametrize(
    ("command", "output", "said"),
    [
        ("python -m unittest", "ERROR:root:bad row\nRan 4 tests in 0.1s\n\nOK", "` passed"),
        ("npx eslint .", "✖ 3 problems (0 errors, 3 warnings)", "` passed"),
        ("dotnet test", "Passed!  - Failed:     0, Passed:    31", "` passed"),
        ("dotnet test", "Failed!  - Failed:     2, Passed:    29", "` FAILED"),
        ("mvn test", "[INFO] BUILD SUCCESS", "` passed"),
        ("cargo test", "test result: ok. 14 passed\ntest result: ok. 0 passed", "14 passed"),
        ("make test", "", "` ran, exit status unknown"),
    ],
)
def test_without_an_exit_status_the_runners_verdict_counts(world, command, output, said):
    session = world.session("codex")
    session.prompt(GOAL)
    session.tool("Bash", output, command=command)
    assert said in repository(world)


def test_starting_a_failed_check_again_in_the_background_clears_nothing(world, session):
    session.shell("pytest", FAILURE, status=1)
    session.tool("Bash", {"stdout": ""}, command="pytest", run_in_background=True)
    assert "`pytest` FAILED" in repository(world)


def test_a_check_says_whether_edits_followed_and_in_which_turn_it_ran(world, session):
    session.edit("tax.py")
    session.shell("pytest", "8 passed")
    assert repository(world).endswith("`pytest` passed: 8 passed")
    session.reply("They are fixed.")
    session.prompt(NEW_TASK)
    session.edit("orders.py")
    world.pass_time(minutes=11)  # so that the first window no longer holds it
    assert repository(world).endswith("8 passed (in turn 1; files were edited since)")


@pytest.mark.parametrize("has_edits", [True, False])
def test_a_failure_of_long_ago_stands_and_says_whether_edits_followed(world, session, has_edits):
    session.edit("tax.py")
    session.shell("pytest", FAILURE, status=1)
    for number in range(8):
        session.reply("Done.")
        session.prompt(f"Now look at report {number}.")
    if has_edits:
        session.edit("orders.py")
    text = repository(world)
    assert "`pytest` FAILED" in text and "(in turn 1" in text
    assert ("files were edited since" in text) == has_edits


def test_an_edit_that_failed_outdates_no_check(world, session):
    session.shell("pytest", "8 passed")
    call = {"tool_name": "Edit", "tool_input": {"file_path": "tax.py"}}
    session.send("post-tool-use-failure", **call, error="String to replace not found in file.")
    assert repository(world).endswith("`pytest` passed: 8 passed")


# Commits and pull requests, as the session's commands tell of them


def test_without_git_the_sessions_own_record_is_given_and_not_called_the_present(world, session):
    session.shell("git commit -m 'Fix EU tax'", "[fix-tax 1a2b3c4] Fix EU tax\n 1 file changed")
    session.shell("git push && gh pr create --fill", PULL_REQUEST)
    session.shell("git commit -am 'Round half up'", "[fix-tax 5d6e7f8] Round half up")
    session.edit("tax.py")
    handoff = world.handoff()
    text = section(handoff, "Repository, as the session left it")
    assert f"Branch `fix-tax`, with pull request {PULL_REQUEST}" in text and "tax.py" in text
    assert "on this branch, newest first: 5d6e7f8 Round half up; 1a2b3c4 Fix EU tax" in text
    assert "Uncommitted" not in handoff and "push" not in text


def test_a_file_that_was_removed_or_lies_elsewhere_is_not_given_as_uncommitted(world, session):
    outside = world.project.anchor + "srv/library/pack.py"
    for path in ("lib/cycle.py", "again.py", "kept.py"):
        session.edit(path)
    session.tool("Edit", {}, file_path=outside)
    session.shell("cd lib && rm -f ./cycle.py")
    session.shell("rm again.py && git rm --cached kept.py")
    session.edit("again.py")
    text = repository(world)
    assert "- Edited, latest first: again.py, kept.py\n" in text
    assert text.endswith("- Edited, and then removed or reverted: lib/cycle.py")
    assert "outside this project, committed or not: " + Path(outside).as_posix() in text


def test_a_commit_that_was_reset_or_amended_is_gone(world, session):
    session.shell("git commit -am 'Fix txa'", "[main 0a0b0c0] Fix txa")
    session.shell("git commit --amend -m 'Fix tax' && git push", "[main 1a2b3c4] Fix tax")
    session.shell("git commit -am 'Try floats'", "[main 5d6e7f8] Try floats")
    session.shell("git reset --hard HEAD~1")
    assert repository(world).endswith("branch, newest first: 1a2b3c4 Fix tax")


# Real git


@pytest.fixture
def git(world):
    """Makes the project a real repository on `rounding`, all of which its remote has."""
    if not GIT:
        pytest.skip("needs git")

    def git(*arguments):
        author = ("-c", "user.name=Dev", "-c", "user.email=dev@example.com")
        options = {"cwd": world.project, "env": world.env, "capture_output": True, "check": True}
        return subprocess.run([GIT, *author, *arguments], **options).stdout.decode().strip()

    world.env["PATH"] = str(Path(GIT).parent)
    shutil.rmtree(world.project / ".git")
    write(world, "tax.py", "a\nb\nc\n")
    write(world, "old.py", "a\n")
    write(world, ".gitignore", "build/\n")
    git("init", "-b", "rounding")
    git("add", ".")
    git("commit", "-m", "Start")
    git("remote", "add", "origin", "https://git.example/team/shop.git")
    git("update-ref", "refs/remotes/origin/rounding", "HEAD")
    return git


def write(world, name, text):
    path = world.project / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())


def shown(world, **options):
    """A hook gives git a tenth of a second, and the command waits for it."""
    return world.json("handoff", **options)["handoff"]["text"]


def now(world):
    text = section(shown(world), "Repository now")
    assert text
    return text


def test_uncommitted_files_come_with_the_size_of_each_change(world, git, session):
    write(world, "tax.py", "a\nB\nc\nd\n")
    session.edit("tax.py")
    write(world, "staged.py", "a\nb\n")
    git("add", "staged.py")
    write(world, "docs/税 率.md", "a\n")
    (world.project / "old.py").unlink()
    before = snapshot(world.project)
    text = now(world)
    assert "- Branch `rounding`" in text and "- Uncommitted: tax.py (+2 -1), " in text
    for change in ("staged.py (+2 -0)", "docs/税 率.md (new)", "old.py (deleted)"):
        assert change in text
    assert "not pushed" not in text and snapshot(world.project) == before


def test_what_happened_after_the_session_is_told_as_git_has_it(world, git, session):
    write(world, "tax.py", "a\n")
    session.edit("tax.py")
    session.end()
    git("commit", "-am", "Fix EU tax")
    git("checkout", "-b", "release")
    git("commit", "--allow-empty", "-m", "Round half up")
    newest, older = git("log", "-2", "--format=%h").split()
    text = now(world)
    assert_in_order(text, "- Branch `release`", "was on branch `rounding`", "Uncommitted: nothing")
    assert_in_order(text, "not pushed", f"{newest} Round half up; {older} Fix EU tax")
    assert "Start" not in text
    git("update-ref", "refs/remotes/origin/release", "HEAD")
    assert "not pushed" not in now(world)


def test_without_a_remote_no_commit_is_called_unpushed(world, git):
    git("remote", "remove", "origin")
    world.session().prompt(GOAL)
    assert "push" not in now(world)


def test_ignored_paths_are_not_named(world, git):
    write(world, ".ai-memory.toml", '[capture]\nignore_paths = ["hr/**"]\n')
    write(world, "hr/salaries.csv", "a\n")
    git("add", ".")
    git("commit", "-m", "Settings")
    world.session().prompt(GOAL)
    for name in ("hr/salaries.csv", "hr/reviews.txt", "build/bundle.js", "tax.py"):
        write(world, name, "changed\n")
    handoff = shown(world)
    assert "- Uncommitted: tax.py (+1 -3)\n" in handoff
    assert not any(word in handoff for word in ("salaries", "reviews", "bundle"))


def test_of_many_uncommitted_files_the_sessions_own_come_first_and_the_rest_are_counted(
    world, git, session
):
    for number in range(60):
        write(world, f"made/{number:02}.py", "a\n")
    session.edit("made/59.py")
    [line] = [line for line in now(world).splitlines() if "Uncommitted" in line]
    assert line.startswith("- Uncommitted: made/59.py (new), ")
    assert line.endswith(f" and {60 - line.count('(new)')} more")


def test_a_change_made_through_the_shell_outdates_a_check(world, git, session):
    session.shell("pytest", "8 passed")
    write(world, "tax.py", "b\n")
    session.shell("sed -i 's/a/b/' tax.py")
    assert "8 passed (files were edited since)" in now(world)


def assert_is_from_the_record(handoff):
    assert GOAL in task_in(handoff) and "Uncommitted" not in handoff
    assert_in_order(section(handoff, "Repository, as the session left it"), "`rounding`", "tax.py")


def test_where_git_is_missing_or_fails_the_record_is_given(world, git, session):
    session.edit("tax.py")
    assert_is_from_the_record(shown(world, env={"PATH": str(world.temp)}))
    (world.project / ".git" / "index").write_bytes(b"torn")
    assert_is_from_the_record(shown(world))


@pytest.mark.skipif(WINDOWS, reason="the stand-in for git is a shell script")
def test_where_git_hangs_the_record_is_given(world, git, session):
    session.edit("tax.py")
    script = world.temp / "git"
    script.write_text('#!/bin/sh\nwhile [ -e "$0" ]; do /bin/sleep 0.2; done\n', "utf-8")
    script.chmod(0o755)
    world.env["PATH"] = str(world.temp)
    try:
        assert_is_from_the_record(shown(world))
        assert_is_from_the_record(world.handoff())
    finally:
        script.unlink()  # which ends any that still runs


@pytest.mark.skipif(WINDOWS, reason="the stand-in for git is a shell script")
def test_a_session_that_is_not_recorded_waits_no_longer_for_git(world, git, session):
    session.edit("tax.py")
    session.reply("The rules are fixed.")
    script = world.temp / "git"
    script.write_text('#!/bin/sh\nwhile [ -e "$0" ]; do /bin/sleep 0.2; done\n', "utf-8")
    script.chmod(0o755)
    try:
        told = world.handoff(env={"PATH": str(world.temp), "AI_MEMORY_PERSIST": "off"})
    finally:
        script.unlink()  # which ends any that still runs
    assert_is_from_the_record(told)
