"""Secrets never reach the disk, and what only resembles one is left alone.

Every secret here is made up, and put together from parts so that scanners pass over this file.
"""

import random
import string

import pytest

from ai_memory import SECRET_CONTEXTS, TOKEN_SHAPES, scrub
from tests.support.made_up_secrets import (
    CONTEXTS,
    FORMS,
    HEX,
    MARKS,
    MIXED,
    ORDINARY,
    PASSWORD,
    SECRETS,
    TOKENS,
    UNKNOWN_COMMIT,
    WHOLE_LINES,
    private_key,
)
from tests.support.transcript_builders import BUILDERS, Claude

LIMIT = 16 * 1024


def leaks(stored):
    stored = stored if isinstance(stored, str) else stored.decode("utf-8", "replace")
    return [line for line in stored.splitlines() if any(mark in line for mark in MARKS)]


def batches(size):
    return ["\n".join(SECRETS[start : start + size]) for start in range(0, len(SECRETS), size)]


def as_errors(text):
    """Output whose every line is worth keeping."""
    return "\n".join(
        line if line.endswith(("|", ":")) else f"{line} ERROR" for line in text.split("\n")
    )


def test_every_row_of_both_tables_has_an_example():
    assert TOKENS.keys() == TOKEN_SHAPES.keys()
    assert CONTEXTS.keys() | WHOLE_LINES.keys() == SECRET_CONTEXTS.keys()


@pytest.mark.parametrize("prefix", TOKENS)
def test_a_token_goes_whole_and_its_neighbours_stay(prefix):
    assert scrub(f"use ({prefix}{TOKENS[prefix]}) here", LIMIT) == "use ([REDACTED]) here"


@pytest.mark.parametrize("name", CONTEXTS | WHOLE_LINES)
def test_each_context_finds_its_own_example(name):
    example = (CONTEXTS | WHOLE_LINES)[name]
    assert SECRET_CONTEXTS[name][1].search(example.lower())
    assert not leaks(scrub(example, LIMIT))


@pytest.mark.parametrize("text", FORMS)
def test_a_secret_is_found_in_any_usual_form(text):
    kept = scrub(f"before\n{text}\nafter", LIMIT)
    assert not leaks(kept)
    assert kept.startswith("before\n") and kept.endswith("\nafter")


@pytest.mark.parametrize("text", ORDINARY)
def test_code_prose_hashes_and_ids_are_left_alone(text):
    assert scrub(text, LIMIT) == text


def test_a_key_on_a_line_below_its_sentence_goes():
    sentence = "Please use the following password to go on with the installation:\n\n"
    assert scrub(sentence + HEX[:32], LIMIT) == sentence + "[REDACTED]"


def test_a_url_keeps_all_but_its_password():
    assert scrub(CONTEXTS["url password"], LIMIT) == "postgres://app:[REDACTED]@db.example/shop"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\\n"], ids=repr)
@pytest.mark.parametrize("label", ["PRIVATE KEY", "OPENSSH PRIVATE KEY", "PGP PRIVATE KEY BLOCK"])
def test_a_private_key_goes_whole(label, newline):
    assert scrub(f"a {private_key(label, newline)} b", LIMIT) == "a [REDACTED] b"


def test_a_private_key_that_was_cut_short_goes_too():
    assert scrub("a " + private_key()[:70], LIMIT) == "a [REDACTED]"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a <private>x\ny</private>b<private>z</private>", "a b"),
        ("a <PRIVATE>x</Private>b", "a b"),
        ("a <private>x<private>y</private>z</private>b", "a b"),
        ("a <private>never closed", "a [the rest was marked private]"),
        ("a <pri\x1b[0mvate>x</private>b", "a b"),
        ("\x1b[1;31mred\x1b[0m \x1b[2K\x9b1mplain\x07\0", "red plain"),
        ("\x1b]0;a title\x07\x1b]8;;https://a.example\x1b\\link\x1b]8;;\x1b\\", "link"),
    ],
)
def test_private_text_and_terminal_escapes_are_dropped(text, kept):
    assert scrub(text, LIMIT) == kept


def test_a_secret_that_straddles_the_limit_leaves_no_part_behind():
    for secret in SECRETS:
        for limit in range(20, 24 + len(secret), 3):
            assert not leaks(scrub(f"{'x' * 19} {secret}\n{'y ' * 20}", limit)), secret


def test_a_secret_far_into_a_text_that_redaction_shortens_leaves_no_part_behind():
    token = "gh" + TOKENS["gh"]
    for length in range(8150, 8400, 3):
        assert not leaks(scrub(f"{'sk-' + 'a1' * (length // 2)} {token} {token} {token}", 200))


def test_random_secrets_in_random_surroundings_go_and_a_second_pass_changes_nothing():
    chance = random.Random(7)
    words = "fix the cart 合計 naïve İ 🛒 x=1 (see) a/b.py [1] 100% -v".split()
    forms = ["password={}", 'token: "{}"', "Bearer {}", "https://me:{}@a.example", "gh" + "p_{}"]
    for _ in range(1500):
        secret = "7" + "".join(chance.choices(string.ascii_letters + string.digits, k=30))
        parts = chance.choices(words, k=12)
        parts.insert(chance.randrange(12), chance.choice(forms).format(secret))
        text = chance.choice([" ", "\n", "\t", "\r\n"]).join(parts)
        kept = scrub(text, LIMIT)
        assert secret[:6] not in kept and secret[-6:] not in kept, text
        assert scrub(kept, LIMIT) == kept, text
        assert secret[:6] not in scrub(text, chance.randrange(4, len(text))), text


