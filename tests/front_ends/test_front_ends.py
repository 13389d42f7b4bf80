"""One operation has one effect, whether the command line, MCP or the web asks for it."""

import contextlib
import json
import re
from urllib.parse import urlencode

import pytest

from tests.support.harness import World, section, snapshot
from tests.support.remembering import memories, page_of, remember, rules_told, say, texts
from tests.support.serving import Server, rpc
from tests.support.tasks import leave_at_limit

RULE, FACT = "Never push to main.", "The staging database listens on port 5433."
WEB = "/web/w/default/shop"


class Refused(Exception):
    """The front end said no, in its own way. The argument is the cause that it gave."""


def switches(**flags):
    return [f"--{name.replace('_', '-')}" for name, is_on in flags.items() if is_on]


class CommandLine:
    def __init__(self, world):
        self.world = world

    def run(self, *words):
        done = self.world.run(*words, check=False)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def json(self, *words):
        return json.loads(self.run(*words, "--json"))

    def remember(self, text, pinned=False, everywhere=False):
        self.run("remember", text, *switches(pin=pinned, **{"global": everywhere}))

    def forget(self, memory):
        self.run("forget", memory)

    def undo(self, report):
        self.run("undo", report)

    def consolidate(self, dry_run):
        self.run("consolidate", *switches(dry_run=dry_run))

    def sweep(self, dry_run):
        self.run("forget-sweep", *switches(dry_run=dry_run))

    def write_page(self, path, body):
        options = ("--title", "Team", "--tag", "people", "--tier", "procedural", "--pinned")
        self.run("write-page", "--path", path, "--body", body, *options)

    def delete_page(self, path):
        self.run("delete-page", "--path", path)

    def store_value(self, key, value):
        self.run("memory", "store", key, value, "--namespace", "arch", "--ttl", "3600")

    def delete_value(self, key):
        self.run("memory", "delete", key, "--namespace", "arch")

    def memories(self):
        return self.json("memories")

    def search(self, query):
        return self.json("search", query)

    def read_page(self, path):
        return self.json("read-page", "--path", path)


class Mcp:
    """Over stdio, with a process for each call. `elsewhere` it has to name the project."""

    def __init__(self, world, elsewhere=False):
        self.world = world
        self.scope = {"project": "shop"} if elsewhere else {}
        self.folder = world.home if elsewhere else world.project

    def send(self, message):
        return self.world.run("mcp", stdin=json.dumps(message).encode(), cwd=self.folder).stdout

    def call(self, tool, **arguments):
        name = tool if tool == "context_restore" else f"memory_{tool}"
        message = rpc("tools/call", name=name, arguments=arguments | self.scope)
        result = json.loads(self.send(message))["result"]
        text = result["content"][0]["text"]
        if result["isError"]:
            raise Refused(text)
        reply = json.loads(text)
        return {key: reply[key] for key in reply.keys() - {"notice", "project", "project_id"}}

    def remember(self, text, pinned=False, everywhere=False):
        scope = "global" if everywhere else "project"
        self.with_consent(self.call("remember", text=text, pinned=pinned, scope=scope))

    def forget(self, memory):
        self.with_consent(self.call("forget", id=memory))

    def with_consent(self, reply):
        """The user agrees to what an agent can only suggest."""
        if "suggestion" in reply:
            self.world.run("suggestions", "accept", reply["suggestion"]["id"])

    def consolidate(self, dry_run):
        self.call("consolidate", dry_run=dry_run)

    def sweep(self, dry_run):
        self.call("forget_sweep", dry_run=dry_run)

    def write_page(self, path, body):
        options = {"title": "Team", "tags": ["people"], "tier": "procedural", "pinned": True}
        self.call("write_page", path=path, body=body, **options)

    def delete_page(self, path):
        self.call("delete_page", path=path)

    def store_value(self, key, value):
        self.call("usage", action="store", key=key, value=value, namespace="arch", ttl=3600)

    def delete_value(self, key):
        self.call("usage", action="delete", key=key, namespace="arch")

    def write_handoff(self, session, text):
        self.call("handoff_begin", summary=text)

    def cancel_handoff(self, session):
        self.call("handoff_cancel", handoff_id=session)

    def accept_handoff(self):
        handoff = self.call("handoff_accept")["handoff"]
        return handoff["summary"] if handoff else ""

    def memories(self):
        return self.call("memories", limit=100)["memories"]

    def search(self, query):
        return self.call("query", query=query)["hits"]

    def read_page(self, path):
        return self.call("read_page", path=path)


