"""`serve`: its routes, its guards, and its life from start to Ctrl-C."""

import json
import os
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote, urlencode

import pytest

from tests.support.harness import BINARY, WINDOWS, World
from tests.support.serving import Server, eventually, rpc

TASK = "The cart total ignores quantity. From now on, never use floats for money."
NO_TOKEN = {"Authorization": None}
PROJECT = "workspaces/default/projects"
LIMIT = 10 * 1024 * 1024
posix_only = pytest.mark.skipif(WINDOWS, reason="needs signals, scripts or symbolic links")


@pytest.fixture(scope="module")
def server(tmp_path_factory, runtime):
    with Server(World(tmp_path_factory.mktemp("serve").resolve(), runtime)) as server:
        server.work(server.world.project, TASK, "Fixed the multiplication.")
        server.write_page("notes/money.md", "# Money\n\nAmounts are pennies.", project="shop")
        yield server


@pytest.fixture
def folder(server):
    """A project of this test's own."""
    return server.world.repository(f"app-{uuid.uuid4().hex[:8]}")


def prompts(server, project):
    [session] = server.api(f"{PROJECT}/{project}/sessions")
    events = server.api(f"{PROJECT}/{project}/sessions/{session['id']}/observations")
    return [event["body"] for event in events if event["kind"] == "prompt"]


def batched(cwd, text, **query):
    address = "/hook?" + urlencode({"event": "user-prompt", "agent": "codex", **query})
    return {"url": address, "body": {"session_id": cwd.name, "cwd": str(cwd), "prompt": text}}


def head(server, *lines):
    opening = ("POST /hook?event=stop HTTP/1.1", "Host: localhost")
    return "\r\n".join((*opening, f"Authorization: Bearer {server.token}", *lines, "\r\n"))


# Starting and stopping


def test_it_prints_its_address_and_data_directory(server):
    assert server.url in server.banner
    assert str(server.world.data) in server.banner


def test_a_second_instance_says_where_the_first_is(server):
    done = server.world.run("serve", "--bind", "127.0.0.1:0", check=False)
    assert done.returncode == 1
    assert f"already running at {server.url}" in done.stderr


def test_a_taken_port_gives_a_plain_message(server, world):
    done = world.run("serve", "--bind", f"127.0.0.1:{server.port}", check=False)
    assert done.returncode == 1
    assert f"127.0.0.1:{server.port}" in done.stderr and "--bind" in done.stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["--bind", "127.0.0.1:http"], "--bind"), (["--bind", "0.0.0.0:0", "--no-auth"], "loopback")],
)
def test_a_bad_or_unguarded_address_is_refused(world, flags, advice):
    done = world.run("serve", *flags, check=False)
    assert done.returncode == 1 and advice in done.stderr


@pytest.mark.frozen
@posix_only
def test_ctrl_c_stops_it_cleanly_and_it_starts_again_as_it_was(world):
    with Server(world, program=BINARY) as first, first.connect("GET /healthz"):
        first.work(world.project, TASK)
        os.killpg(first.process.pid, signal.SIGINT)
        assert first.process.wait(60) == 0
    assert [*world.temp.iterdir()] == []
    with Server(world, "--bind", f"127.0.0.1:{first.port}") as second:
        assert second.link == first.link
        assert prompts(second, "shop") == [TASK]


@posix_only
def test_open_gives_the_link_to_the_browser_in_the_users_own_environment(world):
    browser, opened = world.folder / "browser", world.folder / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1$LD_LIBRARY_PATH" > "{opened}"\n', "utf-8")
    browser.chmod(0o755)
    with Server(world, "--open", env={"BROWSER": str(browser)}, program=BINARY) as server:
        assert eventually(lambda: opened.exists() and opened.read_text("utf-8"))
        assert opened.read_text("utf-8").strip() == server.link


# Who may ask