# On disk, through the frozen program, whose patterns are compiled when it is built


def test_the_frozen_program_redacts_exactly_as_the_module_does(world):
    """But for a hash that no commit there has. The secrets come last, as they are remembered."""
    session, texts = world.session(), ["\n".join(ORDINARY), "\n".join(SECRETS)]
    for text in texts:
        session.prompt(text)
    kept = [scrub(text, LIMIT).replace(UNKNOWN_COMMIT, "[REDACTED]") for text in texts]
    assert "\n".join(world.texts("prompt")).split("\n") == "\n".join(kept).split("\n")


def test_no_secret_in_a_prompt_or_a_reply_reaches_the_disk(world):
    session, text = world.session(), "\n".join(SECRETS)
    session.prompt(text)
    session.reply(text)
    session.send("post-compaction", compact_summary=text)
    assert len(world.events("prompt", "reply", "summary")) == 3
    assert not leaks(world.handoff())
    assert not leaks(world.stored_bytes())


def test_no_secret_in_a_command_or_its_output_reaches_the_disk(world):
    session = world.session()
    for batch in batches(5):
        session.shell(f"deploy {batch}", as_errors(batch), status=1)
    assert all("[REDACTED]" in event["output"] for event in world.events("command"))
    assert not leaks(world.stored_bytes())


def test_no_secret_in_any_other_field_reaches_the_disk_or_a_file_name(world):
    token = "do" + TOKENS["do"]
    origin = f"https://me:{PASSWORD}@git.example/shop.git?token={PASSWORD}"
    session = world.session(cwd=world.repository("other", origin, token), session_id=token)
    session.start(source=token)
    session.edit(f"{token}.py")
    session.plan({token: token})
    session.tool("TaskUpdate", taskId=token, subject=token)
    session.tool(token, path=token)
    session.tool("AskUserQuestion", {"answers": {token: token}})
    session.send("stop-failure", error=token)
    world.run("hook", stdin=token.encode())
    assert len(world.events("edit", "plan", "task", "answer", "stop")) == 5
    assert not leaks(world.stored_bytes())
    assert not leaks("\n".join(path.name for path in world.data.rglob("*")))


@pytest.mark.parametrize("builder", BUILDERS)
def test_no_secret_in_a_transcript_reaches_the_disk(world, builder):
    log = builder(world)
    for batch in batches(5):
        log.prompt(batch)
        log.reply(batch)
        log.shell(f"deploy {batch}", as_errors(batch), status=1)
    log.read()
    assert len(world.events("prompt", "reply", "command")) == 3 * len(batches(5))
    assert not leaks(world.stored_bytes())


def test_what_is_remembered_between_two_reads_of_a_transcript_is_redacted(world):
    log = Claude(world)
    log.queue("enqueue", FORMS[0])
    log.line("ai-title", aiTitle=FORMS[0])
    log.call("Bash", command=f"deploy {FORMS[0]}")
    log.read()
    assert world.texts("call") == ["deploy password=[REDACTED]"]
    assert not leaks(world.stored_bytes())


def test_long_output_is_redacted_before_it_is_shortened(world):
    session = world.session()
    key = private_key().replace(MIXED, f"ERROR {MIXED}\n" * 400)
    session.shell("deploy", key, status=1)
    session.shell("deploy", f"ERROR {'x' * 180} {'gh' + TOKENS['gh']}", status=1)
    session.shell("deploy", f"{'x' * 30_000} password: {PASSWORD} {'y' * 11_985}", status=1)
    assert len(world.events("command")) == 3
    assert not leaks(world.stored_bytes())


def test_private_text_and_escapes_never_reach_the_disk(world):
    text = f"\x1b[31mERROR\x1b[0m shown <private>\nERROR {PASSWORD}\n</private>"
    session = world.session()
    session.prompt(text)
    session.shell(f"deploy {text}", text, status=1)
    session.reply(text)
    session.prompt(f"<private>{PASSWORD}</private>")
    assert [text.strip() for text in world.texts("prompt", "reply")] == ["ERROR shown"] * 2
    assert not leaks(world.stored_bytes())
    assert b"u001b" not in world.stored_bytes()


def test_trimming_a_text_does_not_lay_its_private_part_bare(world):
    session = world.session()
    session.prompt(f"<private>an example:\n## My request for Codex:\n{PASSWORD}</private> Fix it.")
    session.reply(f"```\n<private>{'x' * 400}\n```\n{PASSWORD}</private> Done.")
    session.shell(f"deploy <<EOF\n<private>\nEOF\n{PASSWORD}</private>")
    session.send("post-compaction", compact_summary=f"<private><summary>{PASSWORD}</private>")
    assert world.events("command")
    assert not leaks(world.stored_bytes())


def test_a_text_that_only_names_the_private_tag_is_kept():
    text = "Wrap text in `<private>` to hide it. Never change the schema."
    assert scrub(text, LIMIT) == text
    assert PASSWORD not in scrub(f"`<private>` {PASSWORD} `</private>`", LIMIT)
