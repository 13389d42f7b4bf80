"""Steps that the tests of lasting memory share."""

import json
import re
import time
from datetime import UTC, date, datetime, timedelta

from tests.support.transcript_builders import Claude, Codex

TIME = re.compile(rb"\d{4}-\d\d-\d\dT[\d:]+Z")


def remember(world, text, *flags):
    return world.json("remember", text, *flags)


def memories(world, *flags):
    return world.json("memories", *flags)


def texts(world, *flags):
    return sorted(memory["text"] for memory in memories(world, *flags))


def rules(world, *flags):
    return sorted(memory["text"] for memory in memories(world, *flags) if memory["rule"])


def suggested(world, **options):
    """By their texts."""
    return {found["text"]: found for found in world.json("suggestions", **options)}


def rules_told(told):
    """What a hook gave as the user's own instructions."""
    block = re.search(r"(?s)<!-- ai-memory:user-rules:start -->(.*?)<!-- ai-memory:", told)
    return re.findall(r"(?m)^- (.*)", block[1]) if block else []


def on_screen(world, **options):
    """The line that the person sees as a new session starts."""
    payload = json.dumps(world.session(**options).fields | {"source": "startup"}).encode()
    hook = ("hook", "--event", "session-start", "--agent", "claude-code")
    done = world.run(*hook, stdin=payload)
    return json.loads(done.stdout).get("systemMessage", "")


def page_of(world, memory):
    return world.data / "pages" / memory["project"] / memory["path"]


def write_memories(world, *statements):
    """Many at once, as pages, each a minute later than the one before."""
    seed = remember(world, "A seed.")
    (page := page_of(world, seed)).unlink()
    for number, text in enumerate(statements):
        date = f"2026-03-04T12:{number:02}:00Z"  # a Wednesday
        (page.parent / f"m{number}.md").write_bytes(f"---\ndate: {date}\n---\n{text}\n".encode())
    return page.parent


def age(world, memory, days):
    then = f"{datetime.now(UTC) - timedelta(days=days, minutes=1):%Y-%m-%dT%H:%M:%SZ}"
    page = page_of(world, memory)
    page.write_bytes(TIME.sub(then.encode(), page.read_bytes()))
    world.run("maintain")


def say(world, *prompts, **options):
    """A whole session."""
    session = world.session(**options)
    for prompt in prompts:
        session.prompt(prompt)
        session.reply("Done.")
    session.end()
    return session


def day(ago):
    return str(date.today() - timedelta(ago))


def worked(world, *turns, branch="main", **ago):
    """A past session, for `import sessions`. A turn is a prompt, a reply and the files edited."""
    session = Claude(world, ago=timedelta(**ago))
    for prompt, reply, *files in turns:
        time.sleep(0.001)  # no two turns are in one millisecond
        session.prompt(prompt, gitBranch=branch)
        for file in files:
            session.result(session.call("Edit", file_path=str(world.project / file)))
        session.reply(reply)
    return session


def results(world, *calls, **options):
    """What one server answers to each tool's name and arguments: its reply, or why it refused."""
    request = {"jsonrpc": "2.0", "method": "tools/call"}
    named = ((n if n == "context_restore" else f"memory_{n}", given) for n, given in calls)
    lines = (
        json.dumps(request | {"id": number, "params": {"name": name, "arguments": given}})
        for number, (name, given) in enumerate(named, 1)
    )
    printed = world.run("mcp", stdin="\n".join(lines).encode(), **options).stdout
    answers = [json.loads(line)["result"] for line in printed.rstrip("\n").split("\n")]
    return [(str if a["isError"] else json.loads)(a["content"][0]["text"]) for a in answers]


def tools(world, name, *calls):
    """One tool's replies to several sets of arguments, from one process."""
    replies = results(world, *((name, given) for given in calls))
    assert not any(isinstance(reply, str) for reply in replies), replies
    return replies


def tool(world, name, **arguments):
    return tools(world, name, arguments)[0]


def call_tools(world, calls):
    """The replies to (tool, arguments) pairs. A refusal is its text."""
    requests = (
        {"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": t, "arguments": a}}
        for n, (t, a) in enumerate(calls)
    )
    done = world.run("mcp", stdin="".join(json.dumps(r) + "\n" for r in requests).encode())
    results = [json.loads(line).get("result") or line for line in done.stdout.split("\n")[:-1]]
    assert [result for result in results if isinstance(result, str)] == []
    assert len(results) == len(calls)
    texts = ((result.get("isError"), result["content"][0]["text"]) for result in results)
    return [text if is_refusal else json.loads(text) for is_refusal, text in texts]


def hits_for(world, queries):
    replies = call_tools(world, [("memory_query", {"query": query}) for query in queries])
    assert [reply for reply in replies if isinstance(reply, str)] == []
    return {query: reply["hits"] for query, reply in zip(queries, replies, strict=True)}


def paths(hits):
    return [hit["path"] for hit in hits]


def say_in_a_transcript(world, prompts):
    """One hook reads them all."""
    codex = Codex(world)
    for prompt in prompts:
        codex.prompt(prompt)
        codex.reply("Done.")
    codex.hooks.end()


# Reflecting

COUPONS = ("Should coupons move to Redis?", "No: they must survive a restart, so SQLite it is.")
UV = ("We use uv here, not pip", "Understood, I installed it with uv.")


def lesson(kind, text, *quotes, **more):
    """An entry of a model's answer."""
    return {"kind": kind, "text": text, "quotes": [*quotes], **more}


DECISION = lesson("decision", "Coupons stay in SQLite, to survive a restart.", "survive a restart")
RULE = lesson("rule", "Install packages with uv, never with pip.", UV[0])


def answer(*lessons, **more):
    return json.dumps({"memories": [*lessons], **more}, ensure_ascii=False)


def imported(world, *turns, days=3, **options):
    """A past session that is in the store."""
    session = worked(world, *turns, days=days, **options)
    world.run("import", "sessions")
    return session


def long_history(world):
    """Two batches for an agent: the coupons are in the first, and uv is in the second."""
    filler = [(f"Step {n}: " + "go over it. " * 150, "Gone over. " * 100) for n in range(40)]
    worked(world, COUPONS, days=5)
    worked(world, *filler, days=4)
    imported(world, UV)


def digest(world, **options):
    """The batch that waits, or ""."""
    return world.run("reflect", "--print", **options).stdout.replace("\r\n", "\n")


def reflected(world, *lessons, **more):
    """What came of this answer to the batch that waits."""
    return world.json("reflect", "--from", "-", stdin=answer(*lessons, **more).encode())


def refusal(world, *words, **options):
    done = world.run(*words, check=False, **options)
    assert done.returncode, done.stdout
    return done.stderr
