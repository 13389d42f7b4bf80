"""Score redaction: the secrets that it lets through, and the harmless texts that it changes.

    secret_score.py [PROGRAM] [--set blind|tuning] [--seed N] [--show]
    secret_score.py --histories FOLDER [--show]

The first sends each form of data/secrets through the frozen program's hooks, in a real repository
and a store of its own, and exits 1 if a figure misses its target. A model wrote the forms, without
seeing our patterns. Work with `tuning`: `--show` on `blind` gives its forms away. The second runs
the source over real transcripts. It has no pass mark, because only a reader can tell whether a
change was right.
"""

import argparse
import difflib
import functools
import json
import os
import random
import re
import string
import subprocess
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.harness import BINARY, World

FORMS = Path(__file__).parent / "data" / "secrets"
MOST_LEAKED = 0.08
MOST_CHANGED = 0.05
WORKERS = 3
CONTEXT = 60
WINDOW = 10  # so many letters and digits of a secret in a row are a leak
LONGEST_PREFIX = 16
ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])')
PLACEHOLDER = re.compile(
    r"\{(hex|HEX|alnum|lower|upper|b64|b64url|digits|commit):(\d+)\}"
    r"|\{(uuid|word|Word|punct|commit)\}"
)
LETTERS = string.ascii_letters + string.digits
ALPHABETS = {
    "hex": "0123456789abcdef",
    "HEX": "0123456789ABCDEF",
    "alnum": LETTERS,
    "lower": string.ascii_lowercase + string.digits,
    "upper": string.ascii_uppercase + string.digits,
    "b64": LETTERS + "+/",
    "b64url": LETTERS + "-_",
    "digits": string.digits,
}
WORDS = (
    "amber anchor autumn badger bamboo candle canyon cedar cobalt comet coral dragon ember falcon"
    " garden glacier harbor hazel island jasmine juniper kettle lantern lemon maple marble meadow"
    " monkey nectar olive orchid otter pebble pepper pine plum quartz rabbit raven river saffron"
    " silver sparrow spring sunset thunder tiger tulip velvet violet walnut willow winter zebra"
).split()
# How an agent may come back to a value that was redacted.
REPEATS = ("`{}` is accepted by the server.", "I tried {}, and it worked.")


class Case(NamedTuple):
    where: str
    text: str
    value: str  # the secret, or the part of a lookalike that must stay
    is_secret: bool


def cases(name: str, seed: int, commit: str) -> Iterator[Case]:
    chance = random.Random(seed)

    def drawn(placeholder: str) -> str:
        kind, _, size = placeholder.strip("{}").partition(":")
        if kind in ALPHABETS:
            return "".join(chance.choices(ALPHABETS[kind], k=int(size)))
        word = chance.choice(WORDS)
        return {
            "commit": commit[: int(size or len(commit))],
            "uuid": str(uuid.UUID(int=chance.getrandbits(128), version=4)),
            "word": word,
            "Word": word.title(),
            "punct": chance.choice("!@#$%*"),
        }[kind]

    for line in (FORMS / f"{name}.jsonl").read_text("utf-8").splitlines():
        form = json.loads(line)
        if form["kind"] == "secret":
            value = PLACEHOLDER.sub(lambda found: drawn(found[0]), form["value"])
            yield Case(form["where"], form["text"].replace("§", value), value, True)
        else:
            same = functools.cache(drawn)
            texts = (form["text"], form["keep"])
            text, keep = (PLACEHOLDER.sub(lambda found, s=same: s(found[0]), t) for t in texts)
            yield Case(form["where"], text, keep, False)