def test_healthz_needs_no_token(server):
    response = server.get("/healthz", headers=NO_TOKEN)
    assert response.status == 200 and json.loads(response.text)["status"] == "ok"


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer wrong", "Bearer é"])
def test_everything_else_needs_the_token(server, authorization):
    routes = ["POST /hook", "POST /hook/batch", "GET /handoff", "POST /mcp", "GET /", "GET /web"]
    routes += ["GET /api/v1/projects", "GET /web?token=", "GET /web?token=x", "GET /healthz/../web"]
    for route in routes:
        response = server.request(*route.split(), headers={"Authorization": authorization})
        assert response.status == 401, route


def test_the_token_is_the_stores_own(server):
    assert len(server.token) >= 32
    assert server.token == (server.world.data / "local" / "token").read_text("utf-8")


def test_a_token_from_the_environment_replaces_the_stores(world):
    with Server(world, env={"AI_MEMORY_AUTH_TOKEN": "a b&c+d"}) as server:
        assert server.token == "a b&c+d"
        assert server.api("projects") == []
        assert server.get(server.link.removeprefix(server.url), headers=NO_TOKEN).status == 303
        server.token = (world.data / "local" / "token").read_text("utf-8")
        assert server.get("/web").status == 401


def test_the_link_sets_a_cookie_that_only_our_own_pages_can_use(server):
    response = server.get("/web", token=server.token, headers=NO_TOKEN)
    cookie = response.getheader("Set-Cookie")
    assert (response.status, response.getheader("Location")) == (303, "/web")
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie and server.token not in cookie
    headers = NO_TOKEN | {"Cookie": f"theme=dark; {cookie.partition(';')[0]}"}
    assert server.get("/web", headers=headers).status == 200
    assert server.get("/web", headers=headers | {"Sec-Fetch-Site": "same-site"}).status == 401
    assert server.get("/web", headers=headers | {"Cookie": headers["Cookie"][:-1]}).status == 401


def test_no_auth_lets_in_this_machine_but_no_other_web_site(world):
    with Server(world, "--no-auth") as server:
        assert server.link == f"{server.url}/web"
        server.work(world.project, TASK)
        for foreign in (
            {"Host": "site.example"},
            {"Origin": "http://site.example"},
            {"Sec-Fetch-Site": "cross-site"},  # an image's request has no Origin
        ):
            assert server.get("/handoff", cwd=world.project, headers=foreign).status == 403
        assert "floats" in server.get("/handoff", cwd=world.project, headers=NO_TOKEN).text


@pytest.mark.parametrize(
    "header",
    [
        *("Host site.example", "Host localhost.site.example", "Host site.example@localhost"),
        *("Origin http://site.example", "Origin null", "Origin http://127.0.0.1:1"),
    ],
)
def test_a_foreign_host_or_origin_is_refused_even_with_the_token(server, header):
    for route in ("GET /healthz", "GET /web", "GET /api/v1/projects", "POST /mcp", "POST /hook"):
        assert server.request(*route.split(), headers=dict([header.split()])).status == 403


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::1]"])
def test_its_own_names_are_accepted(server, name):
    host = f"{name}:{server.port}"
    assert server.get("/web", headers={"Host": host, "Origin": f"http://{host}"}).status == 200


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ([f"Content-Length: {LIMIT + 1}"], 413),
        ([f"Content-Length: {LIMIT + 1}", "Expect: 100-continue"], 413),
        ([f"Content-Length: {'9' * 5000}"], 413),
        (["Content-Length: -1"], 411),
        (["Transfer-Encoding: chunked"], 411),
    ],
)
def test_a_body_too_large_or_of_unknown_size_is_refused_unread(server, lines, status):
    with server.connect(head(server, *lines)) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 %d" % status)


def test_a_body_of_exactly_the_limit_is_read(server):
    assert server.post("/mcp", json.dumps(rpc("ping")).encode().ljust(LIMIT)).status == 200


def test_slow_clients_starve_nobody(server):
    with ExitStack() as stack:
        openings = ["", "GET /hea", head(server, "Content-Length: 100") + "{"] * 20
        slow = [stack.enter_context(server.connect(opening)) for opening in openings]
        assert server.api("search", q="pennies")
        slow[1].sendall(b"lthz HTTP/1.1\r\nHost: localhost\r\n\r\n")  # it was still waiting
        assert slow[1].recv(4096).startswith(b"HTTP/1.1 200")


