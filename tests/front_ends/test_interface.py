"""The released commands, JSON, routes and MCP tools, as far as the manual showed them.

tests/data/released/ holds what release 0.1.0 offered. `commands.json` is a copy of its table of
commands, where null stands for a flag without a value. The other files are what it answered in the
scene below:

    AI_MEMORY_TEST_BINARY=/path/to/release python -m tests.front_ends.test_interface

They are promises, so record them again only from a release, and review every line that goes.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import ROOT, World, unpacked
from tests.support.mock_provider import MockProvider
from tests.support.remembering import remember, say
from tests.support.rust_store import Rust
from tests.support.serving import Server, rpc
from tests.support.transcript_builders import Claude

RELEASED = ROOT / "tests" / "data" / "released"
GIT = shutil.which("git")
UNKNOWN = "--no-such-flag"
API, WEB = "/api/v1/workspaces/default/projects/shop", "/web/w/default/shop"
# Each is in the changelog. A search's reply spends its room on answers; `search --json` has all.
ANNOUNCED_BREAKS = [
    "memory_query: $.hits[].project was ['string'], and is gone",
    "memory_query: $.hits[].snippet was ['string'], and is gone",
    "memory_query: $.hits[].rank was ['integer'], and is gone",
    "memory_query.limit: its default was 10, and is None",
]
JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_bytes())


# Commands and flags


def shortest_call(command):
    """Its required arguments alone."""
    needed = [p for p in command["positionals"] if p["count"] in ("1", "+")]
    words = [positional.get("choices", ["text"])[0] for positional in needed]
    return words + [word for flag in command["required"] for word in (flag, "text")]


def longest_calls(command):
    """Every flag with each of its values, once for each choice of a positional argument."""
    flags = []
    for flag, values in command["flags"].items():
        flags += [flag if value is None else f"{flag}={value}" for value in values]
    calls = [[]]
    for positional in command["positionals"]:
        times = 1 if positional["count"] in ("1", "?") else 2
        words = positional.get("choices", ["text"])
        calls = [call + [word] * times for call in calls for word in words]
    return [call + flags for call in calls]


def refusal_of(world, *words):
    """An unknown flag stops the call once it is parsed, and should be the only complaint."""
    done = world.run(UNKNOWN, *words, check=False)
    return done.returncode, done.stderr.strip().rpartition("error: ")[2]


@pytest.mark.parametrize("name", released("commands"))
def test_a_released_command_takes_its_released_arguments_and_needs_no_more(world, name):
    command = released("commands")[name]
    calls = longest_calls(command)
    if name != "search":  # whose query may itself look like a flag
        calls.append(shortest_call(command))
    for call in calls:
        refusal = refusal_of(world, *name.split(), *call)
        assert refusal == (2, f"unrecognized arguments: {UNKNOWN}"), call


def test_the_hook_takes_its_released_flags(world):
    """It reads them by itself and refuses none, so each is held to its effect."""
    other = ("--data-dir", world.folder / "other")

    def hook(event, agent, *flags):
        payload = {"session_id": agent, "cwd": str(world.project), "prompt": "Fix the cart."}
        call = (*other, "hook", "--event", event, "--agent", agent, *flags)
        done = world.run(*call, stdin=json.dumps(payload).encode())
        assert done.stderr == ""
        return done.stdout

    assert json.loads(hook("user-prompt", "cursor", "--check-capture"))["disposition"] == "keep"
    assert json.loads(hook("user-prompt", "codex", "--server-url", "unused")) == {}
    assert [session["agent"] for session in world.json("sessions", *other)] == ["codex"]
    assert hook("session-start", "aider", "--output", "text").startswith("ai-memory: pending")
    hook("user-prompt", "gemini-cli")
    assert "Fix the cart." in str(json.loads(hook("session-start", "goose", "--output", "json")))


def test_the_program_takes_its_released_flags(world):
    assert world.run("--version").stdout.startswith("ai-memory ")
    for flag in ("-h", "--help"):
        assert "--data-dir" in world.run(flag).stdout


# Shapes of JSON


def types_in(value, path="$"):
    """Each place in a JSON value with its type. `[]` stands for all items of a list."""
    yield path, JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from types_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from types_in(item, f"{path}[]")


class Shapes(dict):
    """For each name, what its answers held: {place: the types seen there}."""

    def note(self, name, facts):
        shape = self.setdefault(name, {})
        for place, fact in facts:
            shape[place] = sorted({*shape.get(place, ()), fact})


def broken_promises(then, now):
    return [
        f"{name}: {place} was {facts}, and is {now.get(name, {}).get(place, 'gone')}"
        for name, shape in then.items()
        for place, facts in shape.items()
        if now.get(name, {}).get(place) != facts
    ]


class Scene:
    """Asks everything of a store that has some of everything, and keeps the answers' shapes."""

    def __init__(self, world):
        self.world = world
        self.outputs, self.routes, self.replies = Shapes(), Shapes(), Shapes()
        self.ask_an_empty_store()
        self.hold_sessions()
        self.write_pages()
        self.revise_memories()
        self.read_by_command()
        with Server(world) as self.server:
            self.read_by_route()
            self.read_by_tool()
            self.write_by_tool()
            self.write_by_route()
        self.import_and_export()
        self.check_the_installation()
        self.erase()

    def output(self, name, *arguments, **options):
        """Run the command `name`, whose words may include flags that change its answer's shape."""
        words = (*name.split(), *arguments, "--json")
        done = self.world.run(*words, check=False, **options)
        assert done.stdout, (words, done.stderr)
        answer = json.loads(done.stdout)
        self.outputs.note(name, types_in(answer))
        return answer

    def route(self, name, body=None, headers=None, query=None, **parts):
        """`name` is a method, a path whose `{parts}` are filled in, and maybe a remark."""
        method, path = name.split()[:2]
        response = self.server.request(method, path.format(**parts), body, headers, **query or {})
        kind = response.getheader("Content-Type").partition(";")[0]
        self.routes.note(name, [("status", response.status), ("content type", kind)])
        if kind != "application/json":
            return response.text
        answer = json.loads(response.text)
        # Each tool's own arguments are held apart, where they may be widened.
        places = types_in(answer)
        self.routes.note(name, (pair for pair in places if ".inputSchema." not in pair[0]))
        return answer

    def tool(self, name, **arguments):
        message = rpc("tools/call", name=name, arguments=arguments)
        response = self.server.post("/mcp", message, cwd=self.world.project)
        result = json.loads(response.text)["result"]
        assert not result["isError"], (name, result)
        reply = json.loads(result["content"][0]["text"])
        self.replies.note(f"{name} {arguments.get('action', '')}".strip(), types_in(reply))
        return reply

    def ask_an_empty_store(self):
        self.output("handoff")

    def hold_sessions(self):
        claude = Claude(self.world)
        claude.prompt("From now on use no floats. Fix the cart total. Don't touch the tax API.")
        usage = {"input_tokens": 900, "output_tokens": 40}
        claude.line("assistant", message={"id": "msg_a", "content": [], "usage": usage})
        claude.result(claude.call("Agent", subagent_type="Explore", description="Find totals"))
        claude.read()
        first = claude.hooks
        first.plan({"Use pennies": "completed", "Add tests": "pending"})
        first.edit("cart.py")
        call = {"tool_name": "Bash", "tool_input": {"command": "pytest -q"}, "duration_ms": 1200}
        for line in (3, 41):
            error = f"Exit code 1\ncart.py:{line}: KeyError: 'total'\n1 failed"
            first.send("post-tool-use-failure", **call, error=error)
        subagent = {"agent_id": "a1", "agent_type": "Explore"}
        first.send("post-tool-use", **call, **subagent, tool_response={"stdout": "2 passed"})
        first.reply("The total now rounds once.")
        first.end()
        second = self.world.session("codex")
        second.start()
        second.prompt("Rename the coupon module.")
        second.reply("It is renamed.")
        self.world.run("maintain")
        self.claude = claude
        self.codex = second.fields["session_id"]

    def write_pages(self):
        pages = {
            "notes/money.md": "---\ntags: [billing]\n---\nAmounts are pennies. See [[nowhere]].",
            "notes/freeze.md": "---\nexpires_at: 2020-01-01\n---\nThe freeze is on.",
            "_slots/focus.md": "Ship the cart.",
        }
        for path, text in pages.items():
            self.world.run("write-page", "--path", path, "--body", "-", stdin=text.encode())
        self.world.run("memory", "store", "owner", "alice", "--ttl", "86400")
        self.world.run("memory", "store", "style", "REST", "--namespace", "arch")

    def revise_memories(self):
        self.output("remember", "Releases go through infra/ship.tf.", "--pin")
        for text in ("Always squash merges.", "Never squash merges.", "Don't squash merges."):
            remember(self.world, text)
        for text in ("The cache is Redis.", "The cache is Memcached.", "The queue is Kafka."):
            remember(self.world, text)
        [folder] = self.world.data.glob("pages/shop-*/memories")
        (folder / "twin.md").write_bytes(b"The cache is Redis.\n")
        (folder / "heir.md").write_bytes(b"---\nsupersedes: ['[[old]]']\n---\nCI is on Linux.\n")
        self.output("consolidate")
        self.output("forget-sweep")
        self.output("undo")
        self.output("forget", "Kafka")

    def read_by_command(self):
        for name in (
            *("handoff", "handoff --list", "sessions", "projects", "status", "stats", "lint"),
            *("changes", "memory list", "memory stats", "memory export"),
        ):
            self.output(name)
        self.output("memories", "--all")
        self.output("search", "pennies")
        self.output("read-page", "--path", "notes/money.md")
        self.output("memory get", "owner")
        self.output("memory query", "alice")
        self.output("handoff --from-transcript", self.claude.path)
        self.output("handoff --use", self.codex)
        for name in ("session restore", "hook session-restore"):
            self.output(name, "-s", self.claude.id)
        for name in ("session end", "hook session-end"):
            self.output(name, "-s", self.claude.id, "--export-metrics")

    def read_by_route(self):
        for path in ("/healthz", "/api/v1/workspaces", "/api/v1/projects"):
            self.route(f"GET {path}")
        for part in "pages recent briefing overview handoffs sessions memories".split():
            self.route(f"GET {API}/{part}")
        self.route(f"GET {API}/pages/{{path}}", path="notes/money.md")
        self.route(f"GET {API}/sessions/{{id}}/observations", id=self.claude.id)
        self.route("GET /api/v1/search", query={"q": "pennies", "project": "shop", "limit": 5})
        self.route("POST /api/v1/search", {"query": "pennies", "cwd": str(self.world.project)})
        for path in ("/", "/web", "/web/", "/web/health", "/web/style.css", "/web/search"):
            self.route(f"GET {path}")
        for part in ("", "/", "/stats", "/memories"):
            self.route(f"GET {WEB}{part}")
        self.route(f"GET {WEB}/p/{{path}}", path="notes/money.md")
        self.route(f"GET {WEB}/s/{{id}}", id=self.claude.id)
        self.route(f"GET {API}/pages/{{path}} that is missing", path="missing.md")
        self.route(f"GET {API}/recent with a bad limit", query={"limit": 0})
        self.route("GET /hook by the wrong method")
        anonymous = {"Authorization": None}
        self.route("GET /api/v1/projects without the token", headers=anonymous)
        self.route("GET /web from the printed link", None, anonymous, {"token": self.server.token})

    def read_by_tool(self):
        hello = rpc("initialize", protocolVersion="2025-06-18")
        self.route("POST /mcp to initialize", hello)
        self.route("POST /mcp/ to initialize", hello)
        self.route("POST /mcp to notify", {"jsonrpc": "2.0", "method": "notifications/initialized"})
        self.route(
            "POST /mcp to call a tool", rpc("tools/call", name="memory_install_self_routing")
        )
        self.route("POST /mcp with an unknown method", rpc("tools/sharpen"))
        listing = self.route("POST /mcp to list tools", rpc("tools/list"))["result"]["tools"]
        self.tools = {tool["name"]: tool["inputSchema"] for tool in listing}
        for name in "recent status briefing memories lint install_self_routing".split():
            self.tool(f"memory_{name}")
        self.tool("memory_query", query="pennies", explain=True)
        for query, limit in (("q", "n"), ("search", "top_k")):  # the Rust tool's other names
            assert len(self.tool("memory_query", **{query: "cart pennies", limit: 1})["hits"]) == 1
        self.tool("memory_explore", focus="pennies")
        self.tool("memory_read_page", path="notes/money.md")
        self.tool("memory_read_session_observations", session_id=self.claude.id)
        self.tool("memory_auto_improve", session_id=self.claude.id)
        self.tool("context_restore", snapshotId=self.claude.id)

    def write_by_tool(self):
        self.tool("memory_write_page", path="long.md", body="Otters swim.\n" * 2000)
        self.tool("memory_read_page", path="long.md")
        self.tool("memory_feedback", path="long.md", signal="helpful")
        self.tool("memory_delete_page", path="long.md")
        for text in ("Main is protected by a hook.", "Main is protected by a check."):
            self.tool("memory_remember", text=text)
        self.tool("memory_consolidate", session_id=self.claude.id)
        self.tool("memory_forget", id=self.tool("memory_remember", text="CI is slow.")["id"])
        self.tool("memory_forget_sweep")
        for action in ("store", "retrieve", "list", "search", "delete", "retrieve"):
            self.tool("memory_usage", action=action, key="lock", value="bob")
        self.tool("memory_backup")
        begun = self.tool("memory_handoff_begin", summary="The totals are half converted.")
        self.tool("memory_handoff_cancel", handoff_id=begun["handoff_id"])
        self.tool("memory_handoff_begin", summary="The totals are converted.")
        for _ in range(len(self.world.json("handoff", "--list")) + 1):  # until none is pending
            self.tool("memory_handoff_accept")

    def write_by_route(self):
        payload = {"session_id": "remote", "cwd": str(self.world.project), "prompt": "Add a tax."}
        self.route("POST /hook", payload, query={"event": "user-prompt", "agent": "codex"})
        good = {"url": "/hook?event=stop&agent=codex", "body": payload}
        self.route("POST /hook/batch", [good])
        self.route("POST /hook/batch with a bad item", [good, good | {"body": "not JSON"}])
        self.route(f"POST {WEB}/handoff/{{id}}/edit", b"text=The+tax+is+next.", id="remote")
        assert "The tax is next." in self.route("GET /handoff", query={"project": "shop"})
        self.route(f"POST {WEB}/handoff/{{id}}/cancel", b"", id="remote")
        self.route(f"POST {WEB}/memories/remember/new", b"text=Builds+are+slow.&pin=on")
        self.route(f"POST {WEB}/memories/forget/{{id}}", b"", id="slow")
        [forgetting, *_] = self.world.json("changes")
        self.route(f"POST {WEB}/memories/undo/{{id}}", b"", id=forgetting["id"])

    def import_and_export(self):
        Claude(self.world).prompt("Print an invoice.")
        self.output("import sessions")
        rust = Rust(self.world.folder / "rust")
        with contextlib.closing(rust.db):
            rust.project("blog", self.world.repository("blog"))
            rust.page("posts.md", "Posts are in MDX.")
            rust.page("empty.md", "")
            rust.session("Draft the launch post.")
            rust.handoff("The post is half written.")
            self.output("import ai-memory", rust.folder)
        own = Path(self.output("bridge status")["file"])
        own.parent.mkdir(parents=True, exist_ok=True)
        own.write_bytes(b"- Builds need Java 21\n")
        self.output("bridge import")
        self.output("bridge sync", "--apply")
        self.output("backup")
        if GIT:
            remote = self.world.folder / "remote.git"
            subprocess.run([GIT, "init", "-q", "--bare", remote], env=self.world.env, check=True)
            path = os.pathsep.join((self.world.env["PATH"], os.path.dirname(GIT)))
            self.output("sync", remote, env={"PATH": path})

    def check_the_installation(self):
        self.output("doctor")
        self.output("bench", "--runs", "1", "--sessions", "1")
        with MockProvider() as provider:
            self.output("llm-test", env=provider.env())
        payload = json.dumps({"cwd": str(self.world.project), "prompt": "Hello."}).encode()
        self.output("hook --check-capture", "--event", "user-prompt", stdin=payload)
        stray = say(self.world, "Fix the typo in the post.")
        stray.edit(self.world.folder / "blog" / "post.md")
        self.output("audit-contamination")

    def erase(self):
        self.output("forget --purge", "--text", "the coupon module", "--confirm")
        self.output("purge-project", "--confirm")


