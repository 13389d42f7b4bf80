"""MCP: the official SDK on both transports, raw JSON-RPC, and what each tool does."""

import asyncio
import json
import uuid

import pytest

from tests.support.harness import WINDOWS, World
from tests.support.serving import Server, rpc

TASK = "The cart total ignores quantity. Never use floats for money."
HANDSHAKES = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
STATELESS = "2026-07-28"
READERS = {"query", "recent", "read_page", "read_session_observations", "status", "briefing"}
READERS |= {"explore", "lint", "install_self_routing"}
WRITERS = {"handoff_begin", "handoff_accept", "handoff_cancel", "write_page", "delete_page"}
WRITERS |= {"forget_sweep"}
MOST_CHARACTERS = 25_000


@pytest.fixture(scope="module")
def server(tmp_path_factory, runtime):
    with Server(World(tmp_path_factory.mktemp("mcp").resolve(), runtime)) as server:
        server.write_page("notes/money.md", "Amounts are pennies.", cwd=server.world.project)
        yield server


class Client:
    """Calls tools over HTTP, for one folder or for none."""

    def __init__(self, server, folder=""):
        self.server, self.folder = server, folder

    def result(self, tool, arguments):
        response = self.server.post("/mcp", call(tool, **arguments), cwd=self.folder)
        result = json.loads(response.text)["result"]
        [block] = result["content"]
        assert len(block["text"]) < MOST_CHARACTERS
        return result["isError"], block["text"]

    def __call__(self, tool, **arguments):
        failed, text = self.result(tool, arguments)
        assert not failed, text
        return json.loads(text)

    def refusal(self, tool, **arguments):
        failed, text = self.result(tool, arguments)
        assert failed, text
        return text

    def found(self, query, **arguments):
        return [hit["path"] for hit in self("query", query=query, **arguments)["hits"]]


