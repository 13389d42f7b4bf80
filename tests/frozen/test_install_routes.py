"""Installing and upgrading by each route, from a release that a local server holds.

Off Windows, PowerShell 7 runs `install.ps1` on a Windows zip that holds this system's program.
"""

import contextlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

import ai_memory
from tests.support.harness import BINARY, PROGRAM, ROOT, WINDOWS, files_in
from tests.support.system_tools import find_powershell

VERSION, PC = ai_memory.__version__, "windows-x86_64"
OLDER, OLDER_LIBRARY = re.sub(r"\d", "0", VERSION), "lib-000000000000"
TASK = "Round the cart total to whole cents"
UNIX = ("linux-x86_64", "macos-arm64", "macos-x86_64")

posix = pytest.mark.skipif(WINDOWS, reason="needs sh and a pseudo-terminal")
POWERSHELL = [pytest.mark.system, pytest.mark.powershell]
SH, PS1 = pytest.param("sh", marks=posix), pytest.param("ps1", marks=POWERSHELL)


class Downloads(http.server.BaseHTTPRequestHandler):
    """Like GitHub, it redirects each file's address, and gives no file a telling type."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        body = self.server.files.get(name, b"")
        if name.endswith(".zip"):
            body = self.server.harm(body)
        if self.path == f"/team/ai-memory/releases/download/v{VERSION}/{name}":
            self.send_response(302)
            self.send_header("Location", f"/assets/{name}")
            body = b""
        else:
            self.send_response(200 if body and self.path == f"/assets/{name}" else 404)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def published(folder, programs):
    """A server with a release of these programs, which are bytes by platform."""
    for platform, program in programs.items():
        entry = zipfile.ZipInfo("ai-memory.exe" if platform == PC else "ai-memory")
        entry.external_attr = 0o100755 << 16
        with zipfile.ZipFile(folder / f"ai-memory-{VERSION}-{platform}.zip", "w") as archive:
            archive.writestr(entry, program)
        (folder / f"timings-{platform}.txt").touch()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Downloads) as server:
        repository = f"http://127.0.0.1:{server.server_port}/team/ai-memory"
        command = [sys.executable, "-m", "ci.release.assemble", folder, folder / "release"]
        subprocess.run([*command, "--repository", repository], cwd=ROOT, input=b"", check=True)
        server.folder, server.harm = folder / "release" / "files", lambda body: body
        server.files = files_in(server.folder)
        server.address = f"{repository}/releases/download/v{VERSION}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    programs = dict.fromkeys((ai_memory.platform_name(), PC), BINARY.read_bytes())
    with published(tmp_path_factory.mktemp("release"), programs) as server:
        yield server


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Programs that say which they are, and fail when their first argument is $FAILS."""
    script = '#!/bin/sh\necho "{} ran: $*"\n[ "$1" != "$FAILS" ]\n'
    programs = {platform: script.format(platform).encode() for platform in (*UNIX, PC)}
    with published(tmp_path_factory.mktemp("stand-ins"), programs) as server:
        yield server


@pytest.fixture(autouse=True)
def machine(world):
    for settings in (".claude", ".codex"):
        (world.home / settings).mkdir()
    (temp := world.temp / "it's [a] temp").mkdir()
    world.env |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temp)) | {"OS": "Windows_NT"}
    world.env |= {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    world.env |= {"NO_COLOR": "1", "TERM": "dumb", "DOTNET_EnableDiagnostics": "0"}
    yield
    assert [*temp.glob("ai-memory*"), *temp.glob("_MEI*")] == []


def powershell(script):
    return [find_powershell(), "-NoProfile", "-Command", script]


def one_line(script, server, yes=False):
    """The command that a person pastes."""
    url = f"{server.address}/install.{script}"
    if script == "sh":
        return ["/bin/sh", "-c", f"curl -fsSL {url} | sh" + " -s -- --yes" * yes]
    line = f"& ([scriptblock]::Create((irm {url}))) -Yes" if yes else f"irm {url} | iex"
    # Their session must outlive a failure. Uncaught, its message would be wrapped to the screen.
    return powershell(f"try {{ {line} }} catch {{ [Console]::Error.WriteLine($_); exit 1 }}")


def with_no_terminal(world, command, **options):
    return world.run(*command[1:], program=command[0], start_new_session=True, **options)


# Opening a terminal doesn't make it a session's own on macOS.
LOG_IN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


def at_a_terminal(world, command, answer):
    """Returns what was shown."""
    ours, theirs = os.openpty()
    command, shown = [sys.executable, "-c", LOG_IN, *command], b""
    with subprocess.Popen(command, stdin=theirs, env=world.env, cwd=world.project) as process:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):  # Linux calls its end an error
                shown += chunk
                if shown.endswith(b"[Y/n] "):
                    terminal.write(answer)
    assert process.returncode == 0, shown
    return shown.decode()