class McpOverHttp(Mcp):
    """A server keeps its index open between calls, which no other front end does."""

    def __init__(self, server):
        super().__init__(server.world)
        self.server = server

    def send(self, message):
        return self.server.post("/mcp", message, cwd=self.folder).text


class Web:
    """The web page's forms and the JSON API, which always name their project."""

    def __init__(self, server):
        self.server = server

    def submit(self, path, **form):
        response = self.server.post(f"{WEB}/{path}", urlencode(form).encode())
        if 400 <= response.status < 500:
            raise Refused(response.text)
        assert response.status == 303, response.text

    def get(self, part):
        return self.server.api(f"workspaces/default/projects/shop/{part}")

    def remember(self, text, pinned=False, everywhere=False):
        boxes = {"pin": pinned, "global": everywhere}
        ticked = {name: "on" for name, is_on in boxes.items() if is_on}
        self.submit("memories/remember/new", text=text, **ticked)

    def forget(self, memory):
        self.submit(f"memories/forget/{memory}")

    def undo(self, report):
        self.submit(f"memories/undo/{report}")

    def write_handoff(self, session, text):
        self.submit(f"handoff/{session}/edit", text=text)

    def cancel_handoff(self, session):
        self.submit(f"handoff/{session}/cancel")

    def accept_handoff(self):
        return self.server.get("/handoff", cwd=self.server.world.project).text

    def memories(self):
        return self.get("memories")

    def search(self, query):
        return self.server.api("search", q=query, project="shop")

    def read_page(self, path):
        return self.get(f"pages/{path}")


FRONT_ENDS = {"command line": CommandLine, "mcp": Mcp, "web": Web}


def offering(operation):
    return [name for name, kind in FRONT_ENDS.items() if hasattr(kind, operation)]


def through_each(operation):
    return pytest.mark.parametrize("front_end", offering(operation))


@contextlib.contextmanager
def opened(world, front_end):
    if front_end == "web":
        with Server(world) as server:
            yield Web(server)
    else:
        yield FRONT_ENDS[front_end](world)


@pytest.fixture
def shop(world):
    """A project with one session, whose handoff is pending."""
    say(world, "Fix the cart total.")
    world.run("maintain")
    return world


def handoffs(world):
    return world.json("handoff", "--list")


def brief(world):
    """What a hook tells of memories. It can't catch the index up, as any command would."""
    told = world.session().start("clear")
    return rules_told(told) + re.findall(r"(?m)^- (.*) \([^()]*\)$", section(told, "Pinned"))


def stored(world):
    return snapshot(world.data / "journal") | snapshot(world.data / "pages")


# Each write has the same effect, and the next hook sees it


@through_each("remember")
def test_remember(shop, front_end):
    with opened(shop, front_end) as user:
        user.remember(RULE)
        user.remember(FACT, pinned=True)
        assert sorted(brief(shop)) == [RULE, FACT]
        user.remember("Always answer briefly.", everywhere=True)
        assert "Always answer briefly." in brief(shop)
        user.remember(RULE.lower())
        with pytest.raises(Refused, match="nothing to remember"):
            user.remember(" ")
    facts = ("text", "type", "rule", "pinned", "confidence")
    kept = {(*map(m.get, facts), m["project"].partition("-")[0]) for m in memories(shop)}
    assert kept == {
        (RULE, "feedback", True, False, 1.0, "shop"),
        (FACT, "project", False, True, 1.0, "shop"),
        ("Always answer briefly.", "feedback", True, False, 1.0, "_global"),
    }


@through_each("forget")
def test_forget(shop, front_end):
    remember(shop, FACT, "--pin")
    own, shared = remember(shop, RULE), remember(shop, "Always answer briefly.", "--global")
    with opened(shop, front_end) as user:
        user.forget(own["id"])
        user.forget(shared["id"])
        assert brief(shop) == [FACT]
        with pytest.raises(Refused, match="(?i)no memory"):
            user.forget(own["id"])
    assert texts(shop) == [FACT]
    reports = shop.json("changes") + shop.json("changes", "--global")
    assert sorted(report["job"] for report in reports) == ["forget"] * 2 + ["remember"] * 3
    assert len([*shop.data.glob("pages/*/.archive/*/memories/*.md")]) == 2


