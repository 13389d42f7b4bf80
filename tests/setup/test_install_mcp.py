"""`install-mcp`, with `init` offering it and `uninstall` reversing it."""

import json
import os
import tomllib

import pytest

from tests.support.harness import WINDOWS, snapshot
from tests.support.terminal import init_at_a_terminal

FILES = {
    "claude-code": ".claude.json",
    "codex": ".codex/config.toml",
    "gemini-cli": ".gemini/settings.json",
}
THEIR_JSON = """{
    "theme": "夜",
    "mcpServers": {
        "docs": {
            "command": "docs-server"
        }
    }
}
"""
THEIR_TOML = """\
# My settings
model = "o3"  # the good one

[mcp_servers.docs]
command = 'docs-server'  # 夜

# Trusted folders
[projects."/src/shop"]
trust_level = "trusted"
"""
THEIRS = {"claude-code": THEIR_JSON, "codex": THEIR_TOML, "gemini-cli": THEIR_JSON}
TOML_FORMS = {
    "no servers, no last newline": 'model = "o3"  # mine',
    "inline": 'mcp_servers = { docs = { command = "d" } }  # mine\nmodel = "o3"\n',
    "inline entries": '[mcp_servers]\ndocs = { command = "d" }  # mine\n\n[tui]\nx = 1\n',
    "dotted": 'mcp_servers.docs.command = "d"  # mine\nmodel = "o3"\n\n[tui]\nx = 1\n',
    "dotted twice": 'mcp_servers.a.command = "a"\nmcp_servers.b.command = "b"  # mine\nx = 1\n',
    "scattered": '[mcp_servers.a]\nurl = "a"\n[tui]  # mine\nx = 1\n[mcp_servers.b]\nurl = "b"\n',
}


@pytest.fixture
def world(world):
    """All three agents are present, and no real one is."""
    world.env["PATH"] = str(world.folder / "bin")
    for folder in (".claude", ".codex", ".gemini"):
        (world.home / folder).mkdir()
    return world


def seed(world, texts):
    for agent, text in texts.items():
        (world.home / FILES[agent]).write_bytes(text.encode())


def text_of(world, agent):
    return (world.home / FILES[agent]).read_bytes().decode()


def settings_of(world, agent):
    """An agent's settings, and the servers in them."""
    text = text_of(world, agent).removeprefix("\ufeff")
    settings = tomllib.loads(text) if agent == "codex" else json.loads(text)
    return settings, settings.get("mcp_servers" if agent == "codex" else "mcpServers", {})


def ours(world, agent):
    return settings_of(world, agent)[1].get("ai-memory")


def test_each_agent_gets_a_command_that_serves_this_store(world):
    world.env["AI_MEMORY_DATA_DIR"] = str(world.folder / "Jane's 記憶 & co")
    world.run("write-page", "--path", "plan.md", "--body", "Otters.")
    world.run("install-mcp", "--apply")
    entry, *others = (ours(world, agent) for agent in FILES)
    assert others == [entry, entry]
    call = {"name": "memory_read_page", "arguments": {"path": "plan.md"}}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    del world.env["AI_MEMORY_DATA_DIR"]
    done = world.run(*entry["args"], program=entry["command"], stdin=request.encode() + b"\n")
    assert "Otters." in done.stdout


def test_a_dry_run_shows_the_change_for_one_client_and_writes_nothing(world):
    seed(world, THEIRS)
    before = snapshot(world.home)
    shown = world.run("install-mcp", "--client", "codex").stdout
    assert "+[mcp_servers.ai-memory]" in shown
    assert "--apply" in shown
    assert "mcpServers" not in shown
    assert snapshot(world.home) == before
    assert not world.data.exists()


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["LF", "BOM"])
def test_installing_backs_up_only_adds_can_be_repeated_and_is_undone(world, mark, newline):
    theirs = {agent: mark + text.replace("\n", newline) for agent, text in THEIRS.items()}
    seed(world, theirs)
    world.run("install-mcp", "--apply")
    for agent, text in theirs.items():
        [backup] = world.home.glob(f"{FILES[agent]}.bak-*")
        assert backup.read_bytes() == text.encode()
        assert [*settings_of(world, agent)[1]] == ["docs", "ai-memory"]
        assert {*text.split("\n")} <= {*text_of(world, agent).split("\n")}
        assert text_of(world, agent).count("\n") == text_of(world, agent).count(newline)
    installed = snapshot(world.home)
    world.run("install-mcp", "--apply")
    assert snapshot(world.home) == installed
    world.run("uninstall", "--apply")
    assert {agent: text_of(world, agent) for agent in FILES} == theirs


@pytest.mark.parametrize("text", TOML_FORMS.values(), ids=TOML_FORMS)
def test_every_form_of_toml_keeps_its_meaning_and_comments(world, text):
    seed(world, {"codex": text})
    world.run("install-mcp", "--client", "codex", "--apply")
    settings, servers = settings_of(world, "codex")
    assert [*servers.pop("ai-memory")] == ["command", "args"]
    assert settings == {"mcp_servers": {}} | tomllib.loads(text)
    world.run("uninstall", "--apply")
    assert settings_of(world, "codex")[0] == tomllib.loads(text)
    assert "# mine" in text_of(world, "codex")