def test_a_body_that_is_cut_short_is_not_recorded(server, folder):
    body = json.dumps({"cwd": str(folder), "last_assistant_message": "Half a thought."})
    with server.connect(head(server, f"Content-Length: {len(body) + 1}") + body) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(4096) == b""
    assert "Half a thought." not in server.world.texts("reply")


def test_no_path_leaves_the_wiki(server):
    for place in (server.world.data, server.world.data / "pages"):
        (place / "outside.md").write_text("zebra", "utf-8")
    names = ["../outside.md", "../../outside", "notes/../../outside.md", "..\\outside.md"]
    names += [str(server.world.data / "outside.md"), "%2e%2e/outside.md", "outside.md\0"]
    paths = [f"/web/w/default/shop/p/{quote(name)}" for name in names]
    paths += [f"/api/v1/{PROJECT}/shop/pages/{quote(name, safe='')}" for name in names]
    paths += [f"/api/v1/{PROJECT}/{project}/pages/outside.md" for project in ("..", ".", "%2e%2e")]
    for path in (*paths, "/web/../outside.md"):
        response = server.get(path)
        assert response.status in (400, 404) and "zebra" not in response.text, path


@posix_only
def test_a_link_out_of_the_wiki_is_not_followed(server, folder):
    (folder / "private.md").write_text("okapi", "utf-8")
    page = server.write_page("real.md", "Text.", cwd=folder)
    (page.parent / "linked").symlink_to(folder)
    assert server.get(f"/api/v1/{PROJECT}/{folder.name}/pages/linked/private.md").status == 400
    assert server.api("search", q="okapi") == []


# Hooks and handoffs


def test_an_event_over_http_reaches_the_command_hook_redacted(server, folder):
    secret = "ghp_" + "a1B2" * 9
    server.work(folder, f"{TASK} The token is {secret}.")
    assert "never use floats" in server.world.handoff(cwd=folder)
    assert secret.encode() not in b"".join(
        log.read_bytes() for log in server.world.data.glob("journal/*/*/*.jsonl")
    )


@pytest.mark.parametrize("session", [{}, {"session_id": "next"}])
def test_a_handoff_is_given_once(server, folder, session):
    server.work(folder, TASK)
    query = {"agent": "codex", "cwd": folder}
    response = server.get("/handoff", **query, **session)
    assert response.getheader("Content-Type").startswith("text/markdown")
    assert response.text.startswith("ai-memory: pending handoff from claude-code")
    again = server.get("/handoff", **query)
    assert (again.status, again.text) == (200, "")


def test_a_prompt_over_http_takes_the_task_that_its_session_holds(server, folder):
    server.work(folder, TASK)
    query = {"agent": "codex", "cwd": folder, "session_id": f"next-{folder.name}"}
    assert "floats" in server.get("/handoff", **query).text
    server.post("/hook", {"prompt": "Carry on."}, event="user-prompt", **query)
    listed = server.world.json("handoff", "--list", cwd=folder)
    assert [entry["delivery"] for entry in listed] == ["pending", "taken"]


def test_of_many_that_ask_at_once_one_gets_the_handoff(server, folder):
    server.work(folder, TASK)
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: server.get("/handoff", cwd=folder).text, range(6))
    assert sum("floats" in text for text in texts) == 1


@pytest.mark.parametrize("query", [{}, {"project": "unheard-of"}])
def test_no_handoff_is_an_empty_reply_and_never_another_projects(server, query):
    response = server.get("/handoff", agent="codex", **query)
    assert (response.status, response.text) == (200, "")


def test_the_body_beats_the_query(server, folder):
    event = {"event": "user-prompt", "agent": "codex"}
    server.post("/hook", {"prompt": "First."}, **event, cwd=folder, session_id=folder.name)
    body = {"prompt": "Second.", "cwd": str(folder), "session_id": folder.name}
    response = server.post("/hook", body, **event, cwd=server.world.project, session_id="other")
    assert (response.status, response.text) == (202, "queued")
    assert prompts(server, folder.name) == ["First.", "Second."]


