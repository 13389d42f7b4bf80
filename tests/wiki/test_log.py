"""`log` tells work by its tasks, each with one title and an outcome."""

from tests.support.harness import assert_in_order
from tests.support.remembering import imported, tool, worked

STRAY = "Let me know if you need anything else!"


def change(session, prompt, file, commit="", branch="main"):
    session.prompt(prompt, gitBranch=branch)
    session.result(session.call("Edit", file_path=str(session.world.project / file)))
    if commit:
        session.shell(f'git commit -am "{commit[8:]}"', f"[{branch} {commit[:7]}] {commit[8:]}")
    session.reply(STRAY)


def test_commits_and_branches_part_a_session_into_tasks(world):
    session = worked(world, days=1)
    moment = session.stamp()
    session.stamp = lambda: moment  # their order alone tells the turns apart
    change(session, "The prices are a cent off", "cart.py")
    change(session, "Now the invoice as well", "invoice.py", "1a2b3c4 Round prices")
    change(session, "Add vouchers to the checkout", "vouchers.py")
    change(session, "Describe shipping in the guide", "guide.md", branch="docs")
    world.run("import", "sessions")
    entries = world.json("log")[::-1]
    assert [(e["title"], e["turns"], e["branch"]) for e in entries] == [
        ("Round prices", [1, 2], "main"),
        ("Add vouchers to the checkout", [3], "main"),
        ("Describe shipping in the guide", [4], "docs"),
    ]
    text = world.run("log").stdout
    assert_in_order(text, "Round prices", "1a2b3c4", "Add vouchers", "vouchers.py", "no commit")
    assert STRAY not in text + str(tool(world, "log")) and text.count("Round prices") == 1
    for query, entry in zip(("cent off", "vouchers", "shipping"), entries, strict=True):
        assert world.json("search", query)[0]["title"] == entry["title"]


def test_a_task_has_one_title_in_every_view(world):
    session = world.session()
    session.prompt("hi")
    session.reply("Hello.")
    session.prompt("The prices are a cent off")
    session.edit("cart.py")
    session.shell('git commit -am "Round prices"', "[main 1a2b3c4] Round prices")
    session.reply(STRAY)
    session.end()
    world.run("maintain")
    views = (["log"], ["sessions"], ["search", "cent"])
    assert [world.json(*words)[0]["title"] for words in views] == ["Round prices"] * 3
    [page] = world.data.glob("pages/*/sessions/*.md")
    assert "\n# Round prices\n" in page.read_text(encoding="utf-8")


def test_a_task_without_a_commit_is_told_by_its_state(world):
    imported(world, ("How are prices rounded?", STRAY), days=0)
    session = world.session()
    session.prompt("Add vouchers to the checkout")
    session.edit("vouchers.py")
    session.hit_limit()
    text = world.run("log").stdout
    assert_in_order(text, "How are prices", "no edits", "Add vouchers", "limit", "vouchers.py")
    assert STRAY not in text


def test_words_of_assent_are_no_title(world):
    asked = "Should we move the coupons to Redis?"
    imported(world, (asked, "Yes; shall I?"), ("yes, let's do that", "Moved.", "coupons.py"))
    assert [entry["title"] for entry in world.json("log") + world.json("sessions")] == [asked] * 2


def test_files_of_one_name_are_named_once_and_counted(world):
    imported(world, ("Export the models", STRAY, "a/index.ts", "b/index.ts", "c/index.ts"))
    assert "Edited index.ts and 2 more;" in world.run("log").stdout


def test_a_commit_that_printed_no_hash_is_told_by_its_subject(world):
    session = world.session()
    session.prompt("The prices are a cent off")
    session.edit("cart.py")
    session.shell('git commit -qam "Round prices"')
    session.reply(STRAY)
    assert "Committed Round prices" in world.run("log").stdout
