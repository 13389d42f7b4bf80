"""Finding earlier work: `why`, `log`, filters on `search`, and pointers at a prompt."""

import os
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.harness import World, assert_in_order
from tests.support.remembering import day, tool, worked
from tests.support.transcript_builders import Codex

ERROR = "TypeError: unsupported operand types for the discount and the subtotal"
ROUNDING = ("Round prices half up", "Added round_half_up, which every price now goes through.")


@pytest.fixture(scope="module")
def shop(tmp_path_factory, runtime):
    """Three sessions: 40 days ago, 7 days ago and today."""
    world = World(tmp_path_factory.mktemp("history").resolve(), runtime)
    (world.project / "src").mkdir()
    for name in ("cart.py", "tax.py"):
        (world.project / "src" / name).touch()
    first = worked(
        world,
        ("Why are totals off?", "Floats lose cents."),
        (*ROUNDING, "src/cart.py"),
        days=40,
    )
    first.shell('git commit -am "Round prices"', "[main 1a2b3c4] Round prices")
    worked(
        world,
        (f"The checkout dies:\n{ERROR}", "The discount was a string.", "src/cart.py", "src/tax.py"),
        ("Drop the old exporter", "Removed legacy_export_rows.", "src/export.py"),
        branch="vouchers",
        days=7,
    )
    codex = Codex(world)
    codex.prompt("Describe the discount in the guide")
    codex.result(codex.call("apply_patch", input="*** Begin Patch\n*** Add File: guide.md\n"), "ok")
    codex.reply("The guide has it.")
    world.run("import", "sessions")
    world.run("maintain")
    return world


def test_why_tells_a_files_turns_newest_first(shop):
    newer, older = shop.json("why", "src/cart.py")
    assert (newer["turn"], newer["branch"], newer["commit"]) == (1, "vouchers", "")
    assert (older["turn"], older["said"]) == (2, ROUNDING[1])
    assert older["asked"].endswith(ROUNDING[0])
    assert (older["agent"], older["commit"]) == ("claude-code", "1a2b3c4 Round prices")
    story = shop.run("why", "src/cart.py").stdout
    assert_in_order(story, day(7), "Claude Code", "was a string", day(40), "half up", "1a2b3c4")
    assert older["session"] in str(tool(shop, "why", path="src/cart.py"))


def test_why_takes_a_folder_a_name_and_a_path_from_where_one_stands(shop):
    assert len(shop.json("why", "src/")) == 3
    expected = shop.json("why", "src/tax.py")
    assert len(expected) == 1
    assert shop.json("why", "tax.py") == expected
    assert shop.json("why", "./tax.py", cwd=shop.project / "src") == expected
    assert shop.json("why", shop.project / "src" / "tax.py") == expected
    assert "No recorded session" in shop.run("why", "src/ta").stdout


def test_a_line_that_only_announces_a_files_changes_is_told_with_the_first(world):
    reply = "All of the tests pass. These are the changes made to cart.py:\n\n- Totals are in cents"
    worked(world, ("Fix the totals", reply, "cart.py"))
    world.run("import", "sessions")
    assert "Totals are in cents" in world.json("why", "cart.py")[0]["said"]


@pytest.mark.skipif(not shutil.which("git", path="/usr/bin:/bin"), reason="needs git")
def test_why_follows_a_line_through_blame_and_a_renaming(world):
    def git(*words, days=0):
        when = (datetime.now(UTC) - timedelta(days)).isoformat()
        env = world.env | {"GIT_AUTHOR_DATE": when, "GIT_COMMITTER_DATE": when}
        who = ("-c", "user.name=Dev", "-c", "user.email=dev@example.com")
        subprocess.run(["git", *who, *words], cwd=world.project, env=env, check=True)

    shutil.rmtree(world.project / ".git")
    git("init", "-qb", "main")
    for days, name in ((9, "total"), (6, "discount"), (3, "shipping")):
        worked(world, (f"Add the {name} to the cart", "Added.", "cart.py"), days=days)
        with (world.project / "cart.py").open("a") as file:
            file.write(f"{name} = 0\n")
        if name != "shipping":
            git("add", "cart.py")
            git("commit", "-qm", f"Add {name}", days=days - 1)
    world.run("import", "sessions")
    for line, name in enumerate(("total", "discount", "shipping"), 1):
        [change] = world.json("why", f"cart.py:{line}")
        assert name in change["asked"]
        assert change["commit"].partition(" ")[2] == ("" if line == 3 else f"Add {name}")
    assert "can't blame line 9" in world.run("why", "cart.py:9", check=False).stderr
    git("mv", "cart.py", "basket.py")
    git("commit", "-qm", "Rename")
    [change] = world.json("why", "basket.py:2")
    assert "discount" in change["asked"]


def test_log_lists_work_by_day_with_outcome_branch_and_commits(shop):
    assert [entry["day"] for entry in shop.json("log")] == [day(0)]
    text = shop.run("log", "--since", "60d").stdout
    assert_in_order(text, day(0), "Codex", day(7), "vouchers", day(40), "Committed 1a2b3c4")
    [entry] = shop.json("log", "--since", day(41), "--until", day(40))
    assert (entry["title"], entry["outcome"]) == ("Round prices", "Committed 1a2b3c4 Round prices")
    assert "- shop: " in shop.run("log", "--all", cwd=shop.home).stdout
    assert "vouchers" in str(tool(shop, "log", since="last week"))
    assert "is no date" in shop.run("log", "--since", "whenever", check=False).stderr


