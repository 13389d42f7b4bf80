"""The key-value store, from the command line and over MCP."""

import json
import shutil
import subprocess

import pytest

from tests.support.harness import World, snapshot
from tests.support.serving import rpc

SECRET = "ghp_" + "a1B2" * 9


def memory(world, *arguments, **options):
    return world.run("memory", *arguments, **options)


def listed(world, *arguments):
    entries = json.loads(memory(world, *(arguments or ["list"]), "--json").stdout)
    return {f"{entry['namespace']}/{entry['key']}": entry["value"] for entry in entries}


def usage(world, *calls, **options):
    """Each call's reply, or the text of its refusal."""
    lines = (json.dumps(rpc("tools/call", name="memory_usage", arguments=c)) for c in calls)
    done = world.run("mcp", stdin="\n".join(lines).encode(), **options)
    results = (json.loads(line)["result"] for line in done.stdout.splitlines())
    return [(str if r["isError"] else json.loads)(r["content"][0]["text"]) for r in results]


def test_values_are_stored_found_and_deleted_by_namespace(world):
    memory(world, "store", "db", "MySQL")
    memory(world, "store", "db", "Postgres", "16")
    memory(world, "store", "--namespace", "税", "db", "-", stdin="消費税\nRate".encode())
    assert memory(world, "get", "db").stdout.strip() == "Postgres 16"
    assert [*listed(world).items()] == [("税/db", "消費税\nRate"), ("default/db", "Postgres 16")]
    assert [*listed(world, "query", "POSTGRES", "db")] == ["default/db"]
    assert "1 more" in memory(world, "list", "--limit", "1").stderr
    sizes = json.loads(memory(world, "stats", "--ns", "税", "--json").stdout)
    assert sizes == [{"namespace": "税", "entries": 1, "bytes": 14}]
    assert "--namespace" in memory(world, "clear", check=False).stderr
    memory(world, "clear", "--namespace", "税")
    assert [*listed(world)] == ["default/db"]
    assert memory(world, "get", "db", cwd=world.repository("other"), check=False).returncode == 1
    memory(world, "delete", "db")
    assert "has no key 'db'" in memory(world, "get", "db", check=False).stderr
    assert world.json("status")["counts"]["events"] == 0


def test_values_expire_and_cleanup_takes_old_ones_only_if_asked(world):
    memory(world, "store", "lease", "held", "--ttl", "86400")
    memory(world, "store", "old", "kept")
    assert len(listed(world)) == 2
    world.pass_time(days=10)
    memory(world, "store", "new", "kept")
    assert [*listed(world)] == ["default/new", "default/old"]
    assert [*listed(world, "list", "--days", "3")] == ["default/new"]
    assert "Deleted 1 value." in memory(world, "cleanup").stdout
    assert "Deleted 1 value." in memory(world, "cleanup", "--days", "7").stdout
    assert [*listed(world)] == ["default/new"]


def test_two_copies_merge_to_the_same_values_even_with_a_fast_clock(world):
    other = World(world.folder / "other", world.program)
    for place in (world, other):
        place.project = place.repository("clone", "git@example.com:team/shop.git")

    def merge():
        for source, target in ((world, other), (other, world)):
            for folder in source.data.glob("journal/*/*"):
                if not (copy := target.data / folder.relative_to(source.data)).exists():
                    copy.mkdir(parents=True)
                for log in folder.iterdir():
                    twin = copy / log.name
                    if not twin.exists() or twin.stat().st_size < log.stat().st_size:
                        shutil.copyfile(log, twin)

    memory(world, "store", "port", "80")
    memory(world, "store", "gone", "soon")
    world.pass_time(days=-2)
    merge()
    memory(other, "store", "port", "81")
    memory(other, "delete", "gone")
    memory(world, "store", "host", "a")
    merge()
    assert listed(world) == listed(other) == {"default/port": "81", "default/host": "a"}


def test_writers_at_once_lose_nothing(world):
    start = {"cwd": world.project, "env": world.env, "stdout": subprocess.DEVNULL}
    commands = ([world.program, "memory", "store", f"k{n}", "v"] for n in range(4))
    writers = [subprocess.Popen(command, **start) for command in commands]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(listed(world)) == 4


@pytest.mark.frozen
def test_an_export_imports_and_so_does_claude_flows_without_replacing_newer_values(world):
    file, other = world.folder / "values.json", world.repository("other")
    memory(world, "store", "api", "REST", "--ns", "arch")
    memory(world, "export", file)
    assert "not a plain file" in memory(world, "export", other, check=False).stderr
    assert "Imported 1 value" in memory(world, "import", file, cwd=other).stdout
    assert memory(world, "export", cwd=other).stdout == memory(world, "export").stdout
    old = {"namespace": "arch", "timestamp": 1_750_000_000_000}
    theirs = [{"key": "api", "value": "SOAP", **old}, {"key": "ci", "value": {"t": SECRET}, **old}]
    file.write_text(json.dumps({"arch": theirs}, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert "Imported 1 value; 1 here" in memory(world, "import", file).stdout
    assert listed(world) == {"arch/api": "REST", "arch/ci": '{"t": "[REDACTED]"}'}


@pytest.mark.parametrize(
    "text", ["{", '{"a": [{"key": "k", "value": 1}, {"key": "", "value": 1}]}']
)
def test_a_bad_import_stores_nothing(world, text):
    (world.folder / "bad.json").write_text(text)
    assert memory(world, "import", world.folder / "bad.json", check=False).returncode == 1
    assert snapshot(world.data) == {}


def test_secrets_never_reach_the_disk(world):
    pairs = {
        "note": f"use {SECRET}",
        "db_password": "hunter2x",
        SECRET: "x",
        "impl_auth": "finished",
    }
    replies = usage(world, *({"action": "store", "key": k, "value": v} for k, v in pairs.items()))
    assert replies[0]["redacted"] and replies[1]["redacted"] and not replies[3]["redacted"]
    assert "no secret" in replies[2]
    assert SECRET.encode() not in world.stored_bytes() and b"hunter2x" not in world.stored_bytes()


def test_memory_usage_shares_the_store_with_the_command_line(world):
    key = {"key": "swarm/status", "namespace": "coordination"}
    _, got, found, large, keyless = usage(
        world,
        {"action": "store", "value": {"done": 3}, "ttl": 3600, **key},
        {"action": "retrieve", **key},
        {"action": "search", "value": "DONE"},
        {"action": "store", "value": "x" * 70_000, **key},
        {"action": "retrieve"},
    )
    assert (got["found"], got["value"], found["count"]) == (True, '{"done": 3}', 1)
    assert "64 KiB" in large and "needs a key" in keyless
    assert listed(world) == {"coordination/swarm/status": '{"done": 3}'}
    actions = ("store", "delete", "retrieve")
    calls = ({"action": action, "value": "v", **key} for action in actions)
    refused, deleted, got = usage(world, *calls, env={"AI_MEMORY_PERSIST": "off"})
    assert "capture is off" in refused and deleted["deleted"] and not got["found"]