@through_each("undo")
def test_undo(shop, front_end):
    page = page_of(shop, remember(shop, RULE))
    before = page.read_bytes()
    shop.run("forget", "push to main")
    report, earlier = shop.json("changes")
    with opened(shop, front_end) as user:
        user.undo(report["id"])
        assert brief(shop) == [RULE]
        if front_end == "web":  # a form is safe to send twice
            user.undo(report["id"])
        with pytest.raises(Refused, match="(?i)no such change"):
            user.undo("0123abcd" if front_end == "web" else report["id"])
    assert page.read_bytes() == before
    assert shop.json("changes") == [report | {"undone": True}, earlier]


@through_each("consolidate")
def test_consolidate(world, front_end):
    for text in ("Always squash merges.", "Never squash merges."):
        remember(world, text)
    before = stored(world)
    with opened(world, front_end) as user:
        user.consolidate(dry_run=True)
        assert stored(world) == before
        user.consolidate(dry_run=False)
    assert sorted(brief(world)) == ["Always squash merges.", "Never squash merges."]
    report = world.json("changes")[0]
    assert [change["kind"] for change in report["changes"]] == ["flagged"]


@through_each("sweep")
def test_sweep(world, front_end):
    remember(world, RULE)
    world.run("write-page", "--path", "old.md", "--body", "---\nexpires_at: 2020-01-01\n---\nOld.")
    world.run("maintain")
    before = stored(world)
    with opened(world, front_end) as user:
        user.sweep(dry_run=True)
        assert stored(world) == before
        user.sweep(dry_run=False)
    assert [page.parts[-3] for page in world.data.rglob("old.md")] == [".archive"]
    assert [report["job"] for report in world.json("changes")] == [
        "forget-sweep",
        "save",
        "remember",
    ]


@through_each("write_page")
def test_write_page(world, front_end):
    with opened(world, front_end) as user:
        user.write_page("team", "Reviews take one person.")
        user.write_page("team.md", "Reviews take two people.")
        assert brief(world) == ["Reviews take two people."]
        with pytest.raises(Refused, match="page name"):
            user.write_page("../outside.md", "Text.")
    page = world.json("read-page", "--path", "team.md")
    facts = [page[key] for key in ("title", "tags", "tier", "pinned", "body")]
    assert facts == ["Team", ["people"], "procedural", True, "Reviews take two people.\n"]
    [archived] = world.data.glob("pages/*/.archive/*/team.md")
    assert archived.read_bytes().endswith(b"one person.\n")


@through_each("delete_page")
def test_delete_page(world, front_end):
    world.run("write-page", "--path", "team.md", "--body", "Reviews take two people.", "--pinned")
    world.run("maintain")
    with opened(world, front_end) as user:
        user.delete_page("team.md")
    assert b"Reviews" not in b"".join(f.read_bytes() for f in world.data.glob("local/shelves/*"))
    assert [page.parts[-3] for page in world.data.rglob("team.md")] == [".archive"]
    assert world.json("search", "reviews") == []


@through_each("store_value")
def test_store_and_delete_a_value(world, front_end):
    with opened(world, front_end) as user:
        user.store_value("style", "REST")
        user.store_value("draft", "unwanted")
        user.delete_value("draft")
    [value] = world.json("memory", "list")
    assert (value["namespace"], value["key"], value["value"]) == ("arch", "style", "REST")
    assert round((value["expires"] - value["timestamp"]) / 60_000) == 60


@through_each("write_handoff")
def test_write_a_handoff(shop, front_end):
    with opened(shop, front_end) as user:
        user.write_handoff(handoffs(shop)[0]["id"], "The totals are half converted.")
        with pytest.raises(Refused, match="some text"):
            user.write_handoff(handoffs(shop)[0]["id"], " ")
    assert "The totals are half converted." in shop.handoff()


def leave_two_tasks(world):
    for prompt, file in (("Fix the cart total.", "cart.py"), ("Print an invoice.", "invoice.py")):
        leave_at_limit(world, prompt, "claude-code", file)


@through_each("cancel_handoff")
@pytest.mark.parametrize(
    ("cancelled", "left"), [(0, ["cancelled", "pending"]), (1, ["pending", "cancelled"])]
)
def test_cancelling_a_handoff_closes_it_and_no_other(world, front_end, cancelled, left):
    leave_two_tasks(world)
    with opened(world, front_end) as user:
        user.cancel_handoff(handoffs(world)[cancelled]["id"])
        with pytest.raises(Refused, match="no session"):
            user.cancel_handoff("0123abcd")
    assert [entry["delivery"] for entry in handoffs(world)] == left