def test_text_that_only_looks_like_our_table_is_left_alone(world):
    text = 'notes = """\n[mcp_servers.ai-memory]\ncommand = "x"\n"""\n'
    seed(world, {"codex": text})
    world.run("install-mcp", "--client", "codex", "--apply")
    assert ours(world, "codex") and text_of(world, "codex").startswith(text)
    world.run("uninstall", "--apply")
    assert settings_of(world, "codex")[0] == tomllib.loads(text)


def test_a_layout_that_no_edit_keeps_is_refused_and_left(world):
    text = 'notes = """\n[mcp_servers.ai-memory]\n"""\n' + TOML_FORMS["dotted"]
    seed(world, {"codex": text})
    done = world.run("install-mcp", "--client", "codex", "--apply", check=False)
    assert done.returncode == 1 and "config.toml without changing other settings" in done.stderr
    assert text_of(world, "codex") == text


def test_an_old_entry_is_updated_and_the_comments_after_it_outlive_it(world):
    entry = '[mcp_servers.ai-memory]\ncommand = "/old/ai-memory"\nargs = ["mcp"]\nenabled = false\n'
    rest = "# Colours\n[tui]\nx = 1\n"
    seed(world, {"codex": f"{entry}\n{rest}"})
    world.run("install-mcp", "--client", "codex", "--apply")
    assert os.path.isfile(ours(world, "codex")["command"])
    assert ours(world, "codex")["enabled"] is False
    installed = snapshot(world.home)
    assert "-[mcp_servers.ai-memory]" in world.run("uninstall").stdout
    assert snapshot(world.home) == installed
    world.run("uninstall", "--apply")
    assert text_of(world, "codex").lstrip() == rest


def test_the_rust_tools_entry_is_left_by_uninstall_and_replaced_by_install(world):
    url = "http://127.0.0.1:49374/mcp"
    rust = {
        "claude-code": json.dumps({"mcpServers": {"ai-memory": {"type": "http", "url": url}}}),
        "codex": f'[mcp_servers.ai-memory]\nurl = "{url}"\n\n# Colours\n[tui]\nx = 1\n',
    }
    seed(world, rust)
    world.run("uninstall", "--apply")
    assert {agent: text_of(world, agent) for agent in rust} == rust
    world.run("install-mcp", "--apply")
    assert [[*ours(world, agent)] for agent in rust] == [["command", "args"]] * 2
    assert "# Colours\n[tui]" in text_of(world, "codex")


@pytest.mark.parametrize(
    "bad",
    [
        {"claude-code": '{"mcpServers": {', "codex": "[mcp_servers\n"},
        {"claude-code": '{"mcpServers": []}', "codex": "[[mcp_servers]]\n"},
        {"claude-code": "{\n// mine\n}", "codex": "a = 1\na = 2\n"},
    ],
    ids=["cut short", "not a table", "comment or repeated key"],
)
def test_a_file_that_cannot_be_edited_is_named_and_left_and_stops_no_other(world, bad):
    seed(world, bad)
    done = world.run("install-mcp", "--apply", check=False)
    assert done.returncode == 1
    assert all(os.path.basename(FILES[agent]) in done.stderr for agent in bad)
    assert {agent: text_of(world, agent) for agent in bad} == bad
    assert ours(world, "gemini-cli")


def test_the_agents_own_variables_move_their_files(world):
    names = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
    (world.folder / "moved" / ".gemini").mkdir(parents=True)
    world.run("install-mcp", "--apply", env=dict.fromkeys(names, str(world.folder / "moved")))
    files = {path.name for path, data in snapshot(world.folder / "moved").items() if data}
    assert files == {".claude.json", "config.toml", "settings.json"}
    assert not any(snapshot(world.home).values())


def test_init_tells_of_it_until_it_is_installed_and_uninstall_takes_hooks_too(world):
    world.run("install-hooks", "--apply")
    assert "install-mcp --apply" in world.run("init").stdout
    world.run("install-mcp", "--apply")
    assert "install-mcp" not in world.run("init").stdout
    world.run("uninstall", "--apply")
    assert [settings_of(world, agent)[0] for agent in FILES] == [{}, {}, {}]


@pytest.mark.skipif(WINDOWS, reason="needs a POSIX terminal")
@pytest.mark.parametrize(("answer", "installed"), [(b"y\n", [*FILES]), (b"n\n", [])])
def test_init_on_a_terminal_adds_it_for_every_agent_if_agreed(world, answer, installed):
    init_at_a_terminal(world, answer)
    written = [agent for agent, file in FILES.items() if (world.home / file).exists()]
    assert written == installed and all(ours(world, agent) for agent in written)


def test_an_instructions_file_that_we_made_is_readable_and_leaves_no_trace(world):
    world.run("install-instructions")
    assert (world.project / "AGENTS.md").stat().st_mode & 0o044
    world.run("uninstall", "--apply")
    assert [path.name for path in world.project.iterdir()] == [".git"]
