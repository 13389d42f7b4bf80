"""Rules by consent: `remember`, suggestions and the shared block."""

from tests.support.remembering import (
    remember,
    rules_told,
    say,
    suggested,
    texts,
    worked,
    write_memories,
)

FACT, INSTRUCTION = "The staging database listens on port 5433.", "Never delete files unasked."


def test_remember_says_what_it_took_the_words_for_and_how_to_change_that(world):
    assert "taken for a fact; if it is a rule" in world.run("remember", FACT).stdout
    assert "taken for a rule; if it is a fact" in world.run("remember", INSTRUCTION).stdout
    remember(world, "Reply in German.", "--global")
    remember(world, "Tests first, then the code.", "--type", "feedback")
    told = {*rules_told(world.handoff())}
    assert told == {INSTRUCTION, "Reply in German.", "Tests first, then the code."}


def test_a_flag_settles_doubt_also_afterwards(world):
    assert remember(world, FACT, "--rule")["rule"]
    assert not remember(world, FACT, "--fact")["rule"]
    assert not remember(world, INSTRUCTION, "--fact")["rule"]
    assert world.json("rules") == []


def test_rules_arrive_whole_beside_a_full_japanese_handoff_or_are_refused(world):
    long = "Before a release, " + ", ".join(f"check gate {n}" for n in range(60)) + "."
    rules = [
        long,
        "金額は必ず整数で扱い、" * 40 + "丸めないでください。",
        "Ask before deleting files.",
    ]
    for rule in rules:
        remember(world, rule, "--rule")
    refused = world.run("remember", "Never " + "ever " * 600 + "push.", "--rule", check=False)
    assert refused.returncode and "shorten it" in refused.stderr
    session = world.session()
    for turn in range(3):
        session.prompt(f"手順{turn}：" + "請求書の合計が合わない原因を調べて。" * 150)
        session.reply("税率の丸め方が画面ごとに違っていました。" * 150)
    session.prompt("では直して")
    told = world.handoff()
    assert "では直して" in told
    assert [rule for rule in rules if rule in told] == rules


def test_a_start_with_nothing_pending_is_short_and_names_no_file_that_is_gone(world):
    story = "and a long story " * 8
    write_memories(world, *(f"The service {n} has its own queue, {story}" for n in range(8)))
    remember(world, "The rates are read in src/gone.py.")
    told = world.handoff()
    assert "its own queue" in told and "gone.py" not in told and len(told) < 1500
    assert world.session().prompt("Where are the rates read? src/gone.py?") == ""


def test_a_request_that_recurs_is_given_no_words_that_the_user_never_said(world):
    for days in (1, 2, 3, 4):
        request = ("git commit --amend and force push", "Ok.")
        worked(world, (f"Build part {days}", "Built.", f"p{days}.py"), request, days=days)
    world.run("import", "sessions")
    assert len(world.json("sessions")) == 4
    assert (world.json("suggestions"), texts(world)) == ([], [])


def test_a_suggestion_shows_its_evidence_and_is_told_only_once_accepted(world):
    say(world, "Fix the cart. Never round twice. Then run the tests.")
    [found] = world.json("suggestions")
    assert "“Never round twice.”" in world.run("suggestions").stdout
    assert texts(world) == []
    world.run("suggestions", "accept", found["id"], "Round once, at the end.")
    assert rules_told(world.handoff()) == ["Round once, at the end."]
    assert world.json("suggestions") == []


def test_a_dismissed_suggestion_does_not_return(world):
    say(world, "Fix the cart. Never round twice. Then run the tests.")
    found = suggested(world)["Never round twice."]
    world.run("suggestions", "dismiss", found["id"])
    say(world, "Fix the tax. Never round twice. Then commit.")
    assert world.json("suggestions") == []
    assert "no suggestion" in world.run("suggestions", "accept", found["id"], check=False).stderr


def test_a_constraint_that_a_second_session_repeats_is_only_suggested(world):
    say(world, "Add the export, and do not edit generated files. Don't commit yet.")
    say(world, "Don't use lodash.", "Again: don't use lodash.")
    assert world.json("suggestions") == []
    say(world, "Fix the import. Do not edit generated files. Don't commit yet.")
    [found] = world.json("suggestions")
    assert (found["text"], texts(world)) == ("Do not edit generated files.", [])
    assert world.json("suggestions", "accept", found["id"])["rule"]


def test_rules_are_shared_in_a_block_and_not_told_again_to_an_agent_that_reads_it(world):
    file = world.project / "AGENTS.md"
    file.write_text("# Shop\n\nOur own words.\n", encoding="utf-8")
    remember(world, "Never push to main.")
    remember(world, "Indent with two spaces.", "--rule")
    remember(world, "Reply in German.", "--global")
    world.run("rules", "--write")
    text = file.read_text(encoding="utf-8")
    assert text.startswith("# Shop\n\nOur own words.\n") and "German" not in text
    assert "Never push" not in world.handoff("codex")
    assert "Never push" in world.handoff("claude-code")
    colleagues = text.replace("- Never push", "- Sign your commits.\n- Never push")
    file.write_text(colleagues, encoding="utf-8")
    world.run("forget", "two spaces")
    world.run("rules", "--write")
    lines = [line for line in file.read_text(encoding="utf-8").splitlines() if line[:1] == "-"]
    assert lines == ["- Sign your commits.", "- Never push to main."]