@through_each("accept_handoff")
def test_accepting_a_handoff_gives_what_the_command_shows_once(world, front_end):
    leave_two_tasks(world)
    with opened(world, front_end) as user:
        for left in ("pending", "taken"):
            shown = world.json("handoff")["handoff"]["text"]
            assert user.accept_handoff() == shown
            assert [entry["delivery"] for entry in handoffs(world)] == ["taken", left]
        assert user.accept_handoff() == ""


def test_a_running_server_answers_with_what_any_front_end_has_just_written(shop):
    with Server(shop) as server:
        readers = (Web(server), McpOverHttp(server))
        writers = (CommandLine(shop), Mcp(shop), McpOverHttp(server))
        for writer, animal in zip(writers, ("otters", "beavers", "voles"), strict=True):
            writer.write_page("zoo.md", f"We keep {animal}.")
            assert [len(reader.search(animal)) for reader in readers] == [1, 1]
            writer.delete_page("zoo.md")
            assert [reader.search(animal) for reader in readers] == [[], []]
            writer.remember(f"The zoo has {animal}.")
            assert all(animal in str(reader.memories()) for reader in readers)


# The same policy


def refusals_of(user, session, text):
    """Store the text in each way that a front end has. Gives why it refused, or ""."""
    arguments = {
        "remember": [text],
        "write_page": ["plan.md", text],
        "store_value": ["plan", text],
        "write_handoff": [session, text],
    }
    causes = {name: "" for name in arguments if hasattr(user, name)}
    for name in causes:
        try:
            getattr(user, name)(*arguments[name])
        except Refused as refusal:
            causes[name] = str(refusal)
    return causes


@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "by name"])
@pytest.mark.parametrize(
    ("marker", "cause"),
    [(b"[capture]\nenabled = false\n", "capture is off"), (b"[capture\n", ".ai-memory.toml")],
    ids=["off", "unreadable"],
)
def test_an_agent_stores_no_text_where_capture_is_not_on(shop, elsewhere, marker, cause):
    session, before = handoffs(shop)[0]["id"], stored(shop)
    (shop.project / ".ai-memory.toml").write_bytes(marker)
    causes = refusals_of(Mcp(shop, elsewhere), session, "Their merger is in May.")
    assert [name for name, said in causes.items() if cause not in said] == []
    assert stored(shop) == before


