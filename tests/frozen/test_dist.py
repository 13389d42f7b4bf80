"""The release zip, used as someone with no Python would use it."""

import ast
import hashlib
import json
import plistlib
import re
import shutil
import subprocess
import sys
import types
import venv
import zipfile

import pytest

import ai_memory
from tests.support.harness import BINARY, PROGRAM, ROOT, WINDOWS, World
from tests.support.mock_provider import MockProvider


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    output = tmp_path_factory.mktemp("release")
    command = [sys.executable, ROOT / "ci" / "release" / "dist.py", BINARY, "--output", output]
    done = subprocess.run(command, input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr
    return next(output.glob("*.zip"))


def test_from_the_zip_to_a_handoff_with_no_python(release, tmp_path):
    world, download = World(tmp_path.resolve()), tmp_path / "Down loads"
    world.env |= {"PATH": str(world.temp), "AI_MEMORY_DATA_DIR": None}
    with zipfile.ZipFile(release) as archive:
        archive.extractall(download)
        (download / PROGRAM).chmod(archive.getinfo(PROGRAM).external_attr >> 16)  # as unzip does
    (world.home / ".claude").mkdir()
    advice = world.run("init", program=download / PROGRAM).stdout
    world.run(*re.search("install-hooks .*--apply", advice)[0].split(), program=download / PROGRAM)
    shutil.rmtree(download)

    hooks = json.loads((world.home / ".claude" / "settings.json").read_bytes())["hooks"]
    for event, fields in (("UserPromptSubmit", {"prompt": "Fix the cart"}), ("SessionStart", {})):
        handler = hooks[event][0]["hooks"][0]
        payload = json.dumps({"session_id": event, **fields}).encode()
        done = world.run(*handler["args"], program=handler["command"], stdin=payload)
    assert "Fix the cart" in json.loads(done.stdout)["hookSpecificOutput"]["additionalContext"]


@pytest.mark.skipif(WINDOWS, reason="it edits the real Path there; build.sh runs it")
def test_the_quick_start_can_be_followed_and_is_timed(release, world):
    printed = world.run("-m", "ci.release.quickstart", release, program=sys.executable, cwd=ROOT)
    timed = re.findall(r"(?m)^ai-memory (.*?) +\d+ ms$", printed.stdout)
    assert {"init --yes", "continue codex", "doctor", "uninstall --apply"} <= {*timed}
    assert [*world.temp.iterdir()] == []


@pytest.mark.skipif(WINDOWS, reason="the program here is a script")
@pytest.mark.parametrize(("needed", "is_refused"), [("2.17", False), ("2.35", True)])
def test_a_build_that_needs_a_newer_glibc_is_not_released(world, needed, is_refused):
    folder = world.folder / "runtime" / "linux-x86_64"
    (folder / "lib").mkdir(parents=True)
    (folder / "lib" / "libz.so.1").write_bytes(f"\0GLIBC_2.2.5\0GLIBC_{needed}\0".encode())
    zipfile.ZipFile(folder / "lib" / "library.zip", "w").close()
    build = {"version": "1.0", "build": "lib", "files": ["libz.so.1"]}
    (folder / "build.json").write_text(json.dumps(build), "utf-8")
    (program := world.folder / "ai-memory").write_text('#!/bin/sh\ncp -R runtime "$2"\n', "utf-8")
    program.chmod(0o755)
    words = (ROOT / "ci" / "release" / "dist.py", program, "--release", "--output", world.temp)
    done = world.run(*words, program=sys.executable, cwd=world.folder, check=False)
    assert (done.returncode, f"needs glibc {needed}" in done.stderr) == (is_refused, is_refused)
    assert len([*world.temp.glob("*.zip")]) == (not is_refused)


def test_name_and_checksum(release):
    assert release.name == f"ai-memory-{ai_memory.__version__}-{ai_memory.platform_name()}.zip"
    checksum = hashlib.sha256(release.read_bytes()).hexdigest()
    assert release.with_name("SHA256SUMS").read_bytes() == f"{checksum}  {release.name}\n".encode()


def test_quick_start_and_licences(release):
    bundled = ["python", "python-incorporated", "pyinstaller", "msgspec", "platformdirs"]
    bundled += ["portalocker", "ruamel.yaml", "truststore", "urllib3"]
    bundled += ["vcruntime"] if WINDOWS else []
    with zipfile.ZipFile(release) as archive:
        for name in ("LICENSE.txt", *(f"licenses/{name}.txt" for name in bundled)):
            assert re.search(rb"(?i)copyright|licen[sc]e", archive.read(name)), name
        assert b"License for Snowball" in archive.read("licenses/PyStemmer.txt")
        for_tests_only = {f"licenses/{name}.txt" for name in ("pytest", "PyYAML", "pywin32")}
        assert for_tests_only.isdisjoint(archive.namelist())
        assert {"README.md", "docs/privacy.md"} <= {*archive.namelist()}
        quick_start = archive.read("QUICKSTART.txt").decode()
    assert "ai-memory.exe init" in quick_start
    assert len(quick_start.splitlines()) <= 60


def test_the_frozen_program_gets_as_far_as_a_tls_handshake(world):
    """It imports truststore first, which asks each system in its own way."""
    with MockProvider() as plain:
        variables = plain.env(base_url=plain.url.replace("http:", "https:"))
        done = world.run("llm-test", env=variables, check=False)
    assert done.returncode == 1 and "[SSL" in done.stderr, done.stderr


# What truststore does as it is imported on macOS, without the modules that the build leaves out.
READ_MAC_VERSION = """
import builtins, os, platform, sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
os.path.exists, opened = lambda _: True, open
builtins.open = lambda _, mode: opened(sys.argv[1], mode)
print(platform.mac_ver()[0])
"""


@pytest.mark.skipif(WINDOWS, reason="it needs os.uname")
def test_the_mac_build_keeps_what_reads_the_systems_version(tmp_path):
    spec = ast.parse((ROOT / "build.spec").read_bytes())
    [listed] = (n.value for n in spec.body if ast.unparse(n).startswith("UNUSED_MODULES ="))
    left_out = eval(ast.unparse(listed), {"sys": types.SimpleNamespace(platform="darwin")})
    (plist := tmp_path / "SystemVersion.plist").write_bytes(
        plistlib.dumps({"ProductVersion": "15.1"})
    )
    command = [sys.executable, "-c", READ_MAC_VERSION, plist, *left_out]
    assert subprocess.check_output(command, text=True) == "15.1\n"


# `pip install`, which fetches the dependencies from its usual index


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def wheel(source):
    pip("wheel", "--no-deps", "--wheel-dir", source / "wheels", source)
    return next(source.glob("wheels/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in ("init -q", "add .", "commit -q --no-gpg-sign -m Release"):
        subprocess.run(["git", *identity, *command.split()], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.skipif(WINDOWS, reason="runs the hooks through a POSIX shell")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_pip_installs_a_program_whose_hooks_hand_work_over(tmp_path, package):
    world = World(tmp_path.resolve())
    source, programs = world.folder / "source", world.folder / "my venv" / "bin"
    source.mkdir()
    for name in ("ai_memory.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(programs.parent, symlinks=True)
    pip("--python", programs / "python", "install", "--no-compile", package(source))
    shutil.rmtree(source)
    (world.project / "ai_memory.py").write_text("raise SystemExit('the wrong module')", "utf-8")

    def run(*arguments):
        return world.run(*arguments, program=programs / "ai-memory").stdout

    def call(file, event, **fields):
        [handler] = json.loads((world.home / file).read_bytes())["hooks"][event][0]["hooks"]
        command = handler["command"]
        program, *words = (
            [command, *handler["args"]] if "args" in handler else ["sh", "-c", command]
        )
        payload = json.dumps({"cwd": str(world.project), **fields}).encode()
        return world.run(*words, program=program, stdin=payload, env={"AI_MEMORY_DATA_DIR": None})

    run("init")
    for agent in ("claude-code", "gemini-cli"):
        run("install-hooks", "--agent", agent, "--apply")
    call(".claude/settings.json", "UserPromptSubmit", session_id="a", prompt="Rename the ledger.")
    assert "Rename the ledger." in run("handoff")
    assert "Rename the ledger." in call(".gemini/settings.json", "SessionStart").stdout
    assert json.loads(run("doctor", "--json"))["ok"]
    run("uninstall", "--apply")
    assert json.loads((world.home / ".gemini/settings.json").read_bytes()) == {}
