"""Which of a long session's turns a search names."""

from tests.support.remembering import worked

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