@pytest.mark.parametrize("front_end", ["command line", "web"])
def test_what_a_person_asks_to_have_stored_is_stored_where_capture_is_off(shop, front_end):
    (shop.project / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = false\n")
    with opened(shop, front_end) as user:
        assert not any(refusals_of(user, handoffs(shop)[0]["id"], FACT).values())
    assert FACT in texts(shop)


@through_each("forget")
def test_reading_forgetting_and_a_persons_global_memories_need_no_capture(shop, front_end):
    memory = remember(shop, FACT)
    (shop.project / ".ai-memory.toml").write_bytes(b"[capture]\nenabled = false\n")
    with opened(shop, front_end) as user:
        assert [hit["path"] for hit in user.search("staging")] == [memory["path"]]
        user.forget(memory["id"])
        is_agent = front_end == "mcp"
        with pytest.raises(Refused, match="capture") if is_agent else contextlib.nullcontext():
            user.remember("Always answer briefly.", everywhere=True)
    assert texts(shop) == ([] if is_agent else ["Always answer briefly."])


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_purged_text_and_secrets_are_kept_out(shop, front_end):
    session, secret = handoffs(shop)[0]["id"], "ghp_" + "a1b2" * 9
    shop.run("forget", "--purge", "--text", "zanzibar acquisition", "--confirm")
    with opened(shop, front_end) as user:
        assert not any(refusals_of(user, session, f"Deploy with {secret} today.").values())
        causes = refusals_of(user, session, "The Zanzibar acquisition closes in May.")
        told = shop.handoff()
    assert "was purged" in causes.pop("remember")
    assert not any(causes.values())
    assert "zanzibar" not in told.lower()
    assert shop.traces("zanzibar", secret) == []


# The same answers


@pytest.fixture(scope="module")
def readers(tmp_path_factory, runtime):
    """Each front end, on a store that holds things to show and things to leave out."""
    world = World(tmp_path_factory.mktemp("readers").resolve(), runtime)
    worked = say(world, "Fix the otter total.")
    worked.plan({"Add tests": "pending"})
    say(world, "Print an invoice.", agent="codex")
    world.session().start("clear")  # a window that was opened and never used
    world.session().end()
    say(world, "Write the otter post.", cwd=world.repository("blog"))
    for text in ("Never feed the otters.", "Otters eat at noon."):
        folder = page_of(world, remember(world, text)).parent
    (folder / "old.md").write_bytes(b"---\nsuperseded_by: new\n---\nAlways feed the otters.\n")
    remember(world, "I like otters.", "--global")
    world.run("consolidate")
    pages = {
        "zoo.md": "---\ntags: [animals]\n---\n# Zoo\nOtters and [[beavers]].",
        "old.md": "---\nexpires_at: 2020-01-01\n---\nOtters were here.",
    }
    for path, body in pages.items():
        world.run("write-page", "--path", path, "--body", body)
    world.run("memory", "store", "style", "REST")
    with Server(world) as server:
        yield CommandLine(world), Mcp(world), Web(server)


def test_memories_are_listed_alike(readers):
    listed = [[(m["id"], m["text"]) for m in reader.memories()] for reader in readers]
    assert listed[0] == listed[1] == listed[2]
    live = ["I like otters.", "Never feed the otters.", "Otters eat at noon."]
    assert sorted(text for _, text in listed[0]) == live
    page = readers[2].server.get(f"{WEB}/memories").text
    rows = re.findall(r"(?s)<li\b.*?/memories/forget/\w+", page)
    [struck] = (row for row in rows if "<s>" in row)
    assert "Always feed the otters." in struck
    assert [row.rpartition("/")[2] for row in rows if row != struck] == [n for n, _ in listed[0]]


def test_search_finds_alike(readers):
    hits = [reader.search("otters") for reader in readers]
    assert hits[0] == hits[2]
    answers = [[(hit["id"], hit["answer"]) for hit in own if hit.get("answer")] for own in hits]
    assert answers[0] == answers[1] != []
    assert {hit["path"] for hit in hits[1]} == {hit["path"] for hit in hits[0]}
    paths = [hit["path"] for hit in hits[0]]
    folders = sorted(path.partition("/")[0] for path in paths)
    assert folders == ["memories", "memories", "memories", "sessions", "zoo.md"]
    page = readers[2].server.get("/web/search", q="otters", project="shop").text
    places = [hit["session"] if hit["turn"] else hit["path"] for hit in hits[0]]
    assert re.findall(r'/[ps]/([^"?]+)[^"]*#hit"', page) == places


def test_a_page_is_read_alike(readers):
    command_line, mcp, web = (reader.read_page("zoo.md") for reader in readers)
    assert command_line == web == mcp | {"project": web["project"]}
    assert (web["title"], web["tags"]) == ("Zoo", ["animals"])


def test_sessions_and_their_events_are_listed_alike(readers):
    command_line, mcp, web = readers
    sessions = command_line.json("sessions")
    assert {session["title"] for session in sessions} == {
        "Fix the otter total.",
        "Print an invoice.",
    }
    assert web.get("sessions") == sessions
    assert web.get("handoffs") == command_line.json("handoff", "--list")
    assert web.server.api("projects") == command_line.world.json("projects")
    for name in (session["id"] for session in sessions):
        events = mcp.call("read_session_observations", session_id=name)["observations"]
        assert events and web.get(f"sessions/{name}/observations") == events
        restored = command_line.json("session", "restore", name)
        assert mcp.call("context_restore", snapshotId=name) == restored


def test_briefings_findings_and_values_are_alike(readers):
    command_line, mcp, web = readers
    assert mcp.call("briefing") == web.get("briefing")
    assert mcp.call("recent")["hits"] == web.get("recent")
    findings = command_line.json("lint")
    assert findings and mcp.call("lint")["findings"] == findings
    for listed in (
        command_line.json("memory", "list"),
        mcp.call("usage", action="list")["entries"],
    ):
        assert [(value["key"], value["value"]) for value in listed] == [("style", "REST")]


def test_sessions_are_counted_alike_and_only_if_they_had_a_prompt(readers):
    command_line, mcp, web = readers
    status, projects = command_line.json("status"), command_line.json("projects")
    [shop] = (project for project in projects if project["name"] == "shop")
    listed = web.server.get("/web").text.partition('id="projects"')[2]
    counts = {
        "sessions": len(command_line.json("sessions")),
        "status": status["project"]["sessions"],
        "projects": shop["sessions"],
        "stats": command_line.json("stats")["sessions"],
        "memory_status": mcp.call("status")["counts"]["sessions"],
        "briefing": web.get("briefing")["counts"]["sessions"],
        "web page": int(re.search(r">shop</a>.*?(\d+) session", listed)[1]),
    }
    assert counts == dict.fromkeys(counts, 2)
    assert status["counts"]["sessions"] == sum(project["sessions"] for project in projects) == 3