@pytest.mark.parametrize("is_known", [False, True])
def test_a_client_with_no_folder_may_name_its_project(server, folder, is_known):
    if is_known:
        server.work(folder, "Set it up.")
    query = {"agent": "codex", "project": folder.name}
    server.post("/hook", {"prompt": TASK}, event="user-prompt", session_id=folder.name, **query)
    assert "never use floats" in server.get("/handoff", **query).text
    assert [p["name"] for p in server.api("projects")].count(folder.name) == 1


def test_events_sent_at_once_are_all_kept(server, folder):
    session, texts = server.session(folder), [f"Rename module {n:02}." for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(session.prompt, texts)]
    assert sorted(prompts(server, folder.name)) == texts


def test_a_batch_is_recorded_in_order_and_a_retry_only_once(server, folder):
    items = [batched(folder, text, ingest_key=text) for text in ("First.", "Second.")]
    for _ in range(2):
        assert json.loads(server.post("/hook/batch", items).text) == {"accepted": 2}
    assert prompts(server, folder.name) == ["First.", "Second."]


def test_a_batch_stops_at_its_first_bad_item(server, folder):
    items = [batched(folder, "First."), {"url": "/hook", "body": "{"}, batched(folder, "Third.")]
    assert json.loads(server.post("/hook/batch", items).text) == {"accepted": 1, "failed_index": 1}
    assert prompts(server, folder.name) == ["First."]


def test_a_folder_that_opts_out_is_not_recorded(server, folder):
    (folder / ".ai-memory.toml").write_text("[capture]\nenabled = false\n", "utf-8")
    server.work(folder, "Keep this private.")
    assert "Keep this private." not in server.world.texts("prompt")


# The JSON API


def test_the_api_lists_projects_with_their_counts(server):
    [shop] = [project for project in server.api("projects") if project["name"] == "shop"]
    assert (shop["sessions"], shop["pages"]) == (1, 3)
    assert "default" in [workspace["name"] for workspace in server.api("workspaces")]


def test_the_api_shows_a_projects_pages_sessions_and_handoffs(server):
    [session] = server.api(f"{PROJECT}/shop/sessions")
    paths = {page["path"] for page in server.api(f"{PROJECT}/shop/pages")}
    [memory] = paths - {"notes/money.md", session["page"]}
    assert len(paths) == 3 and memory.startswith("memories/")
    assert len(server.api(f"{PROJECT}/shop/recent", limit=1)) == 1
    assert "multiplication" in server.api(f"{PROJECT}/shop/pages/{session['page']}")["body"]
    assert [entry["state"] for entry in server.api(f"{PROJECT}/shop/handoffs")] == ["pending"]
    for part in ("briefing", "overview"):
        assert server.api(f"{PROJECT}/shop/{part}")["pending_handoff_count"] == 1


def test_the_api_tells_workspaces_apart(server, folder):
    (folder / ".ai-memory.toml").write_text('workspace = "acme"\nproject = "depot"\n', "utf-8")
    server.write_page("acme.md", "Text.", cwd=folder)
    server.write_page("plain.md", "Text.", project="depot")
    assert [p["path"] for p in server.api("workspaces/acme/projects/depot/pages")] == ["acme.md"]
    assert {"name": "acme", "projects": 1} in server.api("workspaces")


def test_the_api_searches_one_project_or_all(server, folder):
    server.write_page("other.md", "Pennies, elsewhere.", cwd=folder)
    [hit] = server.api("search", q="pennies", project="shop")
    assert hit["path"] == "notes/money.md" and "pennies" in hit["snippet"]
    assert {hit["path"] for hit in server.api("search", q="pennies")} == {hit["path"], "other.md"}
    posted = server.post("/api/v1/search", {"q": "pennies", "limit": 1, "project": None})
    assert posted.status == 200 and len(json.loads(posted.text)) == 1


