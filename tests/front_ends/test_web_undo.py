"""Any action of the web page, and then its Undo, leaves the hooks saying what they said."""

import json
import random
import re
import shutil
from html.parser import HTMLParser
from urllib.parse import urlencode

import pytest

from tests.support.harness import files_in, task_in
from tests.support.serving import Server

WEB = "/web/w/default/shop"
TEXTS = (
    "Never push to main.",
    "Staging is on port 8443.",
    "Open a PR when you finish.",
    "Ask Zoë.",
)
ACTIONS = {
    *(f"handoff/{name}" for name in ("use", "cancel", "note", "reset")),
    *(f"memories/{name}" for name in ("remember", "edit", "forget")),
    *("suggestions/accept", "suggestions/dismiss", "pages/save", "pages/delete"),
}


class Forms(HTMLParser):
    """Those of a view that change something: each one's address, hidden fields and others."""

    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(re.sub(r'(?s)<form (?![^>]*method="post").*?</form>', "", text))

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        if tag == "form":
            self.found.append((own["action"], {}, []))
        elif own.get("type") == "hidden":
            self.found[-1][1][own["name"]] = own["value"]
        elif tag in ("input", "textarea", "select"):
            self.found[-1][2].append(own["name"])


def action_of(address):
    return "/".join(part for part in address.split("/")[5:] if re.fullmatch("[a-z]+", part))


class Visitor:
    def __init__(self, world, server):
        self.world, self.server = world, server

    def forms(self, action):
        views = {"handoff": ["", *(f"/handoff/task-{n}" for n in range(3))]}
        views["pages"] = ["/pages", "/p/tax.md"]
        parts = views.get(action.partition("/")[0], ["/memories"])
        forms = (form for part in parts for form in Forms(self.server.get(WEB + part).text).found)
        return [form for form in forms if action_of(form[0]).removesuffix("/new") == action]

    def send(self, address, **fields):
        """Returns the address of the Undo that the next view offers, if it offers one."""
        answer = self.server.post(address, urlencode(fields).encode())
        assert answer.status == 303, answer.text
        cookie = {"Cookie": answer.getheader("Set-Cookie").partition(";")[0]}
        view = self.server.get(answer.getheader("Location").partition("#")[0], headers=cookie)
        banner = re.search(r'(?s)role="status">(.*?)</div>', view.text)[1]
        return next((form[0] for form in Forms(banner).found), None)

    def act(self, form, chance):
        address, fields, asked = form
        values = {"text": chance.choice(TEXTS), "kind": chance.choice(["", "rule", "fact"])}
        values["path"] = f"note-{chance.random()}"
        ticked = {name: "on" for name in asked if chance.random() < 0.3}
        return self.send(address, **fields | ticked | {n: values[n] for n in values.keys() & asked})

    def state(self):
        """What hooks say in each checkout, and the pages. Hooks write, so they get a copy."""
        world, said = self.world, []
        copy = world.folder / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(world.data, copy, ignore=shutil.ignore_patterns("index*"))
        for name in ("shop", "feature"):
            options = {"env": {"AI_MEMORY_DATA_DIR": str(copy)}, "session_id": name}
            session = world.session("qwen-code", world.folder / name, **options)
            said += [session.start(), session.prompt("continue")]
        said += [(own["id"], own["delivery"], own["by"]) for own in world.json("handoff", "--list")]
        pages = files_in(world.data / "pages").items()
        is_derived = re.compile(r"/(?:\.archive|sessions)/|_overview\.md").search
        return said, {name: data for name, data in pages if not is_derived(name)}