def launcher_in(world):
    return next(world.data.glob(f"runtime/*/{PROGRAM}"))


def agents_settings(world):
    files = files_in(world.home)
    return {name: files[name] for name in files if name.startswith((".claude", ".codex"))}


def claude_hook(world, event, **fields):
    hooks = json.loads((world.home / ".claude" / "settings.json").read_bytes())["hooks"]
    [handler] = hooks[event][0]["hooks"]
    payload = json.dumps({"session_id": event, "cwd": str(world.project), **fields}).encode()
    return world.run(*handler["args"], program=handler["command"], stdin=payload).stdout


@posix
@pytest.mark.parametrize("script", [SH, PS1])
def test_from_a_pipe_it_asks_at_the_terminal(world, release, script):
    assert "Go ahead?" in at_a_terminal(world, one_line(script, release), b"y\n")
    claude_hook(world, "UserPromptSubmit", prompt=TASK)
    assert TASK in world.run("handoff", program=world.home / ".local/bin/ai-memory").stdout


@pytest.mark.parametrize("script", [SH, PS1])
def test_with_no_terminal_it_unpacks_and_changes_no_settings(world, release, script):
    advice = with_no_terminal(world, one_line(script, release)).stdout.partition("None of that")[2]
    assert "runtime" in advice and "ai-memory-install" not in advice  # the download is gone
    assert VERSION in world.run("--version", program=launcher_in(world)).stdout
    assert agents_settings(world) == {}


@posix
@pytest.mark.parametrize("script", [SH, PS1])
def test_yes_is_passed_on_and_a_failed_init_fails_the_script(world, stand_ins, script):
    command = one_line(script, stand_ins, yes=True)
    done = with_no_terminal(world, command, env={"FAILS": "init"}, check=False)
    assert done.returncode == 1 and done.stdout.endswith("ran: init --yes\n")