@pytest.fixture(scope="module")
def scene(tmp_path_factory, runtime):
    return Scene(World(tmp_path_factory.mktemp("interface").resolve(), runtime))


def narrowings(then, now, place):
    """Where the JSON schema `now` refuses what `then` allowed, or means something else by it."""
    for key in ("type", "default"):
        if key in then and now.get(key) != then[key]:
            yield f"{place}: its {key} was {then[key]!r}, and is {now.get(key)!r}"
    if "enum" in now and not ("enum" in then and set(then["enum"]) <= set(now["enum"])):
        yield f"{place}: it takes only {now['enum']}"
    for key, sign in {"minimum": -1, "maximum": 1, "maxLength": 1, "maxItems": 1}.items():
        if key in now and (key not in then or sign * now[key] < sign * then[key]):
            yield f"{place}: its {key} is {now[key]}"
    for name in set(now.get("required", ())) - set(then.get("required", ())):
        yield f"{place}: it requires {name}"
    for key in then.keys() & {"items", "additionalProperties"}:
        yield from narrowings(then[key], now.get(key, {}), f"{place}[]")
    for name, schema in then.get("properties", {}).items():
        yield from narrowings(schema, now.get("properties", {}).get(name, {}), f"{place}.{name}")


def test_outputs_routes_and_tools_keep_what_was_released(scene):
    """One test, so that a parallel run plays the scene once."""
    outputs = {name: shape for name, shape in released("outputs").items() if GIT or name != "sync"}
    broken = broken_promises(outputs, scene.outputs)
    broken += broken_promises(released("routes"), scene.routes)
    broken += broken_promises(released("tool-replies"), scene.replies)
    for name, schema in released("tools").items():
        broken += narrowings(schema, scene.tools.get(name, {}), name)
    assert broken == ANNOUNCED_BREAKS, "\n".join(broken)


def test_the_record_has_an_answer_of_every_tool_and_every_command_that_prints_json():
    assert {name.split()[0] for name in released("tool-replies")} == released("tools").keys()
    printing = [
        name for name, command in released("commands").items() if "--json" in command["flags"]
    ]
    recorded = [f"{name} " for name in released("outputs")]
    assert [name for name in printing if not any(r.startswith(f"{name} ") for r in recorded)] == []


def record():
    with tempfile.TemporaryDirectory() as folder:
        runtime = unpacked(Path(folder, "runtime").resolve())
        scene = Scene(World(Path(folder, "scene").resolve(), runtime))
    files = {"outputs": scene.outputs, "routes": scene.routes, "tool-replies": scene.replies}
    for name, entries in (files | {"tools": scene.tools}).items():
        blocks = []
        for key, entry in entries.items():
            lines = (f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in entry.items())
            blocks.append(f"  {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n  }")
        (RELEASED / f"{name}.json").write_bytes(("{\n" + ",\n".join(blocks) + "\n}\n").encode())


if __name__ == "__main__":
    record()
