"""A made-up session of the size that real ones reach, as a transcript to import."""

from datetime import timedelta

from tests.support.transcript_builders import Claude

TURNS = 500
FAILING_TURNS = range(41, TURNS, 41)
RARE_TURN, RARE_WORD = 377, "quokka"
REPLY = """I moved `module_{n}` to the new client.

- Its callers now pass the **timeout** themselves, so a slow call no longer holds the queue.
- The retry loop is gone, since the client has one that also waits between its attempts.
- The tests cover an empty answer and one that comes too late.

```python
client.fetch("module_{n}", timeout=30)
```

Nothing else imports the old name. {more}"""


def write_long_session(world, cwd):
    """Returns its id. A turn a minute, which ended three days ago."""
    session = Claude(world, cwd)
    for n in range(1, TURNS + 1):
        session.ago = timedelta(days=3, minutes=TURNS - n)
        file = str(cwd / "src" / f"module_{n % 60}.py")
        session.prompt(f"Move module {n} to the new client, and keep its tests passing.")
        session.reply(f"I'll read module {n} and its callers first.")
        session.shell(f"rg -n module_{n} src tests", "src/app.py:12: import module\n" * 5)
        session.result(session.call("Read", file_path=file), "def fetch(): ...")
        session.result(session.call("Edit", file_path=file, old_string="a", new_string="b"))
        if n in FAILING_TURNS:
            session.shell("pytest -q", f"FAILED tests/test_{n}.py::test_late\n1 failed", status=1)
        session.shell("pytest -q", "212 passed in 3.1s")
        if n % 25 == 0:
            subject = f"Move modules up to {n}"
            session.shell(f'git commit -am "{subject}"', f"[main a{n:06}] {subject}")
        more = f"The {RARE_WORD} fixture was left over." if n == RARE_TURN else ""
        session.reply(REPLY.format(n=n, more=more))
    return session.id