HARMS = {
    "a flipped bit": (lambda z: z[:99] + bytes([z[99] ^ 1]) + z[100:], "download is damaged"),
    "cut short": (lambda z: z[:-1], "download is damaged"),
    "not there": (lambda z: b"", "download failed"),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("script", [SH, PS1])
def test_a_bad_download_installs_nothing(world, release, monkeypatch, script, harm):
    monkeypatch.setattr(release, "harm", HARMS[harm][0])
    done = with_no_terminal(world, one_line(script, release), check=False)
    assert done.returncode == 1
    assert f"{HARMS[harm][1]}, and nothing was installed" in done.stderr
    assert not world.data.exists() and agents_settings(world) == {}


# install.sh on other machines


def sh_on(world, server, uname, *flags, tools="curl shasum unzip", arm_mac="", **env):
    """Run the script where `uname` says this, and the PATH has only these of the optional tools."""
    (folder := world.folder / "tools").mkdir()
    for name in ("mktemp", "rm", "chmod", *tools.split()):
        if not (found := sys.executable if name == "python3" else shutil.which(name)):
            pytest.skip(f"needs {name}")
        (folder / name).write_text(f'#!/bin/sh\nexec "{found}" "$@"\n', "utf-8")
    system, processor = uname.split()
    answers = {"uname": f'[ "$1" = -s ] && echo {system} || echo {processor}'}
    for name, answer in (answers | {"sysctl": f"echo {arm_mac}"}).items():
        (folder / name).write_text(f"#!/bin/sh\n{answer}\n", "utf-8")
    for tool in folder.iterdir():
        tool.chmod(0o755)
    command = ["/bin/sh", server.folder / "install.sh", *flags]
    return with_no_terminal(world, command, env={"PATH": str(folder), **env}, check=False)


@posix
@pytest.mark.parametrize(
    ("uname", "options", "platform"),
    [
        ("Linux x86_64", {"tools": "wget sha256sum python3"}, "linux-x86_64"),
        ("Darwin arm64", {"arm_mac": "1"}, "macos-arm64"),
        ("Darwin x86_64", {"arm_mac": "1"}, "macos-arm64"),  # under Rosetta
        ("Darwin x86_64", {}, "macos-x86_64"),
    ],
)
def test_sh_picks_the_zip_with_the_tools_at_hand(world, stand_ins, uname, options, platform):
    done = sh_on(world, stand_ins, uname, **options)
    assert done.returncode == 0 and done.stdout.endswith(f"{platform} ran: init\n"), done.stderr


@posix
@pytest.mark.parametrize(
    ("words", "options", "complaint"),
    [
        (["Linux aarch64"], {}, "no build for linux-arm64"),
        (["MINGW64_NT-10.0 x86_64"], {}, "install.ps1 in PowerShell"),
        (["Linux x86_64", "--portable"], {}, "the only option is --yes"),
        (["Linux x86_64"], {"tools": "shasum unzip"}, "install curl or wget"),
        (["Linux x86_64"], {"tools": "curl unzip"}, "install sha256sum or shasum"),
        (["Linux x86_64"], {"tools": "curl shasum"}, "install unzip"),
        (["Linux x86_64"], {"TMPDIR": "missing"}, "set TMPDIR"),
        (["Linux x86_64"], {"FAILS": "--version"}, "does not start here"),
    ],
)
def test_sh_says_what_stands_in_its_way(world, stand_ins, words, options, complaint):
    done = sh_on(world, stand_ins, *words, **options)
    assert done.returncode == 1 and complaint in done.stderr.splitlines()[-1]
    assert "ran: init" not in done.stdout


@posix
def test_a_script_that_arrives_cut_short_does_nothing(world, stand_ins):
    whole = stand_ins.files["install.sh"].rstrip()
    cuts = [*range(0, len(whole), 200), *range(len(whole) - 20, len(whole) + 1)]
    outputs = [with_no_terminal(world, ["/bin/sh"], stdin=whole[:n], check=False) for n in cuts]
    assert [n for n, done in zip(cuts, outputs, strict=True) if done.stdout] == [len(whole)]


# Upgrading. The package managers are imitated: each puts the program where the real one does.


def unpacked(release, platform, folder):
    with zipfile.ZipFile(release.folder / f"ai-memory-{VERSION}-{platform}.zip") as archive:
        [program] = (Path(archive.extract(name, folder)) for name in archive.namelist())
    program.chmod(0o755)
    return program


def link(path, target):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    return path


def by_script(script):
    return lambda world, release, _: with_no_terminal(world, one_line(script, release))


def by_homebrew(world, release, version):
    """A folder for each version, linked into bin. The caveats then ask for `init`.

    winget does the same with one folder, and its notes ask the same."""
    shutil.rmtree(cellar := world.folder / "Cellar", ignore_errors=True)
    program = unpacked(release, ai_memory.platform_name(), cellar / "ai-memory" / version / "bin")
    world.env["PATH"] = f"{world.folder / 'bin'}:/usr/bin:/bin"
    if world.data.exists():  # until then, the older version's hooks go on
        assert claude_hook(world, "Stop") == "{}\n"
    world.run("init", program=link(world.folder / "bin" / "ai-memory", program))


def by_scoop(world, release, version):
    """A folder for each version, and the manifest's script."""
    shutil.rmtree(apps := world.folder / "scoop apps", ignore_errors=True)
    folder = unpacked(release, PC, apps / version).parent
    script = json.loads(release.files["ai-memory.json"])["post_install"]
    (file := world.folder / "hook.ps1").write_text(f"$dir = '{folder}'\n{script}", "utf-8-sig")
    with_no_terminal(world, [*powershell("")[:2], "-ExecutionPolicy", "Bypass", "-File", file])


def make_older(launcher):
    """Give the runtime a lower version and another build's name, which saves a second build."""
    [library] = launcher.parent.glob("lib-*")
    older = library.rename(library.with_name(OLDER_LIBRARY))
    record, renamed = launcher.with_name("build.json"), (library.name, older.name)
    changes = [(file, *renamed) for file in (launcher, record, older / "_ai_memory_build.pyc")]
    changes += [(file, VERSION, OLDER) for file in (record, older / ai_memory.HOOK_CODE)]
    for file, before, after in changes:
        file.write_bytes(file.read_bytes().replace(before.encode(), after.encode()))


@pytest.mark.parametrize(
    "install",
    [
        pytest.param(by_script("sh"), id="sh", marks=posix),
        pytest.param(by_script("ps1"), id="ps1", marks=POWERSHELL),
        pytest.param(by_homebrew, id="homebrew", marks=posix),
        pytest.param(by_scoop, id="scoop", marks=POWERSHELL),
    ],
)
def test_an_upgrade_leaves_the_hooks_as_they_are_and_working(world, release, install):
    """Codex trusts a hook for as long as its entry stays the same."""
    install(world, release, OLDER)
    launcher = launcher_in(world)
    for command in ("install-hooks", "install-mcp"):
        world.run(command, "--apply", program=launcher)
    make_older(launcher)
    assert OLDER in world.run("--version", program=launcher).stdout
    claude_hook(world, "UserPromptSubmit", prompt=TASK)
    before = agents_settings(world)

    install(world, release, VERSION)
    assert VERSION in world.run("--version", program=launcher).stdout
    world.run("install-hooks", "--apply", program=launcher)  # as `init --yes` would, if need be
    assert ".codex/hooks.json" in before and agents_settings(world) == before
    assert TASK in claude_hook(world, "SessionStart")
