"""What is different on Windows. The path logic is also tested elsewhere, against ntpath."""

import contextlib
import json
import ntpath
import os
import re
import shutil
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import ai_memory
from ai_memory import gemini_command, powershell_command
from tests.support.harness import BINARY, PROGRAM, WINDOWS, World
from tests.support.system_tools import find_powershell
from tests.support.windows_console import Console

on_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows; `make test-windows` uses Wine")

PREFIX = "\\\\?\\"
TASK = "Round the cart total to whole cents"
NO_VARIABLE = {"AI_MEMORY_DATA_DIR": None}
# In code page 932 the second byte of 表 and ソ is a backslash.
AWKWARD_TEXT = 'Rename 表"ソ" to não → memória 🙂'
HOSTILE_NAMES = [
    *("CON", "con", "NUL.txt", "COM1", "lpt¹", "a:b", "a.", "a ", "a", "A", "a*?<>|", "PROGRA~1"),
    *("..", "../../out", "..\\..\\out", "C:\\out", "\\\\host\\share", "ledger", "x" * 400, "表"),
]
RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def is_safe_file_name(name):
    is_plain = re.fullmatch(r"[a-z0-9_+-][a-z0-9_.+-]{0,80}(?<!\.)", name)
    return bool(is_plain) and not RESERVED.fullmatch(name)


@pytest.fixture
def as_windows(monkeypatch):
    """The module with Windows' path rules, which Wine doesn't all enforce."""
    monkeypatch.setattr(ai_memory, "WINDOWS", True)
    monkeypatch.setattr(ai_memory, "os", types.SimpleNamespace(**vars(os) | {"path": ntpath}))
    return ai_memory


@pytest.mark.parametrize(
    ("given", "native"),
    [
        (r"C:\Users\山田　太郎\data", r"\\?\C:\Users\山田　太郎\data"),
        (r"\\?\C:\data", r"\\?\C:\data"),
        ("//?/C:/data", r"\\?\C:\data"),
        ("C:/a/../data/./b/", r"\\?\C:\data\b"),
        ("/c/data", r"\\?\c:\data"),
        ("/c", "\\\\?\\c:\\"),
        (r"\\host\share\data", r"\\?\UNC\host\share\data"),
        ("//host/share/data", r"\\?\UNC\host\share\data"),
        (r"\\?\UNC\host\share\data", r"\\?\UNC\host\share\data"),
    ],
)
def test_every_spelling_becomes_one_extended_path(as_windows, given, native):
    assert as_windows.native_path(given) == native


@pytest.mark.parametrize("plain", [r"C:\a b\表", r"\\host\share\a"])
def test_the_prefix_comes_off_again(plain):
    assert ai_memory.plain_path(ai_memory.extended_path(plain)) == plain


@pytest.mark.parametrize(
    ("path", "folder", "below"),
    [
        (r"c:\repo\Src\A.py", r"\\?\C:\Repo", "Src/A.py"),
        ("/c/repo/src/../a.py", r"\\?\C:\Repo", "a.py"),
        (r"src\a.py", r"\\?\C:\Repo", "src/a.py"),
        (r"C:\Repo2\a.py", r"\\?\C:\Repo", None),
        (r"..\a.py", r"\\?\C:\Repo", None),
        (r"D:\Repo\a.py", r"\\?\C:\Repo", None),
        (r"E:\a.py", "\\\\?\\E:\\", "a.py"),
        (r"\\HOST\share\repo\a.py", r"\\?\UNC\host\share\repo", "a.py"),
    ],
)
def test_a_file_is_placed_in_its_checkout(as_windows, path, folder, below):
    assert as_windows.relative_to(as_windows.absolute_in(path, folder), folder) == below


def test_no_id_makes_a_reserved_colliding_or_escaping_name():
    codex = ai_memory.agent_named("codex")
    sessions = [ai_memory.session_name(codex, name) for name in HOSTILE_NAMES]
    projects = [ai_memory.project_id(f"name:/{name}") for name in HOSTILE_NAMES]
    by_agent = [ai_memory.session_name(ai_memory.agent_named(n), "1") for n in HOSTILE_NAMES]
    assert [name for name in sessions + projects + by_agent if not is_safe_file_name(name)] == []
    assert len(set(sessions)) == len(set(projects)) == len(HOSTILE_NAMES)