@pytest.fixture
def folder(server):
    return server.world.repository(f"app-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def memory(server, folder):
    return Client(server, folder)


def call(tool, **arguments):
    return rpc("tools/call", name=f"memory_{tool}", arguments=arguments)


def stateless(message, version=STATELESS):
    """The message as a 2026 client sends it, and its HTTP headers."""
    meta = {"protocolVersion": version, "clientCapabilities": {}}
    params = message["params"] | {
        "_meta": {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    }
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": message["method"]}
    return message | {"params": params}, headers | {"Mcp-Name": params.get("name")}


def over_stdio(world, *messages, **options):
    lines = (m if isinstance(m, bytes) else json.dumps(m).encode() for m in messages)
    done = world.run("mcp", stdin=b"\n".join(lines), **options)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def text_of(reply):
    return reply["result"]["content"][0]["text"]


# The protocol


@pytest.mark.parametrize(("mode", "version"), [("legacy", HANDSHAKES[-1]), ("auto", STATELESS)])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_sdk_writes_and_finds_a_page(server, world, folder, transport, mode, version):
    excuse = ImportError if WINDOWS else ModuleNotFoundError  # Wine can't load its pydantic
    mcp = pytest.importorskip("mcp", exc_type=excuse)
    httpx = pytest.importorskip("httpx2")
    from mcp.client.streamable_http import streamable_http_client

    async def talk():
        headers = {"Authorization": f"Bearer {server.token}"}
        async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
            if transport == "http":
                target = streamable_http_client(f"{server.url}/mcp", http_client=http)
            else:  # in another store, for which no server runs
                start = {"command": str(world.program), "args": ["mcp"], "env": world.env}
                target = mcp.StdioServerParameters(**start, cwd=folder)
            async with mcp.Client(target, mode=mode) as client:
                assert client.protocol_version == version
                assert "memory_query" in client.instructions
                assert "memory_query" in [tool.name for tool in (await client.list_tools()).tools]
                where = {"cwd": str(folder)} if transport == "http" else {}
                page = {"path": "税.md", "body": "消費税 is rounded down."}
                await client.call_tool("memory_write_page", page | where)
                assert (await client.call_tool("memory_query", where)).is_error
                return await client.call_tool("memory_query", {"query": "消費税", **where})

    reply = json.loads(asyncio.run(talk()).content[0].text)
    assert (reply["project"], reply["hits"][0]["path"]) == (folder.name, "税.md")


@pytest.mark.parametrize("version", HANDSHAKES)
def test_each_handshake_version_works_over_http(server, version):
    hello = json.loads(server.post("/mcp", rpc("initialize", protocolVersion=version)).text)
    assert hello["result"]["protocolVersion"] == version
    headers = {"MCP-Protocol-Version": version}
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    response = server.post("/mcp", notice, headers=headers)
    assert (response.status, response.text) == (202, "")
    response = server.post("/mcp", call("query", q="pennies", project="shop"), headers=headers)
    assert response.getheader("Content-Type").startswith("application/json")
    assert "notes/money.md" in text_of(json.loads(response.text))


def test_each_version_works_over_stdio_and_an_unknown_one_is_offered_the_newest(server):
    hellos = [rpc("initialize", protocolVersion=version) for version in (*HANDSHAKES, "1999-01-01")]
    query = call("query", query="pennies")
    *replies, old, new = over_stdio(server.world, *hellos, query, stateless(query)[0])
    assert [r["result"]["protocolVersion"] for r in replies] == [*HANDSHAKES, HANDSHAKES[-1]]
    assert "notes/money.md" in text_of(old) and text_of(new) == text_of(old)
    assert new["result"]["resultType"] == "complete"


def test_discovery_and_listing_need_no_handshake_in_2026(server):
    results = []
    for method in ("server/discover", "tools/list"):
        body, headers = stateless(rpc(method))
        results.append(json.loads(server.post("/mcp", body, headers=headers).text)["result"])
        assert {"resultType", "ttlMs", "cacheScope"} <= results[-1].keys()
    assert results[0]["supportedVersions"] == [*HANDSHAKES, STATELESS]


@pytest.mark.parametrize(
    ("message", "version", "changed", "status", "code"),
    [
        (rpc("tools/list"), "2099-01-01", {}, 400, -32022),
        (rpc("tools/list"), STATELESS, {"MCP-Protocol-Version": None}, 400, -32020),
        (rpc("tools/list"), STATELESS, {"Mcp-Method": "tools/call"}, 400, -32020),
        (call("status"), STATELESS, {"Mcp-Name": "memory_query"}, 400, -32020),
        (rpc("ping"), STATELESS, {}, 404, -32601),
    ],
)
def test_a_bad_2026_request_gets_its_status_and_code(
    server, message, version, changed, status, code
):
    body, headers = stateless(message, version)
    response = server.post("/mcp", body, headers=headers | changed)
    assert (response.status, json.loads(response.text)["error"]["code"]) == (status, code)


def test_an_older_client_gets_400_for_a_bad_version_and_never_404(server):
    unknown = {"MCP-Protocol-Version": "1999-01-01"}
    assert server.post("/mcp", rpc("ping"), headers=unknown).status == 400
    response = server.post("/mcp", rpc("resources/list"))
    assert (response.status, json.loads(response.text)["error"]["code"]) == (200, -32601)


def test_stdio_answers_each_bad_message_and_carries_on(server):
    codes = [
        (b"{not JSON", -32700),
        (b'"\xff"', -32700),
        (b"[" * 100_000, -32700),
        (b"x" * (11 << 20), -32700),
        ([], -32600),
        ({"id": 1, "method": "ping"}, -32600),
        ({"jsonrpc": "2.0", "id": 1}, -32600),
        (rpc("resources/list"), -32601),
        (call("nothing"), -32602),
    ]
    silent = [b"", {"jsonrpc": "2.0", "method": "x"}, {"jsonrpc": "2.0", "id": 1, "result": {}}]
    last = call("status", cwd="/a\0b"), rpc("ping") | {"id": 0}
    *errors, refusal, pong = over_stdio(server.world, *(m for m, _ in codes), *silent, *last)
    assert [reply["error"]["code"] for reply in errors] == [code for _, code in codes]
    assert refusal["result"]["isError"]
    assert pong == {"jsonrpc": "2.0", "id": 0, "result": {}}


def test_a_batch_is_answered_as_a_batch(server):
    batch = [rpc("ping") | {"id": "a"}, {"jsonrpc": "2.0", "method": "x"}, rpc("ping")]
    assert [reply["id"] for reply in json.loads(server.post("/mcp", batch).text)] == ["a", 1]


def test_tools_are_listed_briefly_and_readers_are_marked(server):
    listing = server.post("/mcp", rpc("tools/list")).text
    tools = json.loads(listing)["result"]["tools"]
    reads = {t["name"].removeprefix("memory_"): t["annotations"]["readOnlyHint"] for t in tools}
    assert reads.items() >= (dict.fromkeys(READERS, True) | dict.fromkeys(WRITERS, False)).items()
    assert all(0 < len(tool["description"]) < 160 for tool in tools)
    assert len(listing) < 550 * len(tools)
    assert not any(word in listing for word in ("anyOf", "oneOf", "allOf", "$ref"))


@pytest.mark.parametrize(
    ("tool", "arguments", "named"),
    [
        ("query", {}, "query"),
        ("query", {"query": "a", "limit": 0}, "limit"),
        ("read_page", {}, "path"),
        ("read_page", {"path": "missing.md"}, "missing.md"),
        ("write_page", {"path": "../out.md", "body": "Text."}, "../out.md"),
        ("write_page", {"path": "a.md", "body": "Text.", "expires_at": "soon"}, "expires_at"),
        ("handoff_begin", {"summary": " "}, "text"),
        ("handoff_cancel", {"handoff_id": "abc"}, "abc"),
    ],
)
def test_a_bad_argument_is_a_result_that_names_it(memory, tool, arguments, named):
    assert named in memory.refusal(tool, **arguments)


# The tools


def test_a_page_is_written_read_listed_and_deleted(memory):
    fields = {"title": "Tax", "tags": ["money"], "pinned": True, "tier": "procedural"}
    assert memory("write_page", path="tax", body="Round it down.", **fields)["path"] == "tax.md"
    page = memory("read_page", path="tax.md")
    assert page.items() >= (fields | {"body": "Round it down.\n"}).items()
    assert memory("read_page", q="rounding") == page
    assert [hit["path"] for hit in memory("recent", n=1)["hits"]] == ["tax.md"]
    assert [memory("delete_page", path="tax.md")["deleted"] for _ in range(2)] == [True, False]
    assert memory.found("round") == []


def test_a_pages_own_front_matter_stands_unless_an_argument_is_given(memory):
    memory(
        "write_page", path="a.md", body="---\ntier: working\ntitle: Own\n---\nText.", title="New"
    )
    page = memory("read_page", path="a.md")
    assert (page["tier"], page["title"]) == ("working", "New")


def test_secrets_are_neither_stored_nor_read_back(server, memory, folder):
    secret = "ghp_" + "a1B2" * 9
    file = server.write_page("deploy.md", f"Deploy with {secret}.", cwd=folder)
    assert secret not in file.read_text("utf-8")
    file.write_text(f"# Deploy with {secret}\n\nThe token is {secret}.", "utf-8")
    for tool in ("read_page", "query", "recent"):
        reply = json.dumps(memory(tool, query="deploy"))
        assert "deploy.md" in reply and secret not in reply


def test_a_session_is_counted_found_and_explored(server, memory, folder):
    server.work(folder, TASK, "Fixed the multiplication.")
    server.world.run("remember", "Never round twice.", cwd=folder)
    server.world.run("write-page", "--path", "_rules/money", "--body", "Keep pennies.", cwd=folder)
    assert memory("status")["counts"].items() >= {"sessions": 1, "pages_latest": 3}.items()
    assert [path.partition("/")[0] for path in memory.found("multiplication")] == ["sessions"]
    briefing = memory("briefing", recent_pages_limit=1)
    assert (briefing["pending_handoff_count"], len(briefing["recent_pages"])) == (1, 1)
    assert {page["path"].partition("/")[0] for page in briefing["rules"]} == {"_rules", "memories"}
    digest = memory("explore", focus="pennies")
    assert "Never use floats" in digest["latest_session"]
    assert digest["hits"][0]["path"] == "_rules/money.md"
    assert memory("briefing")["pending_handoff_count"] == 1


def test_a_sessions_events_are_filtered_ordered_and_paged(server, memory, folder):
    def bodies(**arguments):
        return [e["body"] for e in memory("read_session_observations", **arguments)["observations"]]

    first = server.work(folder, "An older task.")
    server.work(folder, TASK, "Fixed. " * 100)
    server.session(folder).prompt("Still going.")
    assert bodies(kinds=["prompt"]) == bodies(query="FLOATS") == [TASK]
    assert bodies(order="desc") == bodies()[::-1]
    assert bodies(offset=1, limit=2) == bodies()[1:3]
    assert max(map(len, bodies(body_max_chars=200))) == 200
    assert "An older task." in bodies(session_id=first.fields["session_id"])


def test_a_written_handoff_goes_to_the_next_session_before_an_automatic_one(server, memory, folder):
    lists = {"next_steps": ["Ship it"], "open_questions": ["Which tax?"], "files_touched": ["a.py"]}
    memory("handoff_begin", summary="Coupons are half done.", **lists)
    session = server.session(folder)
    session.prompt(TASK)
    session.end()
    handoff = server.world.handoff(cwd=folder)
    assert all(fact in handoff for fact in ("half done", "Ship it", "Which tax?", "a.py"))


def test_a_handoff_is_accepted_once(server, memory, folder):
    server.work(folder, TASK)
    handoff = memory("handoff_accept")["handoff"]
    assert handoff["from_agent"] == "claude-code" and "Never use floats" in handoff["summary"]
    assert memory("handoff_accept")["handoff"] is None
    assert server.session(folder, "codex").start() == ""


def test_a_session_is_not_handed_its_own_work(server, folder):
    session = server.session(folder)
    session.prompt(TASK)
    hello = rpc("initialize", clientInfo={"name": "claude-code"})
    env = {"CLAUDE_CODE_SESSION_ID": session.fields["session_id"]}
    _, reply = over_stdio(server.world, hello, call("handoff_accept"), cwd=folder, env=env)
    assert json.loads(text_of(reply))["handoff"] is None


def test_a_cancelled_handoff_is_not_delivered(server, memory, folder):
    written = memory("handoff_begin", summary="Coupons are half done.")["handoff_id"]
    outcomes = [memory("handoff_cancel", handoff_id=written)["cancelled"] for _ in range(2)]
    assert outcomes == [True, False]
    assert server.session(folder, "codex").start() == ""


def test_an_expired_page_is_hidden_and_then_swept(memory):
    memory("write_page", path="old.md", body="The freeze is on.", expires_at="2001-01-01")
    memory("write_page", path="new.md", body="The freeze is off.", expires_at="2999-01-01")
    assert memory.found("freeze") == ["new.md"]
    assert memory("forget_sweep", dry_run=True)["archived"] == ["old.md"]
    assert sorted(memory.found("freeze", include_expired=True)) == ["new.md", "old.md"]
    assert memory("forget_sweep")["archived"] == ["old.md"]
    assert memory.found("freeze", include_expired=True) == ["new.md"]


def test_lint_finds_a_broken_link(memory):
    memory("write_page", path="a.md", body="See [[nowhere]].")
    [finding] = memory("lint", no_llm=True, dry_run=True)["findings"]
    assert (finding["kind"], finding["path"]) == ("broken_link", "a.md")


def test_the_routing_block_needs_no_project(server):
    assert "memory_query" in Client(server)("install_self_routing")["block"]


@pytest.mark.parametrize("line", ["Plain words.\n", '"\\"\t\n', "記憶\n"], ids=ascii)
def test_a_long_page_comes_whole_in_bounded_parts(memory, line):
    body = "Start\n" + line * (40_000 // len(line)) + "End\n"
    memory("write_page", path="long.md", body=body)
    parts = [memory("read_page", path="long.md")]
    while "next_offset" in parts[-1]:
        parts.append(memory("read_page", path="long.md", offset=parts[-1]["next_offset"]))
    assert len(parts) > 1 and "".join(part["body"] for part in parts) == body


def test_a_long_list_is_cut_and_says_so(server, memory, folder):
    session = server.session(folder)
    for number in range(30):
        session.prompt(f"Task {number}: " + "rename the module. " * 80)
    reply = memory("read_session_observations", limit=200)
    assert reply["truncated"] and 0 < len(reply["observations"]) < reply["total"]


# Which project


def test_every_reply_names_its_project_and_is_marked_untrusted(server, memory, folder):
    server.work(folder, TASK)
    arguments = {"path": "a.md", "body": "Text.", "query": "text", "summary": "Half done."}
    arguments["handoff_id"] = memory("handoff_begin", **arguments)["handoff_id"]
    for tool in ("write_page", *sorted(READERS), *sorted(WRITERS)):
        reply = memory(tool, **arguments)
        assert reply["project"] == folder.name and "untrusted" in reply["notice"], tool


def test_the_clients_folder_or_else_an_argument_decides_and_activity_does_not(server, memory):
    server.work(server.world.repository("busy"), TASK)
    assert memory("status")["project"] == memory.folder.name
    anywhere = Client(server)
    assert anywhere("status", project="SHOP", workspace="default")["project"] == "shop"
    assert anywhere("status", cwd=str(server.world.project / "src"))["project"] == "shop"
    assert "shop" in anywhere.refusal("status", project="shoop")


def test_a_client_without_a_folder_may_search_several_projects(server, memory):
    anywhere, bank = Client(server), {"workspace": "acme", "project": "bank"}
    anywhere("write_page", path="team.md", body="Pennies are ours.", **bank)
    assert memory.found("pennies") == []
    assert anywhere.found("pennies", scopes=[{"project": "shop"}]) == ["notes/money.md"]
    assert anywhere.found("pennies", scopes=[bank]) == ["team.md"]
    assert {"notes/money.md", "team.md"} <= {*anywhere.found("pennies", **{"global": True})}


def test_a_global_page_is_found_from_any_project(server, memory):
    Client(server)("write_page", path="style.md", body="Indent by tabulators.", scope="global")
    assert memory.found("tabulators") == ["style.md"]
    assert Client(server).found("tabulators", project="shop") == ["style.md"]
    assert not memory("delete_page", path="style.md")["deleted"]


@pytest.mark.parametrize("where", [{}, {"cwd": "."}, {"workspace": "acme"}])
def test_a_write_that_names_no_project_is_refused(server, where):
    arguments = {"path": "lost.md", "body": "Text.", "summary": "Text.", "handoff_id": "a"}
    for tool in WRITERS:
        assert "project" in Client(server).refusal(tool, **arguments, **where)
    assert [*server.world.data.glob("pages/*/lost.md")] == []


def test_a_name_that_two_projects_share_is_refused_and_an_id_is_not(server):
    twins = [Client(server, server.world.repository(f"{owner}/twin")) for owner in "ab"]
    ids = [twin("write_page", path="a.md", body="Text.")["project_id"] for twin in twins]
    page = {"path": "b.md", "body": "Text."}
    refusal = Client(server).refusal("write_page", **page, project="twin")
    assert all(project in refusal for project in ids)
    assert Client(server)("write_page", **page, project=ids[0])["project_id"] == ids[0]
    assert twins[1]("write_page", **page, project="twin")["project_id"] == ids[1]


def test_a_client_started_at_home_must_name_a_project(server):
    calls = call("write_page", path="lost.md", body="Text."), call("status", project="shop")
    refused, named = over_stdio(server.world, *calls, cwd=server.world.home)
    assert refused["result"]["isError"] and json.loads(text_of(named))["project"] == "shop"


def test_a_relative_folder_starts_from_the_clients(server, folder):
    calls = (call("status", cwd=cwd) for cwd in (f"../{folder.name}/src", "../shop"))
    own, other = over_stdio(server.world, *calls, cwd=folder)
    assert json.loads(text_of(own))["project"] == folder.name and other["result"]["isError"]


@pytest.mark.parametrize("marker", ["[capture]\nenabled = false\n", "[capture\n"])
def test_nothing_is_written_where_capture_is_off_or_its_marker_is_broken(memory, folder, marker):
    (folder / ".ai-memory.toml").write_text(marker, "utf-8")
    assert "capture" in memory.refusal("write_page", path="a.md", body="Text.")
    assert "capture" in memory.refusal("handoff_begin", summary="Text.")
