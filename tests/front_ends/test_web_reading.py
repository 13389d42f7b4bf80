"""Finding and reading past work on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import re
from datetime import datetime, timedelta, timezone

import pytest

from ai_memory import passages_of, split_front_matter
from tests.support.browsing import browser, folder, person, server  # noqa: F401
from tests.support.harness import World, assert_in_order
from tests.support.long_session import FAILING_TURNS, RARE_TURN, RARE_WORD, write_long_session
from tests.support.serving import Server

pytestmark = pytest.mark.system

FILLER = "\n\n".join(f"Paragraph {n} says little, and says it at some length." for n in range(300))


@pytest.fixture(scope="module")
def shop(server):
    """A project with a session of 500 turns."""
    world = server.world
    write_long_session(world, world.project)
    world.run("import", "sessions")
    world.run("maintain")
    return world.project


def open_long_session(person, shop):
    person.open(shop)
    person.follow("Move modules up to 25", "Its page", "Read it as a conversation")


def test_a_session_of_500_turns_comes_in_parts_and_any_turn_can_be_reached(person, shop):
    open_long_session(person, shop)
    assert "Turns 1 to 10 of 500" in person.text() and "rg -n" not in person.text()
    person.unfold("5 steps")
    assert "rg -n module_1 " in person.text()
    person.follow("Last turn")
    assert person.sees("#turn-500") and "Committed a000500" in person.text("#turn-500")
    person.unfold("500 turns")
    person.follow("250. Move module 250")
    assert person.sees("#turn-250")


def test_the_last_failure_is_one_click_off_and_the_others_are_listed(person, shop):
    open_long_session(person, shop)
    person.follow("Last failure")
    assert person.sees(":target") and f"test_{FAILING_TURNS[-1]}.py" in person.text(":target")
    person.unfold(f"{len(FAILING_TURNS)} failures")
    person.follow(f"Turn {FAILING_TURNS[0]}: ")
    assert person.sees(":target") and f"test_{FAILING_TURNS[0]}.py" in person.text(":target")


def test_the_work_is_on_the_first_screen_and_a_file_leads_to_its_turns(person, shop):
    person.open(shop)
    assert person.sees("#work ~ .rows a")
    person.follow("src/module_")
    person.follow("Move module")
    assert person.sees(":target") and "I moved module_" in person.text(":target")


def test_a_hit_lands_on_its_turn_and_filters_narrow_the_hits(person, shop):
    person.open(shop)
    person.search(RARE_WORD)
    person.unfold("Filters")
    for agent, count in (("codex", 0), ("claude-code", 1)):
        person.page.get_by_label("Agent").fill(agent)
        person.press("Filter")
        assert person.page.locator(".rows > li").count() == count
    person.follow("Move modules")
    assert person.sees(f"#turn-{RARE_TURN} mark") and person.text("mark") == RARE_WORD


def test_a_hit_outside_the_conversation_does_not_open_all_of_it(person, shop):
    open_long_session(person, shop)
    person.follow("Its page")
    [page] = shop.parent.glob(f"data/pages/*/sessions/{person.page.url.rpartition('/')[2]}")
    passages = passages_of(split_front_matter(page.read_text("utf-8"))[1])
    number = next(n for n, passage in enumerate(passages, 1) if "Last task:" in passage)
    person.page.goto(f"{person.page.url}?q=task&at={number}#hit")
    assert person.sees("#hit") and "module_250" not in person.text("article")


@pytest.mark.parametrize("place", ["page", "prompt", "reply"])
def test_a_hit_far_down_a_long_text_is_in_the_window(person, server, folder, place):
    text = f"{FILLER[:3500]}.\n\nThe wombat sleeps by day.\n\n{FILLER[:2000]}."
    texts = {"prompt": "Explain it.", "reply": "Done.", "page": "Short."} | {place: text}
    session = server.work(folder, texts["prompt"], texts["reply"])
    session.prompt("Thanks.")
    server.write_page("long.md", texts["page"], cwd=folder)
    server.world.run("maintain")
    person.open(folder)
    person.search("sleeping wombats")
    person.page.locator(".rows a").first.click()
    person.page.wait_for_load_state()
    assert person.sees("mark:text-is('wombat')")


def test_a_link_to_a_heading_lands_on_it(person, server, folder):
    server.write_page("tax.md", f"# Tax\n\n{FILLER}\n\n## Rounding `up`\n\n{FILLER}", cwd=folder)
    server.write_page("money.md", "See [[tax#Rounding up]].", cwd=folder)
    person.open(folder, "p/money.md")
    person.follow("tax#Rounding")
    assert person.sees("article h2")


def test_projects_of_one_name_are_told_apart_by_their_folders(person, server):
    twins = [server.world.repository(f"{owner}/cli") for owner in ("ann", "bob", "cy")]
    for twin in twins:
        server.work(twin, f"Set up the parser for {twin.parent.name}.")
    for twin in twins:
        person.page.goto(f"{server.url}/web")
        person.page.locator("#projects + ul li", has_text=str(twin)).locator("a").click()
        assert f"for {twin.parent.name}." in person.text("#tasks")


def test_an_empty_search_offers_the_other_projects(person, server, shop, folder):
    server.work(folder, "Set it up.")
    person.open(folder)
    person.search(RARE_WORD)
    assert "Nothing matches" in person.text()
    person.follow("Search all projects")
    assert "shop" in person.row(RARE_WORD).inner_text()


def test_a_search_with_many_hits_offers_more(person, server, folder):
    for n in range(20):
        server.write_page(f"{n}.md", f"The numbat, part {n}.", cwd=folder)
    person.open(folder)
    person.search("numbat")
    person.follow("More hits")
    assert person.page.locator(".rows > li").count() == 20


def test_a_hit_from_before_its_project_had_a_remote_still_opens(person, server, folder):
    server.work(folder, "Set it up.")
    server.write_page("early.md", "# Early\n\n消費税 is rounded down.", cwd=folder)
    remote = f'[remote "origin"]\n\turl = git@example.com:team/{folder.name}.git\n'
    (folder / ".git" / "config").write_text(remote, "utf-8")
    server.work(folder, "Push it.")
    person.page.goto(f"{server.url}/web")
    person.search("消費")
    person.follow("Early")
    assert (person.text("h1"), person.text("mark")) == ("Early", "消費")


def test_a_table_in_a_reply_is_not_poured_into_the_days_work(person, server, folder):
    table = "| Case | Result |\n|---|---|\n| empty cart | passes |"
    server.work(folder, "Check the cases.", f"Here is how they went:\n\n{table}\n\nAll pass now.")
    server.world.run("maintain")
    person.open(folder)
    assert "All pass now." in person.text() and "|" not in person.text()


def test_an_empty_store_names_the_next_step_that_is_left(person, tmp_path, runtime):
    world = World(tmp_path.resolve(), runtime)
    with Server(world) as empty:
        page = person.page.context.browser.new_page(java_script_enabled=False)
        page.goto(empty.link)
        assert page.inner_text("main code").endswith("install-hooks --apply")
        world.run("install-hooks", "--agent", "claude-code", "--apply")
        page.reload()
        assert page.inner_text("main code").endswith("import sessions")
        page.close()


def test_times_are_local(person, server, folder):
    server.work(folder, "Set it up.")
    [session] = server.api(f"workspaces/default/projects/{folder.name}/sessions")
    began = datetime.fromisoformat(session["began"]).astimezone(timezone(timedelta(hours=9)))
    person.open(folder, f"s/{session['id']}")
    assert f"{began:%Y-%m-%d %H:%M}" in person.text()
    (server.world.home / ".claude").mkdir(exist_ok=True)
    person.follow("Health")
    assert re.search(r"last event: [\d-]{10} \d\d:\d\d\n", person.text())


def test_statistics_are_readable_have_totals_and_follow_new_work(person, server, folder):
    session = server.work(folder, "Build it.")
    call = {"tool_name": "Bash", "tool_input": {"command": "make"}, "tool_response": {}}
    session.send("post-tool-use", **call, duration_ms=1_022_038)
    for _ in range(2):
        server.work(folder, "Set it up.", agent="codex")
    person.open(folder, "stats")
    assert_in_order(person.text(), "In all: 3 sessions", "17 min 2 s", "Unknown: no transcript")
    one, two = (bar.bounding_box()["width"] for bar in person.page.locator("rect").all()[:2])
    assert two == pytest.approx(2 * one, 0.01)
    session.shell("pytest -q", "1 failed", status=1)
    person.page.reload()
    assert "pytest -q" in person.text("#failing_commands + *")