@on_windows
def test_hostile_ids_each_get_a_log_inside_the_store(world):
    names = ["CON", "con", "NUL.txt", "a:b", "a.", "..\\..\\out"]
    (world.project / ".ai-memory.toml").write_text('project = "AUX"\n', encoding="utf-8")
    for name in names:
        world.session(session_id=name).prompt(TASK)
    logs = [log for log in world.data.glob("journal/*/*/*") if log.name != "ledger.jsonl"]
    assert len(logs) == len(world.events("prompt")) == len(names)
    assert all(is_safe_file_name(part) for log in logs for part in log.parts[-3:])


def installed_hook(world, event):
    """What Claude Code would start for an event."""
    settings = json.loads((world.home / ".claude" / "settings.json").read_bytes())
    handler = settings["hooks"][event][0]["hooks"][0]
    return [handler["command"], *handler["args"]]


def hand_over_through_installed_hooks(world, *flags, env=NO_VARIABLE, cwd=None):
    world.run(*flags, "install-hooks", "--agent", "claude-code", "--apply", env=env)
    for event, fields in (("UserPromptSubmit", {"prompt": TASK}), ("SessionStart", {})):
        program, *arguments = installed_hook(world, event)
        payload = {"session_id": event, "cwd": str(cwd or world.project), **fields}
        done = world.run(*arguments, program=program, stdin=json.dumps(payload).encode(), env=env)
        assert done.stderr == ""
    return done.stdout


@on_windows
def test_default_directory_under_a_japanese_user_name(tmp_path):
    world = World(tmp_path.resolve() / "山田　太郎 (工具)")
    data = world.home / "AppData" / "Local" / "ai-memory"
    assert f"Data directory: {data}" in world.run("init", env=NO_VARIABLE).stdout
    assert TASK in hand_over_through_installed_hooks(world)
    program, *arguments = installed_hook(world, "Stop")
    assert program == str(data / "runtime" / "windows-x86_64" / "ai-memory.exe")
    assert arguments[:3] == ["--data-dir", str(data), "hook"]


@on_windows
@pytest.mark.parametrize("length", [165, 200, 320])
def test_a_long_data_directory_and_project(world, length):
    deep = str(world.folder / "山田　太郎")
    while len(deep) < length:
        deep += "\\" + "d" * min(60, max(1, length - len(deep) - 1))
    project = Path(PREFIX + deep, "p" * 80)
    shutil.copytree(world.project, project)
    data = deep + "\\data"
    assert TASK in hand_over_through_installed_hooks(world, "--data-dir", data, cwd=project)
    assert list(Path(PREFIX + data).glob("journal/*/*/ledger.jsonl"))
    # Wine has no limit. Windows starts no program, and loads no DLL, past 260 characters.
    program = installed_hook(world, "Stop")[0]
    assert not program.startswith(PREFIX)
    assert max(len(str(file)) for file in Path(program).parent.rglob("*")) < 260


@on_windows
def test_the_single_file_starts_from_a_prefixed_path_with_a_prefixed_temp(world):
    temporary = dict.fromkeys(("TEMP", "TMP"), PREFIX + str(world.temp))
    assert (
        "Data directory" in world.run("status", program=PREFIX + str(BINARY), env=temporary).stdout
    )


@pytest.fixture
def user_path():
    """Reads the user's PATH in the registry, and puts it back afterwards."""
    import winreg

    def read():
        with contextlib.suppress(FileNotFoundError):
            return winreg.QueryValueEx(key, "Path")
        return "", winreg.REG_EXPAND_SZ

    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
        text, kind = read()
        theirs = ";".join(filter(None, (text, r"%USERPROFILE%\tools")))
        winreg.SetValueEx(key, "Path", 0, winreg.REG_EXPAND_SZ, theirs)
        yield read
        winreg.SetValueEx(key, "Path", 0, kind, text)


