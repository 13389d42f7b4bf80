"""Open tasks for a test to start from, and what became of them."""

OAUTH = "Migrate login to OAuth"
COUPONS = "Add percentage coupons to the checkout"


def leave(world, prompt, reply="Half of it is in place.", agent="claude-code", **options):
    """A session of one turn that ends cleanly."""
    session = world.session(agent, **options)
    session.start()
    session.prompt(prompt)
    session.reply(reply)
    session.end()
    return session


def leave_open(world, prompt, reply="Half of it is in place.", **options):
    """One that ends on a question, so that it stays open when later work follows."""
    return leave(world, prompt, f"{reply} Shall I do the other half?", **options)


def leave_at_limit(world, prompt, agent="codex", edited="coupons.py"):
    session = world.session(agent)
    session.start()
    session.prompt(prompt)
    session.edit(edited)
    session.hit_limit()
    session.end()
    return session


def listed(world, title, **options):
    """The oldest task whose title begins so. One that continues it may have the same."""
    entries = world.json("handoff", "--list", **options)
    return [entry for entry in entries if entry["title"].startswith(title)][-1]


def fate_of(world, title):
    return listed(world, title)["delivery"]


def sources(world):
    """For each session's title, the id of the task that it took."""
    return {entry["title"]: entry["handed_from"] for entry in world.json("sessions")}
