"""The completion scripts in their real shells, and output without colour."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import BINARY, ROOT, WINDOWS
from tests.support.system_tools import find_powershell, need
from tests.support.transcript_builders import Claude

needs_a_terminal = pytest.mark.skipif(WINDOWS, reason="needs a pseudo-terminal")

CASES = {
    "ai-memory memory cl": {"clear", "cleanup"},
    "ai-memory --data-dir x compl": {"completions"},
    "ai-memory search status --a": {"--agent", "--all-projects", "--also"},
    "ai-memory write-page --tier ": {"working", "episodic", "semantic", "procedural"},
    "ai-memory install-hooks --agent cod": {"codex"},
    "ai-memory import ai": {"ai-memory"},
    "ai-memory sessions --w": set(),  # hidden from --help
}
# Shell: (its flags, what prints the completions of $LINE, given the script in $SCRIPT).
DRIVERS = {
    "bash": (
        "-c",
        """source "$SCRIPT"; read -ra COMP_WORDS <<<"$LINE"; [[ $LINE == *' ' ]] && COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _ai_memory; echo "${COMPREPLY[@]}" """,
    ),
    "zsh": (
        "-fc",  # its completion system runs only in a terminal
        r"""zmodload zsh/zpty; zpty z $ZSH_ARGZERO -fi
        zpty -w z 'autoload compinit; compinit -uD; source $SCRIPT; bindkey -e'
        zpty -w z 'compadd() { local -a m; builtin compadd -O m "$@"; print -- $m >>found }'
        zpty -w z 'go() { BUFFER=$LINE; CURSOR=$#LINE; zle complete-word; print FINI""SHED }'
        zpty -w z 'zle -N go; bindkey "^T" go; : >found'
        zpty -wn z $'\C-t'; zpty -r z seen '*FINISHED*'; zpty -d z; cat found""",
    ),
    "fish": ("-c", "source $SCRIPT; complete -C $LINE"),
    "powershell": (
        "-NoProfile -NonInteractive -Command",
        "Get-Content -Raw $env:SCRIPT | Invoke-Expression; $env:LINES -split ';' | ForEach-Object {"
        " (TabExpansion2 $_ $_.Length).CompletionMatches.CompletionText; '=' }",
    ),
}


def find_shell(name):
    found = shutil.which(name) or shutil.which(name, path=str(ROOT / ".cache" / "tools" / "bin"))
    need(found, name)
    return found


def check(world, shell, program):
    script, (flags, driver) = world.folder / "script", DRIVERS[shell]
    script.write_bytes(world.run("completions", shell).stdout.encode())
    listing = world.run("nonsense", check=False).stderr.partition("choose from")[2]
    cases = {"ai-memory ": {*re.findall(r"[a-z-]+", listing)}, **CASES}

    def complete(**variables):
        env = {"SCRIPT": str(script), "POWERSHELL_TELEMETRY_OPTOUT": "1", **variables}
        env |= {"POWERSHELL_UPDATECHECK": "Off", "TERM": "xterm"}
        return world.run(*flags.split(), driver, program=program, env=env).stdout

    if shell == "powershell":  # it is slow to start
        answers = complete(LINES=";".join(cases)).split("=")[:-1]
    else:
        answers = [complete(LINE=line) for line in cases]
    for (line, expected), answer in zip(cases.items(), answers, strict=True):
        assert {*answer.split()} - {"--help", "--version", "--data-dir"} == expected, line


@pytest.mark.skipif(WINDOWS, reason="needs bash")
def test_bash_completes_commands_flags_and_choices(world):
    check(world, "bash", find_shell("bash"))


@pytest.mark.system
@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_so_do_zsh_and_fish(world, shell):
    (world.folder / "bin").mkdir()
    (world.folder / "bin" / "ai-memory").symlink_to(BINARY)  # fish asks only for real commands
    world.env["PATH"] += f":{world.folder / 'bin'}"
    check(world, shell, find_shell(shell))


@pytest.mark.system
@pytest.mark.powershell
def test_so_does_powershell(world):
    check(world, "powershell", find_powershell())


def in_a_terminal(world, *command, **variables):
    """All that a command shows when its stdout and stderr are a terminal that has colours."""
    ours, theirs = os.openpty()
    env = world.env | {"TERM": "xterm-256color", **variables}
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, **streams, env=env, cwd=world.project):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    return shown


@needs_a_terminal
def test_the_program_shows_a_terminal_no_escape_codes_of_its_own(world):
    world.run("write-page", "--path", "a", "--body", "Some \x1b[31motters\x1b[0m.")
    Claude(world).prompt("Count the \x1b[1motters\x1b[0m.")
    signs = {
        "import sessions": b"#] 1/1",  # the progress bar, which only a terminal gets
        "search otters": b"Some otters.",
        "handoff": b"Count the otters.",
        "sessions": b"claude-code",
        "doctor": b"round trip",
        "read-page --path missing": b"has no page",
    }
    for words, sign in signs.items():
        shown = in_a_terminal(world, world.program, *words.split())
        assert sign in shown and b"\x1b" not in shown, shown


@needs_a_terminal
@pytest.mark.skipif(sys.version_info < (3, 14), reason="argparse has colours from Python 3.14")
@pytest.mark.parametrize("words", [["--help"], ["memory"]], ids=["help", "usage"])
def test_no_color_turns_off_the_colours_of_argparse(world, words):
    """From source, so that it is this Python's argparse."""
    command = (sys.executable, ROOT / "ai_memory.py", *words)
    assert b"\x1b[" in in_a_terminal(world, *command)
    plain = in_a_terminal(world, *command, NO_COLOR="1")
    assert b"usage: ai-memory" in plain and b"\x1b" not in plain
