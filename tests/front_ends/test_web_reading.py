"""Finding and reading past work on the web page, in Chromium."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import re
from datetime import UTC, datetime, timedelta, timezone

import pytest

from ai_memory import passages_of, split_front_matter
from tests.support.browsing import browser, folder, person, server  # noqa: F401
from tests.support.harness import World, assert_in_order
from tests.support.long_session import FAILING_TURNS, RARE_TURN, RARE_WORD, write_long_session
from tests.support.repositories import git
from tests.support.serving import Server
from tests.support.transcript_builders import Claude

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
    open_first_hit(person, folder, "sleeping wombats")
    assert person.sees("mark:text-is('wombat')")


def open_first_hit(person, folder, words):
    person.open(folder)
    person.search(words)
    person.page.locator(".rows a").first.click()
    person.page.wait_for_load_state()


def test_search_shows_the_answer_that_the_command_gives(person, server, folder):
    answer = "Because the bank needs 25 seconds at night."
    server.work(folder, "Why is the timeout so long?", answer)
    server.world.run("maintain")
    person.open(folder)
    person.search("timeout")
    [hit] = server.world.json("search", "timeout", cwd=folder)
    shown = person.text(".rows .typed")
    assert answer in shown and shown in hit["answer"]


def test_a_hit_at_the_end_of_a_long_code_block_is_in_the_window(person, server, folder):
    server.write_page("code.md", "```\n" + "x = 1\n" * 120 + "gazelle = 2\n```", cwd=folder)
    open_first_hit(person, folder, "gazelle")
    assert person.sees("mark")


@pytest.mark.parametrize("turns", [1, 8])
def test_a_correction_at_the_end_of_a_sessions_page_is_shown_and_found(
    person, server, folder, turns
):
    session = server.session(folder)
    for n in range(turns):
        session.prompt(f"Explain part {n}.")
        session.reply(FILLER[:3000])
    session.end()
    server.world.run("maintain")
    person.open(folder, f"s/{session.fields['session_id']}")
    person.follow("Its page")
    person.unfold("Edit")
    box = person.box("Its Markdown")
    box.fill(box.input_value() + "\n## My note\n\nCorrection: gazelle.\n")
    person.press("Save")
    assert "Correction: gazelle." in person.text("article")
    open_first_hit(person, folder, "gazelle")
    assert person.sees("mark:text-is('gazelle')")


def test_a_japanese_word_of_odd_length_is_marked_whole(person, server, folder):
    server.write_page("errors.md", "ここでエラー処理を直す。", cwd=folder)
    open_first_hit(person, folder, "エラー処理")
    assert "".join(person.page.locator("article mark").all_inner_texts()) == "エラー処理"


def test_a_file_changed_by_a_command_is_explained_by_that_turn(person, server, folder):
    (folder / ".git").rename(folder / "unused")
    git(server.world, folder, "init", "-qb", "main")
    (folder / "conf.toml").write_text("timeout = 5\n", "utf-8")
    git(server.world, folder, "add", "conf.toml")
    git(server.world, folder, "commit", "-m", "Begin")
    session = server.world.session(cwd=folder)
    session.start()
    session.prompt("Raise the timeout to 30 because the bank is slow")
    (folder / "conf.toml").write_text("timeout = 30\n", "utf-8")
    session.shell("sed -i 's/5/30/' conf.toml")
    session.reply("Raised the timeout to 30 in conf.toml.")
    session.prompt("Now explain how the cart computes its total")
    session.reply("It multiplies price by quantity.")
    session.end()
    server.world.run("maintain")
    person.open(folder, "why?path=conf.toml")
    assert "bank is slow" in person.text() and "cart" not in person.text()
    person.box("A file").fill("conf.toml:99")
    assert person.press("Why") and person.box("A file").input_value() == "conf.toml:99"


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
        assert f"for {twin.parent.name}." in person.text("#work ~ .rows")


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
    assert "Answered, with no edits" in person.row("Check the cases.").inner_text()
    assert "|" not in person.text()


def test_an_empty_store_names_the_next_step_that_is_left(person, tmp_path, runtime):
    world = World(tmp_path.resolve(), runtime)
    with Server(world) as empty:
        page = person.page.context.browser.new_page(java_script_enabled=False)
        page.goto(empty.link)
        assert "No agent was found" in page.inner_text("main")
        (world.home / ".claude").mkdir()
        page.reload()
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
    person.open(folder, "stats")
    assert "In all: 1 session\n" in person.text()
    for _ in range(2):
        server.work(folder, "Set it up.", agent="codex")
    person.open(folder, "stats")
    assert_in_order(person.text(), "In all: 3 sessions", "17 min 2 s", "Unknown: no transcript")
    one, two = (bar.bounding_box()["width"] for bar in person.page.locator("rect").all()[:2])
    assert two == pytest.approx(2 * one, 0.01)
    session.shell("pytest -q", "1 failed", status=1)
    person.page.reload()
    assert "pytest -q" in person.text("#failing_commands + *")


def test_tokens_are_counted_by_local_day_and_like_errors_under_what_they_share(
    person, server, folder
):
    evening = datetime.now(UTC).replace(hour=20) - timedelta(days=2)  # the next day in Tokyo
    claude = Claude(server.world, folder, ago=datetime.now(UTC) - evening)
    claude.prompt("Build it.")
    for line in (440, 441):
        claude.shell("go build", f"resume.go:{line}:42: error: cannot use x", status=1)
    usage = {"input_tokens": 900, "output_tokens": 40}
    claude.line("assistant", message={"id": "msg_a", "content": [], "usage": usage})
    claude.read()
    person.open(folder, "stats")
    assert f"{evening + timedelta(days=1):%Y-%m-%d}" in person.text("#tokens_by_day + *")
    errors = person.text("#recurring_errors + *")
    assert "cannot use x" in errors and ":44" not in errors
