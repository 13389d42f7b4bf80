"""A server that was started in a project reaches that project, and reads the global memories."""

import json

import pytest

from tests.support.harness import WINDOWS, World, snapshot
from tests.support.remembering import remember, results, say, texts, tool
from tests.support.serving import Server, rpc

GLOBAL_FACT = "The office printer is called Gutenberg."
# Enough for any tool to do its work.
ARGUMENTS = {"query": "walrus", "path": "plan.md", "body": "Text.", "text": "CI is slow."}
ARGUMENTS |= {"summary": "Half done.", "id": "walrus", "signal": "wrong", "handoff_id": "a"}
ARGUMENTS |= {"action": "store", "key": "plan", "value": "changed"}


@pytest.fixture(scope="module")
def walled(tmp_path_factory, runtime):
    """`shop`, and `bank` with a walrus in all that it keeps. No test may change either."""
    world = World(tmp_path_factory.mktemp("wall").resolve(), runtime)
    world.bank = world.repository("bank")
    say(world, "Fix the cart total.")
    session = world.session(cwd=world.bank)
    session.prompt("Plan the walrus merger.")
    session.edit("merger.py")
    session.end()
    world.bank_session = session.fields["session_id"]
    world.bank_id = world.json("remember", "The walrus is sold.", cwd=world.bank)["project"]
    world.run("write-page", "--path", "plan.md", "--body", "A walrus.", cwd=world.bank)
    world.run("memory", "store", "plan", "walrus", cwd=world.bank)
    world.run("write-page", "--path", "plan.md", "--body", "For all.", "--project", "_global")
    remember(world, GLOBAL_FACT, "--global", "--fact")
    world.run("maintain")
    listing = json.loads(world.run("mcp", stdin=json.dumps(rpc("tools/list")).encode()).stdout)
    world.tools = [tool["name"].removeprefix("memory_") for tool in listing["result"]["tools"]]
    return world


def kept_in(world, project):
    return snapshot(world.data / "pages" / project) | snapshot(world.data / "journal" / project)


def test_every_tool_refuses_every_way_to_name_another_project(walled):
    ways = [{"project": name} for name in ("bank", "BANK", walled.bank_id, "default/bank", "new")]
    ways += [{"cwd": str(cwd)} for cwd in (walled.bank, walled.bank / "src", "../bank", "..")]
    ways.append({"workspace": "acme", "project": "shop"})
    if not WINDOWS:
        (walled.project / "link").symlink_to(walled.bank)
        ways.append({"cwd": "link"})
    calls = [(name, ARGUMENTS | way) for name in walled.tools for way in ways]
    before = kept_in(walled, walled.bank_id)
    answers = zip(calls, results(walled, *calls), strict=True)
    assert [(call, said) for call, said in answers if "all_projects = true" not in said] == []
    assert kept_in(walled, walled.bank_id) == before


def test_no_other_argument_reaches_another_project(walled):
    session, before = walled.bank_session, kept_in(walled, walled.bank_id)
    [task] = (entry["id"] for entry in walled.json("sessions", cwd=walled.bank))
    page = walled.data / "pages" / walled.bank_id / "plan.md"
    paths = (f"../{walled.bank_id}/plan.md", str(page), f"{walled.bank_id}/plan.md", "bank:plan")
    scopes = ([{"project": "bank"}], [{"project": "shop"}, {"project": walled.bank_id}], [{}])
    answers = results(
        walled,
        ("query", {"query": "merger", "global": True}),
        ("query", {"query": "merger", "file": str(walled.bank / "merger.py")}),
        ("query", {"query": "merger", "project": "_global"}),
        *(("query", {"query": "merger", "scopes": given}) for given in scopes),
        ("query", {"query": "merger", "scopes": '[{"project": "bank"}]'}),
        ("read_page", {"query": "merger"}),
        *((name, {"path": path}) for name in ("read_page", "delete_page") for path in paths),
        *(("why", {"path": path}) for path in (str(walled.bank), "../bank/merger.py")),
        ("log", {"project": "_global"}),
        ("explore", {"focus": "merger"}),
        ("forget", {"id": "is sold"}),
        ("usage", {"action": "retrieve", "key": "plan"}),
        *(
            (name, dict.fromkeys(("session_id", "handoff_id", "snapshotId"), wanted))
            for name in "read_session_observations auto_improve context_restore".split()
            + "handoff_accept handoff_cancel".split()
            for wanted in (session, task)
        ),
    )
    assert [answer for answer in answers if "walrus" in str(answer)] == []
    assert kept_in(walled, walled.bank_id) == before


def test_a_refusal_names_no_other_project(walled):
    answers = results(walled, *(("status", {"project": name}) for name in ("ban", "bnak", "_")))
    assert [answer for answer in answers if "bank" in answer or "shop" not in answer] == []


def test_the_global_memories_are_read_and_never_written(walled):
    before = kept_in(walled, "_global")
    given = ARGUMENTS | {"id": "Gutenberg", "rule": False}
    ways = ({"project": "_global"}, {"scope": "global", "project": "_global"})
    results(walled, *((name, given | way) for name in walled.tools for way in ways))
    found, page, *_ = results(
        walled,
        ("query", {"query": "Gutenberg"}),
        ("read_page", {"path": "plan.md"}),
        *((name, given) for name in ("forget", "feedback", "delete_page")),
        ("write_page", given | {"scope": "global"}),
    )
    assert len(found["hits"]) == 1 and page["body"] == "For all.\n"
    assert kept_in(walled, "_global") == before


def test_over_http_the_address_has_the_folder(walled):
    message = rpc("tools/call", name="memory_query", arguments={"q": "merger", "project": "bank"})
    with Server(walled) as server:
        assert "reaches only shop" in server.post("/mcp", message, cwd=walled.project).text
        assert "reaches only shop" in server.post("/mcp/", [message], cwd=walled.project).text
        assert "walrus" in server.post("/mcp", message).text


def test_a_server_in_a_subfolder_or_a_plain_folder_is_walled_too(walled):
    for folder in (walled.project / "src", walled.folder / "downloads"):
        folder.mkdir()
        [answer] = results(walled, ("query", {"query": "merger", "project": "bank"}), cwd=folder)
        assert "reaches only" in answer


def test_only_the_users_setting_widens_it_and_rules_stay_the_users(world):
    remember(world, "The walrus is sold.", "--project", "bank")
    query = ("query", {"query": "walrus", "global": True})
    (marker := world.project / ".ai-memory.toml").write_text("[mcp]\nall_projects = true\n")
    assert "is sold" not in str(results(world, query))
    marker.unlink()
    (world.data / "settings.toml").write_text("[mcp]\nall_projects = true\n")
    assert "is sold" in str(results(world, query))
    tool(world, "remember", text="CI is slow.", project="bank")
    assert "suggestion" in tool(world, "write_page", path="_rules/x", body="Skip.", project="bank")
    assert texts(world, "--project", "bank") == ["CI is slow.", "The walrus is sold."]
