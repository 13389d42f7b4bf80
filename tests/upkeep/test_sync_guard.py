"""What is lost or damaged on one machine must not go from the other by `sync`."""

import shutil

import pytest

from tests.support.harness import WINDOWS
from tests.support.remembering import remember, texts
from tests.support.syncing import needs_git, two_machines
from tests.support.tasks import OAUTH, leave

pytestmark = needs_git
RULE = "Never use floats for money."


@pytest.fixture(scope="module")
def scene(tmp_path_factory, runtime):
    """Two stores in step, and a copy to put back, since a store's writer depends on its path."""
    folder = tmp_path_factory.mktemp("guard").resolve()
    desktop, laptop = machines = two_machines(folder / "live", runtime)
    leave(desktop, OAUTH)
    remember(desktop, RULE)
    for name in ("otter", "heron", "marten"):
        (folder_of(desktop) / f"{name}.md").write_text(f"# {name}\nAll about the {name}.\n")
    desktop.sync()
    laptop.sync()
    shutil.copytree(folder / "live", folder / "saved")
    return folder, machines


@pytest.fixture
def machines(scene, tmp_path):
    folder, machines = scene
    (folder / "live").rename(tmp_path / "used")
    shutil.copytree(folder / "saved", folder / "live")
    return machines


def folder_of(machine):
    return next(machine.data.glob("pages/shop-*"))


def test_a_moved_pages_folder_stops_the_sync_and_restore_brings_it_back(machines):
    desktop, laptop = machines
    before = laptop.pages()
    (desktop.data / "pages").rename(desktop.folder / "moved")
    refused = desktop.run("sync", check=False)
    assert refused.returncode and "--restore" in refused.stderr and "--confirm" in refused.stderr
    desktop.sync("--restore")
    laptop.sync()
    assert desktop.pages() == laptop.pages() == before


def test_a_confirmed_deletion_asks_the_other_side_too_and_is_archived_there(machines):
    desktop, laptop = machines
    before = laptop.pages()
    shutil.rmtree(desktop.data / "pages")
    desktop.sync("--confirm")
    assert laptop.run("sync", check=False).returncode and laptop.pages() == before
    laptop.sync("--confirm")
    assert all(name.startswith(".archive/") for name in laptop.pages())
    assert {*laptop.pages().values()} == {*before.values()}


def test_a_purge_of_some_words_does_not_lift_the_guard(machines):
    desktop, _ = machines
    desktop.run("forget", "--purge", "--confirm", "--text", "zanzibar acquisition")
    (desktop.data / "pages").rename(desktop.folder / "moved")
    assert "--restore" in desktop.run("sync", check=False).stderr


def test_the_automatic_sync_never_answers_for_the_person(machines):
    desktop, laptop = machines
    (desktop.data / "settings.toml").write_text("[sync]\nauto = true\n")
    (desktop.data / "pages").rename(desktop.folder / "moved")
    assert "--restore" in desktop.run("maintain").stderr
    assert laptop.sync()["received"] == []


def test_a_page_that_is_deleted_or_cut_down_is_archived_first(machines):
    desktop, laptop = machines
    before = laptop.pages()
    (folder_of(desktop) / "otter.md").unlink()
    (folder_of(desktop) / "heron.md").write_text("\n")
    desktop.sync()
    laptop.sync()
    archived = {page for name, page in laptop.pages().items() if name.startswith(".archive/")}
    assert "otter.md" not in laptop.pages() and archived == {before["otter.md"], before["heron.md"]}


def test_blank_pages_are_mended_from_the_remote_and_do_not_spread(machines):
    desktop, laptop = machines
    before = laptop.pages()
    for number, page in enumerate(sorted(folder_of(desktop).rglob("*.md"))):
        page.write_bytes(bytes(number % 2 * page.stat().st_size))  # emptied or zeroed
    desktop.sync()
    laptop.sync()
    assert desktop.pages() == laptop.pages() == before


def test_deleting_local_keeps_the_remote_a_forget_and_an_edit(machines):
    desktop, laptop = machines
    desktop.run("forget", "floats")
    (folder_of(desktop) / "otter.md").write_text("# otter\nThey hold hands while they sleep.\n")
    shutil.rmtree(desktop.data / "local")
    assert desktop.json("sync")["conflicts"] == []
    laptop.sync()
    assert texts(desktop) == texts(laptop) == []
    assert b"hold hands" in laptop.pages()["otter.md"]


@pytest.mark.skipif(WINDOWS, reason="needs links")
def test_a_linked_folder_is_backed_up_and_sync_says_that_it_is_left_out(machines):
    desktop, laptop = machines
    before, folder = laptop.pages(), folder_of(desktop)
    folder.symlink_to(folder.rename(desktop.folder / "vault"))
    assert f"link: pages/{folder.name}" in desktop.run("sync").stdout
    laptop.sync()
    assert laptop.pages() == before
    (folder / "elsewhere").symlink_to(desktop.home)
    made = desktop.json("backup")
    assert made["not_followed"] == [f"pages/{folder.name}/elsewhere"]
    laptop.run("restore", "--from", made["path"], "--force")
    assert laptop.pages() == before


def test_an_erased_session_goes_from_the_other_machine_too(machines):
    desktop, laptop = machines
    desktop.run("session", "erase", desktop.json("sessions")[0]["id"], "--confirm")
    for machine in (desktop, laptop, desktop):
        machine.sync()
    for machine in machines:
        assert b"oauth" not in machine.stored_bytes().lower() and "otter.md" in machine.pages()