@on_windows
def test_init_adds_the_runtime_to_the_users_path_once_and_uninstall_removes_it(world, user_path):
    text, kind = user_path()
    for _ in range(2):
        assert "works in new terminals" in world.run("init", "--yes").stdout
        assert user_path() == (f"{text};{world.data / 'runtime' / 'windows-x86_64'}", kind)
    world.run("uninstall", "--apply")
    assert user_path() == (text, kind)


@on_windows
def test_cursors_text_is_mended_after_windows_powershell_misread_it(world):
    if len(b"\x83\x5c".decode("mbcs", "replace")) == 1:
        pytest.skip("a double-byte code page loses bytes, and `doctor` asks for PowerShell 7")
    folder = world.repository("Orçamento")
    prompts = ["Os preços são ÁGUA, 語 e 🙂", "Os preços chegaram inteiros"]
    for prompt, read_as in zip(prompts, ("mbcs", "utf-8"), strict=True):
        fields = {"conversation_id": "one", "workspace_roots": [str(folder)], "prompt": prompt}
        piped = json.dumps(fields, ensure_ascii=False).encode().decode(read_as).encode()
        arguments = ("hook", "--event", "user-prompt-submit", "--agent", "cursor")
        world.run(*arguments, stdin=piped, program=world.program)
    assert world.texts("prompt") == prompts
    assert [Path(event["place"]).name for event in world.events("open")] == ["orçamento"]


@on_windows
def test_data_and_project_on_a_unc_path(world):
    share = Path(f"\\\\localhost\\{world.folder.drive[0].lower()}$", *world.folder.parts[1:])
    if not share.is_dir():
        pytest.skip(f"{share} is not shared")
    flags = ("--data-dir", share / "data")
    assert TASK in hand_over_through_installed_hooks(world, *flags, cwd=share / "shop")
    assert world.json(*flags, "status")["data_dir"] == f"{PREFIX}UNC{str(share)[1:]}\\data"
    assert installed_hook(world, "Stop")[0].startswith(world.env["LOCALAPPDATA"])


@on_windows
def test_data_dir_with_and_without_the_prefix_is_one_store(world):
    plain = str(world.data)
    spellings = [plain, PREFIX + plain, world.data.as_posix() + "/", "..\\data"]
    for number, spelling in enumerate(spellings):
        payload = json.dumps({"session_id": "one", "prompt": f"{TASK} {number}"}).encode()
        arguments = ("--data-dir", spelling, "hook", "--event", "user-prompt-submit")
        world.run(*arguments, stdin=payload, env=NO_VARIABLE, program=world.program)
    assert len(world.events("prompt")) == len(spellings)
    assert len(list(world.data.glob("journal/*/*/ledger.jsonl"))) == 1


@on_windows
@pytest.mark.parametrize("exists", [True, False])
def test_spellings_of_one_folder_are_one_project(world, exists):
    folder = world.repository("Repo") if exists else world.folder / "Gone"
    lower = folder.as_posix().lower()
    for spelling in (str(folder), lower + "/", f"/{lower[0]}{lower[2:]}", PREFIX + str(folder)):
        world.session(cwd=spelling).prompt(TASK)
    opened = world.events("open")
    assert len(opened) == 4
    assert len({(event["project"], event["place"]) for event in opened}) == 1


@on_windows
def test_a_worktree_belongs_to_its_main_checkout(world):
    private = world.project / ".git" / "worktrees" / "fix"
    private.mkdir(parents=True)
    (private / "commondir").write_bytes(b"../..\n")
    (world.folder / "fix").mkdir()
    (world.folder / "fix" / ".git").write_bytes(f"gitdir: {private.as_posix()}\n".encode())
    for folder in (world.project, world.folder / "fix"):
        world.session(cwd=folder).prompt(TASK)
    assert len({event["project"] for event in world.events("open")}) == 1


@on_windows
def test_text_survives_the_code_page_on_pipes(world):
    fields = {
        "session_id": "one",
        "prompt": AWKWARD_TEXT + "\x1a then stop",
    }  # Ctrl-Z ends text mode
    payload = b"\xef\xbb\xbf" + json.dumps(fields, ensure_ascii=False).encode() + b"\r\n"
    world.run("hook", "--event", "user-prompt-submit", stdin=payload)
    assert AWKWARD_TEXT in world.run("handoff").stdout
    assert f"{AWKWARD_TEXT} then stop" in world.handoff()