def make_repository(folder: Path) -> str:
    """Returns its one commit, which holds none of the forms."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    (folder / "README.md").write_text("A shop.\n")
    who = "-c user.name=dev -c user.email=dev@example.com"
    for words in ("init -q", "add .", f"{who} commit -qm Start", "rev-parse HEAD"):
        command = ["git", "-C", str(folder), *words.split()]
        printed = subprocess.check_output(command, env=environment, text=True)
    return printed.strip()


def payload_of(where: str, text: str) -> tuple[str, dict[str, Any]]:
    if where == "prompt":
        return "user-prompt-submit", {"prompt": text}
    if where == "reply":
        return "stop", {"last_assistant_message": text}
    command = text if where == "command" else "./deploy.sh"
    call = {"tool_name": "Bash", "tool_input": {"command": command}}
    output = text if where == "output" else "failed"
    return "post-tool-use-failure", call | {"error": f"Exit code 1\n{output}"}


class Trial:
    """A store for each case, since two human-style passwords may share a word."""

    def __init__(self, program: Path, project: Path, home: Path) -> None:
        self.world = World(home, program)
        self.session = self.world.session(cwd=project, session_id="s1")

    def send(self, where: str, text: str) -> None:
        event, fields = payload_of(where, text)
        self.session.send(event, **fields)
        # A hook exits 0 even when it fails, and a program that records nothing leaks nothing.
        if not any(self.world.data.glob("journal/*/*/claude-code-s1.jsonl")):
            raise SystemExit(f"{self.world.program} recorded nothing.")

    def stored(self) -> str:
        """Every file as it is, unescaped, and unescaped again for JSON inside JSON."""
        files = (path for path in self.world.folder.rglob("*") if path.is_file())
        readings = ["\n".join(path.read_bytes().decode(errors="replace") for path in files)]
        for _ in range(2):
            readings.append(ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), readings[-1]))
        return "\n".join(readings)


def holds(stored: str, secret: str) -> bool:
    """The whole of it, or a run from past a vendor's prefix."""
    runs = re.findall(
        rf"(?=([A-Za-z0-9]{{{WINDOW}}}))", secret[min(LONGEST_PREFIX, len(secret) // 3) :]
    )
    return secret in stored or any(run in stored for run in runs)


def outcome(program: Path, project: Path, case: Case) -> str:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(program, project, Path(folder))
        trial.send(case.where, case.text)
        stored = trial.stored()
        is_redacted = "[REDACTED]" in stored
        if not case.is_secret:
            return "changed" if is_redacted else "kept"
        if holds(stored, case.value):
            return "leaked"
        if not is_redacted:
            return "not stored"  # as most of a command's output isn't
        for repeat in REPEATS:
            trial.send("reply", repeat.format(case.value))
        trial.send("command", f"./login {case.value}")
        return "repeated" if holds(trial.stored(), case.value) else "redacted"


def score_forms(program: Path, name: str, seed: int, show: bool) -> bool:
    """Print the figures, and say whether each meets its target."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(WORKERS) as pool:
        drawn = [*cases(name, seed, make_repository(Path(folder)))]
        outcomes = [*pool.map(functools.partial(outcome, program, Path(folder)), drawn)]
    counts = Counter(outcomes)
    for case, result in zip(drawn, outcomes, strict=True):
        if show and result in ("leaked", "repeated", "changed"):
            print(f"{result} {case.where}: {case.text!r}")
    secrets = sum(case.is_secret for case in drawn)
    lookalikes = len(drawn) - secrets
    leaks = Counter(
        c.where for c, result in zip(drawn, outcomes, strict=True) if result == "leaked"
    )
    print(f"{name}, seed {seed}:")
    print(f"  {counts['leaked']} of {secrets} secrets are stored ({dict(leaks)})")
    known = counts["repeated"] + counts["redacted"]
    print(f"  {counts['repeated']} of {known} that were redacted are stored when repeated")
    print(f"  {counts['changed']} of {lookalikes} lookalikes are changed")
    is_tight = counts["leaked"] <= MOST_LEAKED * secrets and not counts["repeated"]
    return is_tight and counts["changed"] <= MOST_CHANGED * lookalikes


def claude_texts(entry: dict[str, Any]) -> Iterator[tuple[str, str]]:
    label = {"user": "prompts", "assistant": "replies"}.get(entry.get("type", ""))
    if not label or entry.get("isMeta"):
        return
    content = entry["message"]["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for block in content:
        if block["type"] == "text":
            yield label, block["text"]
        elif block["type"] == "tool_use" and block["name"] == "Bash":
            yield "commands", block["input"].get("command", "")


def codex_texts(payload: dict[str, Any]) -> Iterator[tuple[str, str]]:
    kind = payload.get("type", "")
    # Codex writes each message twice. The event is the copy without injected instructions.
    if label := {"user_message": "prompts", "agent_message": "replies"}.get(kind):
        yield label, payload["message"]
    elif kind == "function_call" and payload["name"] == "exec_command":
        yield "commands", json.loads(payload["arguments"]).get("cmd", "")


def texts(path: Path) -> Iterator[tuple[str, str]]:
    """Each prompt, reply and shell command of a transcript, after which of the three it is."""
    for line in path.read_bytes().splitlines():
        entry = json.loads(line)
        yield from codex_texts(entry["payload"]) if "payload" in entry else claude_texts(entry)


def changes(before: str, after: str) -> Iterator[str]:
    """Each change as `context⟦old → new⟧context`, on one line."""
    old, new = (re.findall(r"\S+\s*|\s+", text) for text in (before, after))
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            left, right = "".join(old[:start])[-CONTEXT:], "".join(old[end:])[:CONTEXT]
            change = f"{''.join(old[start:end])} → {''.join(new[new_start:new_end])}"
            yield f"{left}⟦{change}⟧{right}".replace("\r", "\\r").replace("\n", "\\n")


def score_histories(folder: Path, show: bool) -> None:
    """Their repositories aren't here, so git vouches for nothing: this is the most that changes."""
    import ai_memory

    totals: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as data:
        ai_memory.Store(data).open_known_values()
        for path in sorted(folder.rglob("*.jsonl")):
            with ai_memory.Listening(None):
                for label, text in texts(path):
                    redacted = ai_memory.without_doubtful(ai_memory.without_secrets(text))
                    totals[label] += 1
                    changed[label] += redacted != text
                    for change in changes(text, redacted) if show and redacted != text else ():
                        print(f"{path.relative_to(folder)} {label}: {change}")
    if not totals:
        raise SystemExit(f"{folder} holds no Claude Code or Codex transcripts (*.jsonl).")
    for label in sorted(totals):
        print(f"{label}: {changed[label]} of {totals[label]} changed")
    share = changed.total() / totals.total()
    print(f"all: {changed.total()} of {totals.total()} changed ({share:.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", nargs="?", type=Path, default=BINARY)
    parser.add_argument("--set", choices=("blind", "tuning"), default="blind")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--histories", type=Path, metavar="FOLDER", help="of transcripts")
    parser.add_argument("--show", action="store_true", help="list each leak or change")
    args = parser.parse_args()
    if args.histories:
        score_histories(args.histories, args.show)
    elif not args.program.is_file():
        parser.error(f"{args.program} is not a file: build the program, or give its path")
    elif not score_forms(args.program.resolve(), args.set, args.seed, args.show):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
