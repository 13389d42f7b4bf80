"""`why` names the turn that really changed a file, or says that it can't know."""

import time

import pytest

from tests.support import players
from tests.support.remembering import imported, tool, worked
from tests.support.repositories import new_repository
from tests.support.serving import Server
from tests.support.syncing import GIT

REQUEST = "Round each of the prices half up, to a whole cent"
needs_git = pytest.mark.skipif(not GIT, reason="needs git")


@pytest.mark.parametrize(
    "command",
    [
        "sed -i 's/round/half_up/' src/cart.py",
        "cat > src/cart.py <<'EOF'\ntotal = 0\nEOF",
        "git mv basket.py src/cart.py",
        "cd src && cp ../basket.py cart.py",
    ],
    ids=["sed", "redirection", "mv", "cd"],
)
def test_a_change_by_a_shell_command_is_found(world, command):
    session = worked(world, days=1)
    for prompt, typed in (("Show me the cart", "cat src/cart.py"), (REQUEST, command)):
        session.prompt(prompt)
        session.shell(typed)
        session.reply("Done.")
    imported(world, ("What is in src/cart.py?", "The total."))
    [change] = world.json("why", "src/cart.py")
    assert (change["turn"], change["asked"], change["is_sure"]) == (2, REQUEST, True)


@pytest.mark.parametrize(
    ("command", "path", "count"),
    [
        ("cp cart.py backup/", "cart.py", 0),
        ("cp cart.py /tmp/shop/", "cart.py", 0),
        ("cp cart.py backup/", "backup/cart.py", 1),
        ("mkdir lib && git mv cart.py lib/", "lib/cart.py", 1),
    ],
)
def test_a_copy_or_move_into_a_folder_changes_the_file_there(world, command, path, count):
    (world.project / "cart.py").touch()
    session = world.session()
    session.prompt(REQUEST)
    session.shell(command)
    session.reply("Done.")
    assert len(world.json("why", path)) == count


@pytest.mark.parametrize("player", [players.Claude, players.Codex])
def test_a_subagents_change_goes_to_the_turn_that_started_it(world, player):
    session = player(world, is_hooked=False)
    session.ask("How are requests limited?")
    session.finish("They aren't.")
    session.ask(asked := "Add a rate limiter to the public API")
    session.delegate("limiter.py")
    session.finish("It is in.")
    world.run("import", "sessions")
    [change] = world.json("why", "limiter.py")
    assert (change["turn"], change["asked"]) == (2, asked)


def test_a_bare_continue_is_told_with_the_request_that_it_carried_on(world):
    imported(world, (REQUEST, "Shall I?"), ("yes", "Begun."), ("continue", "Done.", "cart.py"))
    [change] = world.json("why", "cart.py")
    assert change["turn"] == 3 and change["asked"].startswith(REQUEST)


def test_so_is_one_in_another_agents_session(world):
    first = world.session()
    first.prompt(REQUEST)
    first.hit_limit()
    second = world.session("codex")
    second.start()
    second.prompt("continue")
    second.edit("cart.py")
    second.reply("Done.")
    [change] = world.json("why", "cart.py")
    assert change["agent"] == "codex" and change["asked"].startswith(REQUEST)


def test_a_short_request_of_its_own_is_not_joined_to_the_one_before(world):
    imported(world, (REQUEST, "Done.", "cart.py"), ("Move tax.py to lib", "Moved.", "tax.py"))
    assert [change["asked"] for change in world.json("why", "tax.py")] == ["Move tax.py to lib"]


def changed_unseen(world, command):
    """cart.py changes in the first of two turns, and only git sees it."""
    world.project = new_repository(world, "till")
    session = world.session()
    session.start()
    session.prompt(REQUEST)
    time.sleep(0.05)
    (world.project / "cart.py").write_text("total = 0\n")
    session.shell(command)
    session.reply("Done.")
    session.prompt("Thanks, and what is a coupon?")
    session.reply("A discount.")
    session.end()
    world.run("maintain")


@needs_git
def test_a_guess_is_called_one_in_every_front_end(world):
    changed_unseen(world, "python tools/generate.py")
    [change] = world.json("why", "cart.py")
    assert (change["turn"], change["is_sure"]) == (1, False) and change["doubt"]
    assert change["doubt"] in world.run("why", "cart.py").stdout
    assert tool(world, "why", path="cart.py")["changes"][0]["doubt"] == change["doubt"]
    with Server(world) as server:
        assert "only git saw" in server.get("/web/w/default/till/why?path=cart.py").text


@needs_git
def test_a_turn_that_only_looked_is_not_blamed(world):
    changed_unseen(world, "git status")
    assert "No recorded session" in world.run("why", "cart.py").stdout
    assert tool(world, "why", path="cart.py")["changes"] == []


def write_cart(world, text):
    time.sleep(0.05)
    (world.project / "cart.py").write_text(text)


@needs_git
def test_an_edit_by_hand_after_a_turn_ended_blames_no_turn(world):
    world.project = new_repository(world, "till")
    session = world.session()
    session.start()
    session.prompt("Run the checks on the cart")
    session.shell("python cart.py")
    session.reply("They pass.")
    write_cart(world, "total = 1\n")
    session.prompt("Thanks, and what is a coupon?")
    session.reply("A discount.")
    session.end()
    world.run("maintain")
    assert world.json("why", "cart.py") == []


@needs_git
def test_a_scripts_change_to_a_file_that_an_earlier_turn_edited_is_found(world):
    world.project = new_repository(world, "till")
    session = world.session()
    session.start()
    session.prompt(REQUEST)
    write_cart(world, "total=1\n")
    session.edit("cart.py")
    session.reply("Done.")
    session.prompt("Format everything with the script")
    write_cart(world, "total = 1\n")
    session.shell("sh format.sh")
    session.reply("Formatted.")
    session.end()
    world.run("maintain")
    assert sorted(change["turn"] for change in world.json("why", "cart.py")) == [1, 2]