@pytest.mark.parametrize(
    ("words", "ago"),
    [
        (["discount", "--since", "2d"], 0),
        (["discount", "--until", "yesterday"], 7),
        (["discount", "--agent", "codex"], 0),
        (["discount", "--branch", "vouchers"], 7),
        (["discount", "--file", "src/tax.py"], 7),
        (["discount last week"], 7),
        (["what did I do last week"], 7),
    ],
)
def test_search_keeps_to_its_filters(shop, words, ago):
    [hit] = shop.json("search", *words)
    assert (hit["date"][:10], hit["turn"]) == (day(ago), 1)


def test_last_week_beside_a_date_is_not_counted_from_today(shop):
    hits = shop.json("search", f"floats discount last week, as of {day(40)}")
    assert day(40) in [hit["date"][:10] for hit in hits]


def test_a_hit_names_its_turn(shop):
    [hit] = shop.json("search", "old exporter")
    assert (hit["turn"], hit["id"]) == (2, f"{hit['session']}:2")
    assert hit["id"] in shop.run("search", "old exporter").stdout


def test_a_prompt_that_returns_to_earlier_work_is_told_no_guess(shop):
    session = shop.session(env={"AI_MEMORY_DATA_DIR": str(copy_of(shop))})
    assert session.prompt(f"This is back in round_half_up:\n{ERROR}") == ""


def copy_of(world):
    return shutil.copytree(world.data, world.temp / os.urandom(4).hex())


def test_the_front_page_tells_a_newcomer_of_the_project(world):
    session = worked(world, ("can you round prices half up?", "Done.", "cart.py"), days=1)
    session.ago = timedelta(0)
    session.prompt("And in the invoice")
    session.shell("make test", "3 passed")
    session.reply("Done too.")
    world.run("import", "sessions")
    world.run("remember", "Never push to main.")
    [page] = world.data.glob("pages/*/_overview.md")
    text = page.read_text(encoding="utf-8")
    assert_in_order(
        text, "# shop", "Never push", "`make test`", "round prices half", "`cart.py`: 1"
    )
    assert text.count("[[sessions/") == 1
    assert world.json("lint") == []
    page.write_text("Ours now.\n", encoding="utf-8")
    world.run("remember", "Never rebase.")
    assert page.read_text(encoding="utf-8") == "Ours now.\n"


# Which of a long session's turns a search names


FILLER = [(f"Rename field {n}", "Renamed.") for n in range(3)]


def test_a_question_finds_both_turns_that_answer_it_and_a_word_finds_the_session_once(world):
    worked(
        world,
        ("Should refunds restock the warehouse?", "Only unopened goods."),
        *FILLER,
        ("Make refunds restock the warehouse", "They do now."),
    )
    world.run("import", "sessions")
    hits = world.json("search", "when does a refund restock our warehouse")
    assert sorted(hit["turn"] for hit in hits) == [1, 5]
    assert len(world.json("search", "refunds")) == 1


def test_a_turn_on_the_subject_beats_a_long_one_that_has_the_words_in_passing(world):
    survey = [f"Module {n} is in order, and needs nothing more. " * 6 for n in range(30)]
    survey[9] += "Refunds restock."
    survey[20] += "Warehouse."
    worked(world, ("Review it all", "\n".join(survey)), ("Refunds?", "They restock."), *FILLER)
    world.run("import", "sessions")
    assert world.json("search", "restock refund warehouse")[0]["turn"] == 2


@pytest.mark.parametrize("read", [["log"], ["sessions"], ["why", "cart.py"], ["memories"]])
def test_a_search_finds_the_words_that_another_read_had_no_need_of(world, read):
    session = world.session()
    session.prompt("Fix the cart total")
    session.reply("It is fixed.")
    assert "cart total" in world.run("search", "cart").stdout
    session.prompt("Now rename the walrus module")
    session.reply("It is renamed.")
    world.run(*read)
    [hit] = world.json("search", "walrus")
    assert hit["turn"] == 2
    assert "walrus" in world.run("read-page", hit["path"]).stdout


def test_a_person_is_shown_the_latest_sessions_and_a_program_all(world):
    for number in range(201):
        world.session().prompt(f"Rename flag number {number}")
    world.pass_time(minutes=1)
    world.session().prompt("Fix the cart total")
    heading, *rows, note = world.run("sessions").stdout.splitlines()
    assert (len(rows), "--limit" in note, "Fix the cart total" in rows[0]) == (200, True, True)
    assert len(every := world.json("sessions")) == 202
    assert world.json("sessions", "-n", "3") == every[:3]  # many share one second
    assert len(world.run("sessions", "--limit", "300").stdout.splitlines()) == 1 + 202
    assert [entry["title"] for entry in world.json("sessions", "-n", "1")] == ["Fix the cart total"]


def test_a_wording_that_ends_within_a_word_is_still_found_word_for_word(world):
    filler = "The rest of this line is about nothing. " * 12
    lines = [f"Alpha then beta. {filler}", f"Only a gam. {filler}", filler * 2]
    body = "\n\n".join((*lines, f"Here is alpha beta gamma. {filler}"))
    world.run("write-page", "--path", "greek", "--body", body)
    assert "alpha beta gamma" in world.json("search", "alpha beta gam")[0]["snippet"]