def test_pages_added_edited_and_removed_by_hand_are_picked_up(server, folder):
    file = server.write_page("first.md", "Text.", cwd=folder).with_name("by hand.md")
    file.write_text("About the quokka.", "utf-8")
    assert eventually(lambda: server.api("search", q="quokka"))
    file.write_text("About the wombat now.", "utf-8")
    assert eventually(lambda: server.api("search", q="wombat"))
    assert server.api("search", q="quokka") == []
    file.unlink()
    assert eventually(lambda: not server.api("search", q="wombat"))


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("GET /nothing", None, 404),
        (f"GET /api/v1/{PROJECT}/nowhere/pages", None, 404),
        (f"GET /api/v1/{PROJECT}/shop/pages/nothing.md", None, 404),
        (f"GET /api/v1/{PROJECT}/shop/sessions/nothing/observations", None, 404),
        ("GET /api/v1/search?q=a&limit=many", None, 400),
        ("GET /api/v1/search?q=a&cwd=/a%00b", None, 400),
        ("GET /api/v1/search?q=a&cwd=.", None, 400),
        ("POST /api/v1/search", b"[]", 400),
        ("POST /api/v1/search", b'{"q": "\xff"}', 400),
        ("POST /hook?event=stop", b"not JSON", 400),
        ("POST /hook/batch", b"{}", 400),
        pytest.param("POST /hook/batch", [{"url": "", "body": {}}] * 257, 400, id="long batch"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(server, route, body, status):
    response = server.request(*route.split(), body)
    assert response.status == status and json.loads(response.text)["error"]


@pytest.mark.parametrize("route", ["GET /hook", "HEAD /handoff", "GET /mcp", "DELETE /mcp"])
def test_a_wrong_method_gets_405(server, route):
    assert server.request(*route.split()).status == 405


def test_a_link_leads_to_the_nearest_page_of_that_name(server):
    pages = {"a/index.md": "First.", "z/index.md": "Last.", "z/p.md": "[up](index.md) [[z/index]]"}
    for name, body in pages.items():
        server.write_page(name, body, project="links")
    shown = {name: server.get(f"/web/w/default/links/p/{name}").text for name in pages}
    assert shown["z/p.md"].count("/p/z/index.md") == 2 and "a/index" not in shown["z/p.md"]
    assert "z/p.md" in shown["z/index.md"] and "z/p.md" not in shown["a/index.md"]


def test_a_link_finds_a_global_page_in_a_folder(server):
    server.write_page("tips/shared.md", "For all.", scope="global")
    server.write_page("q.md", "[[shared]]", project="links")
    assert "/p/tips/shared.md" in server.get("/web/w/default/links/p/q.md").text


@pytest.mark.parametrize(
    "alias", ["faq", "Billing questions", "the_cart-v2.1", "C++", "請求書", 'The "old" way', "Café"]
)
def test_a_link_finds_a_page_by_its_alias(server, folder, alias):
    matter = f"---\naliases: {json.dumps(['other', alias], ensure_ascii=False)}\n---\n"
    server.write_page("notes/qa.md", f"{matter}# Answers", cwd=folder)
    server.write_page("titled.md", f"# {alias} and more", cwd=folder)
    server.write_page("q.md", f"[[{alias.upper()}#Tax]] [[{alias} and more]] [[?]]", cwd=folder)
    shown = server.get(f"/web/w/default/{folder.name}/p/q.md").text
    assert '/p/notes/qa.md#tax"' in shown and shown.count('class="missing"') == 2


def test_a_name_goes_before_an_alias_and_a_global_page_may_have_one(server, folder):
    server.write_page("tips/style.md", "---\naliases: [tone, voice]\n---\nPlain.", scope="global")
    server.write_page("voice.md", "Our own.", cwd=folder)
    server.write_page("q.md", "[[tone]] [[voice]]", cwd=folder)
    shown = server.get(f"/web/w/default/{folder.name}/p/q.md").text
    assert shown.count("/p/tips/style.md") == shown.count("/p/voice.md") == 1