@pytest.fixture
def visitor(world):
    """With tasks in two checkouts, one of them taken, and memories, suggestions and a page."""
    (own := world.project / ".git" / "worktrees" / "feature").mkdir(parents=True)
    (own / "HEAD").write_text("ref: refs/heads/feature\n", "utf-8")
    (own / "commondir").write_text("../..\n", "utf-8")
    (feature := world.folder / "feature").mkdir()
    (feature / ".git").write_text(f"gitdir: {own}\n", "utf-8")
    tasks = {"Tidy the changelog.": world.project, "Add coupons.": feature}
    for number, (prompt, folder) in enumerate((*tasks.items(), ("Fix the outage.", world.project))):
        session = world.session(cwd=folder, session_id=f"task-{number}")
        session.prompt(f"{prompt} I like a PR at the end.")
        session.edit(f"part_{number}.py")
        session.hit_limit()
    taker = world.session("codex")
    taker.start()
    taker.prompt("continue")
    taker.edit("outage.py")
    taker.hit_limit()
    world.pass_time(hours=5, minutes=10)  # so that no age that is told changes meanwhile
    rules = (TEXTS[2], "Squash the commits of a branch.", "Name a reviewer in each request.")
    lessons = [
        {"kind": "rule", "text": rule, "quotes": ["I like a PR at the end"]} for rule in rules
    ]
    world.run("reflect", "--from", "-", stdin=json.dumps({"memories": lessons}).encode())
    for text in TEXTS[:2]:
        world.run("remember", text)
    world.run("write-page", "--path", "tax.md", "--body", "Round down.")
    world.run("maintain")
    with Server(world) as server:
        yield Visitor(world, server)


def test_every_task_is_as_it_was_after_it_is_chosen_or_closed_and_that_is_undone(visitor):
    """Nor is it then held above later work."""
    before = visitor.state()
    forms = {
        own[0]: own[1] for name in ("use", "cancel") for own in visitor.forms(f"handoff/{name}")
    }
    assert len(forms) >= 5
    for address, fields in forms.items():
        undo = visitor.send(address, **fields)
        assert visitor.state() != before, address
        visitor.send(undo)
        assert visitor.state() == before, address
    later = visitor.world.session()
    later.prompt("Rotate the keys.")
    later.hit_limit()
    assert "Rotate the keys." in task_in(visitor.world.handoff())


@pytest.mark.parametrize("seed", [2])
def test_an_action_and_its_undo_change_nothing(visitor, seed):
    """Some actions are then done again and kept, so that later ones start from other states."""
    chance, undone = random.Random(seed), set()
    visitor.send(f"{WEB}/handoff/task-0/note", text="Mind the dates.")
    before = visitor.state()
    for action in chance.sample(sorted(ACTIONS), len(ACTIONS)) * 2:
        if not (forms := visitor.forms(action)):
            continue
        if undo := visitor.act(chance.choice(forms), chance):
            assert visitor.send(undo) is None
            undone.add(action)
            assert visitor.state() == before, action
        else:  # it had nothing to change, though it may have noted that a memory still holds
            said, before = before[0], visitor.state()
            assert before[0] == said, action
        if chance.random() < 0.4 and undo:
            visitor.act(chance.choice(visitor.forms(action)), chance)
            before = visitor.state()
    assert undone == ACTIONS


def test_undo_refuses_and_changes_nothing_once_its_subject_has_changed(visitor):
    world, task = visitor.world, f"{WEB}/handoff/task-0"
    [fact] = (memory["id"] for memory in world.json("memories") if "8443" in memory["text"])

    def posting(address, **fields):
        return lambda: visitor.send(address, **fields)

    def work_on():
        session = world.session(session_id="task-0")
        session.prompt("Sort it by date too.")
        session.hit_limit()

    edit, save = f"{WEB}/memories/edit/{fact}", f"{WEB}/pages/save"
    for first, then in (
        (posting(f"{task}/note", text="One."), posting(f"{task}/note", text="Two.")),
        (posting(f"{task}/use"), posting(f"{task}/cancel")),
        (posting(f"{task}/use"), work_on),
        (posting(edit, text="Port 1."), posting(edit, text="Port 2.")),
        (posting(save, path="tax", text="Up."), posting(save, path="tax", text="Even.")),
        (posting(f"{WEB}/pages/delete", path="tax"), posting(save, path="tax", text="New.")),
    ):
        undo = first()
        then()
        before = visitor.state()
        refusal = visitor.server.post(undo)
        assert refusal.status == 400 and "has changed since" in refusal.text
        assert visitor.state() == before
        [entry] = (own for own in world.json("changes") if undo.endswith(own["id"]))
        assert not entry["undone"]
