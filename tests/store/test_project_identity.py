"""A project is its repository, wherever that goes. Where we can't tell, the person can say."""

import shutil
import unicodedata

import pytest

from ai_memory import project_id
from tests.support.harness import ROOT
from tests.support.remembering import texts
from tests.support.repositories import RULE, git, new_repository, work_in
from tests.support.syncing import needs_git
from tests.support.tasks import COUPONS, OAUTH, leave

SPELLINGS = {
    "Azure": [
        "https://acme@dev.azure.com/acme/Web/_git/shop",
        "git@ssh.dev.azure.com:v3/acme/Web/shop",
        "https://acme.visualstudio.com/DefaultCollection/Web/_git/shop",
        "acme@vs-ssh.visualstudio.com:v3/acme/Web/shop",
    ],
    "Bitbucket Server": [
        "https://git.example.com/scm/web/shop.git",
        "ssh://git@git.example.com:7999/web/shop.git",
    ],
    "GitHub": [
        "https://github.com/acme/shop",
        "ssh://git@ssh.github.com:443/acme/shop.git",
        "work:acme/shop.git",
        "git@github.com-work:acme/shop.git",
    ],
}


def assert_remembers(world, folder):
    told = world.handoff(cwd=folder)
    assert OAUTH in told and RULE in told


@needs_git
@pytest.mark.parametrize("origin", ["", "git@example.com:other/tool.git"])
def test_a_renamed_repository_keeps_its_memory_and_the_next_at_its_path_starts_empty(world, origin):
    work_in(world, app := new_repository(world, "app"))
    renamed = app.rename(world.folder / "app-old")
    newcomer = new_repository(world, "app", origin, "Something else")
    assert world.handoff(cwd=newcomer) == ""
    leave(world, COUPONS, cwd=newcomer)
    assert_remembers(world, renamed)
    assert [entry["title"] for entry in world.json("sessions", cwd=renamed)] == [OAUTH]


@needs_git
def test_it_keeps_it_when_moved_to_another_disk(world):
    work_in(world, app := new_repository(world, "app"))
    moved = shutil.copytree(app, world.folder / "disk" / "app", copy_function=shutil.copy)
    (app / ".git").rename(world.folder / "trash")
    assert_remembers(world, moved)


@needs_git
@pytest.mark.parametrize(
    "change", [("set-url", "origin", "git@example.org:new/store.git"), ("remove", "origin")]
)
def test_it_keeps_it_when_its_remote_changes(world, change):
    work_in(world, app := new_repository(world, "app", "git@example.com:acme/app.git"))
    git(world, app, "remote", *change)
    assert_remembers(world, app)
    assert len(world.json("projects")) == 1


@pytest.mark.parametrize("host", SPELLINGS)
def test_the_usual_spellings_of_a_remote_are_one_project(world, host):
    (world.home / ".ssh").mkdir()
    (world.home / ".ssh" / "config").write_text("Host work github.com-work\n HostName github.com\n")
    clones = [world.repository(f"clone{n}", url) for n, url in enumerate(SPELLINGS[host])]
    for clone in clones:
        world.session(cwd=clone).prompt(OAUTH)
    [project] = world.json("projects")
    assert project["sessions"] == len(project["folders"]) == len(clones)


def test_composed_and_decomposed_spellings_of_a_folder_are_one_project(world):
    composed, decomposed = (world.folder / unicodedata.normalize(f, "café") for f in ("NFC", "NFD"))
    decomposed.mkdir()
    work_in(world, decomposed)
    assert_remembers(world, decomposed.rename(composed))


@needs_git
def test_a_project_of_format_1_keeps_its_id_and_is_followed_to_a_new_remote(world):
    shutil.copytree(ROOT / "tests" / "data" / "stores" / "format-1", world.data)
    world.project = new_repository(world, "clone", "ssh://git@ssh.example.com:443/acme/webshop")
    leave(world, OAUTH)
    assert [p["sessions"] for p in world.json("projects") if p["id"].endswith("cb2b0c0dfa05")] == [
        3
    ]
    git(world, world.project, "remote", "set-url", "origin", "git@example.org:new/store.git")
    assert len(world.json("sessions")) == 3 and "The runtime is Node 20." in texts(world)


def test_a_format_1_id_from_a_spelling_that_is_now_unified_is_followed(world):
    """The released store, as it would be had its remote been reached through port 443."""
    old, spelt = "webshop-cb2b0c0dfa05", project_id("ssh.example.com/acme/webshop")
    shutil.copytree(ROOT / "tests" / "data" / "stores" / "format-1", world.data)
    for top in ("journal", "pages"):
        (world.data / top / old).rename(world.data / top / spelt)
    for log in world.data.glob("journal/**/*.jsonl"):
        log.write_bytes(log.read_bytes().replace(old.encode(), spelt.encode()))
    world.project = world.repository("clone", "ssh://git@ssh.example.com:443/acme/webshop")
    assert len(world.json("sessions")) == 2
    leave(world, OAUTH)
    world.project = world.repository("second", "https://example.com/acme/webshop")
    assert len(world.json("sessions")) == 3 and "The runtime is Node 20." in texts(world)


def test_two_projects_can_be_merged_renamed_and_parted_again(world):
    def names():
        return {project["name"]: project["sessions"] for project in world.json("projects")}

    work_in(world, fork := world.repository("fork"))
    leave(world, COUPONS)
    world.run("projects", "merge", "fork", "shop")
    assert names() == {"shop": 2} and RULE in world.handoff()
    assert world.json("search", "coupons", cwd=fork)
    world.run("projects", "rename", "shop", "Web shop")
    assert len(world.json("sessions", "--project", "Web shop")) == 2
    world.run("projects", "undo")
    world.run("projects", "undo")
    assert names() == {"shop": 1, "fork": 1} and RULE not in world.handoff()


def test_a_merge_or_a_name_that_makes_no_sense_is_refused(world):
    leave(world, OAUTH, cwd=world.repository("fork"))
    leave(world, COUPONS)
    for words in ("merge shop shop", "merge shop nowhere", "rename shop fork"):
        assert world.run("projects", *words.split(), check=False).returncode, words
    assert sorted(project["name"] for project in world.json("projects")) == ["fork", "shop"]