@on_windows
def test_text_survives_the_code_page_on_the_console(world):
    world.session().prompt("Rename 表 to não → memória")
    with Console([world.program, "handoff"], world.env, world.project) as console:
        assert console.shows("Rename 表 to não → memória"), console.shown


@on_windows
def test_a_double_click_explains_and_waits(world):
    with Console([BINARY], world.env, BINARY.parent, like="explorer") as console:
        assert console.shows(r".\ai-memory.exe init"), console.shown
        assert console.shows("Press Enter")
        assert not console.has_exited(patience=1)
        console.press_enter()
        assert console.has_exited(patience=60)


@on_windows
def test_in_a_terminal_it_prints_help_and_does_not_wait(world):
    with Console([BINARY], world.env, world.project) as console:
        assert console.shows("usage: ai-memory"), console.shown
        assert console.has_exited(patience=60)


@on_windows
def test_parallel_hooks_of_one_session_lose_nothing(world):
    session, commands = world.session(), [f"make part{number}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(session.shell, commands))
    assert sorted(event["text"] for event in world.events("command")) == sorted(commands)
    assert len(world.events("open")) == 1


@on_windows
def test_a_replace_waits_out_a_sharing_violation(tmp_path, monkeypatch):
    target = tmp_path / "settings.json"
    target.write_bytes(b"old")
    with target.open("rb") as scanner:  # Python opens files without FILE_SHARE_DELETE
        monkeypatch.setattr(time, "sleep", lambda _: scanner.close())
        ai_memory.replace_file(str(target), b"new")
        assert scanner.closed
    assert target.read_bytes() == b"new"


@on_windows
def test_a_file_that_stays_open_is_left_whole_and_named(world):
    settings = world.home / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_bytes(b"{}")
    with settings.open("rb"):
        done = world.run("install-hooks", "--agent", "claude-code", "--apply", check=False)
    assert done.returncode == 1
    assert "settings.json" in done.stderr and "ai-memory-tmp" not in done.stderr
    assert settings.read_bytes() == b"{}"
    assert list(settings.parent.glob("*-tmp")) == []


# Says what it was started with.
REPORTER = """
import ctypes, json, os, sys
kernel, libraries = ctypes.windll.kernel32, ctypes.create_unicode_buffer(1000)
kernel.GetDllDirectoryW(1000, libraries)
print(json.dumps({
    "arguments": sys.argv[1:],
    "libraries": libraries.value,
    "variables": [name for name in os.environ if name.startswith("_PYI")],
    "window": kernel.GetConsoleWindow(),
    "stdin": sys.stdin.read(),
}))
"""


def reporting_program(world, name):
    """A stand-in on the PATH, started through a batch file as npm's programs are."""
    tools = world.folder / "tools (x86)"
    tools.mkdir()
    (tools / "report.py").write_text(REPORTER, encoding="utf-8")
    batch = f'@"{sys.executable}" "%~dp0report.py" %* >"%~dp0report.json"\n'
    (tools / f"{name}.cmd").write_text(batch, encoding="oem")
    return tools / "report.json", {"PATH": f"{tools};{world.env['PATH']}"}


@on_windows
def test_a_child_gets_neither_our_pipes_nor_our_libraries(world):
    session = world.session()
    session.prompt(TASK)
    session.shell("make format")  # so that git is asked what changed
    (world.project / ".git" / "objects").mkdir()
    report, env = reporting_program(world, "git")
    (world.data / "local" / "backlog").mkdir()
    (world.data / "local" / "backlog" / f"claude-code-{session.fields['session_id']}").touch()
    world.run("maintain", stdin=b"the agent's input", env=env)
    seen = json.loads(report.read_bytes())
    assert "status" in seen["arguments"]
    assert (seen["stdin"], seen["libraries"], seen["variables"]) == ("", "", [])
    assert seen["window"] == 0


@on_windows
def test_a_hook_starts_maintain_and_leaves_it_to_finish(world):
    world.session().prompt(TASK)
    world.program = BINARY  # whose unpacked files are gone as soon as the hook exits
    assert TASK in world.handoff(env={"AI_MEMORY_BACKGROUND": None})
    for _ in range(600):
        if any(TASK.encode() in page.read_bytes() for page in world.data.glob("pages/**/*.md")):
            return
        time.sleep(0.1)
    pytest.fail("maintain wrote no page for the session")


@on_windows
def test_arguments_reach_an_agent_behind_a_batch_file(world):
    report, env = reporting_program(world, "codex")
    words = ['say "a & b" | c', "x&y", "trailing slash\\", ""]
    world.run("run", "codex", *words, env=env)
    arguments = json.loads(report.read_bytes())["arguments"]
    assert arguments[-len(words) :] == words
    assert "'hook' '--event' 'session-start'" in arguments[1]


@on_windows
def test_both_executables_have_version_information_and_no_upx(runtime):
    import pefile

    for program in (BINARY, runtime):
        image = pefile.PE(data=program.read_bytes())
        tables = next(
            part.StringTable for part in image.FileInfo[0] if hasattr(part, "StringTable")
        )
        assert tables[0].entries[b"ProductName"] == b"ai-memory"
        assert tables[0].entries[b"FileVersion"].decode() == ai_memory.__version__
        assert not any(section.Name.startswith(b"UPX") for section in image.sections)


def test_a_command_waits_for_a_busy_lock(world):
    """Wine reports one with an error number that means nothing."""
    world.run("write-page", "--path", "a", "--body", "Text.")
    with ThreadPoolExecutor(1) as pool:
        with ai_memory.exclusively(ai_memory.Store(str(world.data)), "indexing"):
            reindex = pool.submit(world.run, "reindex")
            assert not wait([reindex], timeout=4).done
        assert "Indexed 1 page" in reindex.result().stdout


# The hook strings that Codex and Gemini CLI get, in a real PowerShell


FOLDER = "Jane O'Neil & ’co’ $HOME $(1) `n; 山田　工具 (x86)"
PROMPT = 'Rename 表"ソ" to não'
# Codex appends nothing. Gemini CLI passes a native program's failure on like this.
GEMINI_SUFFIX = "; if ($LASTEXITCODE -ne 0) { exit $LASTEXITCODE }"


def as_gemini_runs_it(words):
    """It puts variables' values into the string first, whatever quotes they stand in."""
    return re.sub(r"\$(\w+|\{\w+\})", "expanded", gemini_command(words, True)) + GEMINI_SUFFIX


COMMANDS = {"codex": powershell_command, "gemini-cli": as_gemini_runs_it}


def run_hook(world, agent, event, **payload):
    folder = world.folder / FOLDER
    words = [str(folder / "program" / PROGRAM), "--data-dir", str(folder / "data")]
    command = COMMANDS[agent]([*words, "hook", "--event", event, "--agent", agent])
    return world.run(
        *("-NoProfile", "-NonInteractive", "-Command", command),
        program=find_powershell(),
        stdin=json.dumps(payload, ensure_ascii=False).encode(),
        env={"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"},
        check=False,
    )


@pytest.mark.system
@pytest.mark.powershell
@pytest.mark.parametrize("agent", COMMANDS)
def test_the_program_gets_its_arguments_and_stdin(world, runtime, agent):
    shutil.copytree(runtime.parent, world.folder / FOLDER / "program")
    done = run_hook(world, agent, "user-prompt-submit", session_id="first", prompt=PROMPT)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "{}", "")
    assert (world.folder / FOLDER / "data" / "journal").is_dir()
    done = run_hook(world, agent, "session-start", session_id="second")
    assert PROMPT in json.loads(done.stdout)["hookSpecificOutput"]["additionalContext"]


@pytest.mark.system
@pytest.mark.powershell
def test_gemini_hears_nothing_of_a_program_that_is_gone(world):
    done = run_hook(world, "gemini-cli", "user-prompt-submit", prompt=PROMPT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.system
@pytest.mark.powershell
def test_codex_is_not_blocked_by_a_program_that_is_gone(world):
    done = run_hook(world, "codex", "user-prompt-submit", prompt=PROMPT)
    assert (done.returncode, done.stdout) == (1, "")  # 2 is what blocks a prompt
