"""Sessions that several tests of the handoff start from, and ways to read what they leave."""

import re

from tests.support.harness import section, task_in
from tests.support.transcript_builders import Claude

OPTIONS = "Two ways:\n\nA. Poll the table each minute\nB. Use LISTEN/NOTIFY\n\nWhich do you prefer?"
# Long enough to be a task of its own, which leans on nothing before it.
NEW_TASK = "Add a download button to the page that lists all the orders."
HOOK_BYTES = 9500
DEFAULT_BUDGET = 6000


def talk(session, *lines):
    """Prompts and replies in turn, through hooks or into a transcript."""
    for index, line in enumerate(lines):
        (session.reply if index % 2 else session.prompt)(line)
    return session


def handed_on(log, **options):
    """What the next agent is told of a transcript."""
    log.read()
    return log.world.handoff("qwen-code", **options)


def handoff_after(world, *lines, **options):
    return handed_on(talk(Claude(world), *lines), **options)


def full_handoff(world):
    """Of the newest session, pending or not."""
    return world.run("handoff", world.json("handoff", "--list")[0]["id"], "--full").stdout


def page_of_session(world):
    world.run("maintain")
    [page] = world.data.glob("pages/*/sessions/*.md")
    return page.read_text("utf-8")


def quoted(text):
    return "\n".join(f"> {line}".rstrip() for line in text.splitlines())


def status_of(handoff):
    return re.search(r"(?m)^## (?:Current|Last) task.*", handoff)[0]


def story_in(handoff):
    """The current task in the order in which it happened: what led up to it, then the rest."""
    return f"{section(handoff, 'What led up to it')}\n{task_in(handoff)}"


def plan_in(handoff):
    return section(handoff, "The plan that the user approved")


def rules_in(handoff):
    return section(handoff, "The user laid down")


def history_in(handoff):
    return section(handoff, "Earlier, oldest first")


def as_the_users(text):
    """All that a handoff or a page gives as the user's words."""
    text = text.replace("\r\n", "\n") + "\n"
    labels = r"(?:User:|\*\*User\*\*|User, in mid-turn:.*)"
    quotations = re.findall(rf"{labels}\n+(?: *>.*\n)*", text)
    requests = re.findall(r"(?m)^\d+\. ([^→\n]*)", history_in(text))
    return "\n".join((*quotations, *requests, rules_in(text)))


def rules_learned(world):
    """Kept or only suggested, since either puts words in the user's mouth."""
    world.run("maintain")
    return sorted(each["text"] for each in (*world.json("memories"), *world.json("suggestions")))
