"""A store on a USB stick, carried between places, machines and systems."""

import errno
import json
import shutil
import subprocess

import pytest

from tests.support.harness import BINARY, PROGRAM, ROOT, WINDOWS, World
from tests.support.system_tools import make_exfat_image, mounted, windows_program

TASK = "Round the cart total to whole cents"
ORIGIN = "git@example.com:team/shop.git"
DATA = "ai-memory-data"


def machine(folder, stick):
    """A machine with the stick plugged in, and nothing that tells where the store is."""
    world = World(folder.resolve(), stick / PROGRAM)
    world.env |= {"AI_MEMORY_DATA_DIR": None, "COMPUTERNAME": folder.name}
    world.data = stick / DATA
    return world


def prepare(stick, folder):
    stick.mkdir(parents=True, exist_ok=True)
    shutil.copy(BINARY, stick / PROGRAM)
    world = machine(folder, stick)
    world.advice = world.run("init", "--portable", program=stick / PROGRAM).stdout
    return world


@pytest.fixture
def stick(tmp_path):
    return tmp_path.resolve() / "media" / "E"


@pytest.fixture
def home(stick, tmp_path):
    return prepare(stick, tmp_path / "home")


def carried(stick):
    return stick.rename(stick.with_name("F 棒"))


def test_init_keeps_everything_on_the_stick_and_warns(stick, home):
    assert "Anyone who holds this drive can read" in home.advice
    assert "run claude" in home.advice
    home.session().prompt(TASK)
    assert home.texts("prompt") == [TASK]
    assert sorted(path.name for path in stick.iterdir()) == sorted([PROGRAM, DATA])
    assert [*home.home.iterdir(), *home.temp.iterdir()] == []


def test_the_flag_beats_the_variable_and_that_beats_the_stick(stick, home):
    def store(*flags, **env):
        return home.json(*flags, "status", program=stick / PROGRAM, env=env)["data_dir"]

    variable, flag = str(home.folder / "variable"), str(home.folder / "flag")
    assert store().endswith(str(stick / DATA))
    assert store(AI_MEMORY_DATA_DIR=variable).endswith(variable)
    assert store("--data-dir", flag, AI_MEMORY_DATA_DIR=variable).endswith(flag)


def test_a_clone_on_another_machine_gets_the_handoff_once(stick, home, tmp_path):
    home.session(cwd=home.repository("work/shop", ORIGIN)).prompt(TASK)
    shutil.rmtree(home.folder)
    office = machine(tmp_path / "office", carried(stick))
    assert office.handoff() == ""  # another project with the same name
    clone = office.repository("src/checkout", "https://example.com/team/shop")
    assert TASK in office.handoff(cwd=clone)
    assert TASK not in office.handoff(cwd=clone)
    assert len(list(office.data.glob("journal/shop-*/*/ledger.jsonl"))) == 3  # none is shared


@pytest.mark.parametrize("origin", [ORIGIN, "../../backup.git", None])
def test_a_project_on_the_stick_moves_with_it(stick, home, tmp_path, origin):
    session = home.session(cwd=home.repository(stick / "Code" / "Shop", origin))
    session.prompt(TASK)
    session.edit("src/cart.py")
    moved = carried(stick)
    handoff = machine(tmp_path / "office", moved).handoff(cwd=moved / "Code" / "Shop")
    assert TASK in handoff and "src/cart.py" in handoff


@pytest.mark.skipif(WINDOWS, reason="test_shells.py runs the Windows strings")
def test_with_the_stick_pulled_out_no_hook_blocks(stick, home):
    def status_of(settings, event):
        hooks = json.loads((home.home / settings).read_bytes())["hooks"]
        command = hooks[event][0]["hooks"][0]["command"]
        done = home.run("-c", command, program="/bin/sh", stdin=b'{"prompt":"Fix"}', check=False)
        return done.returncode, done.stdout

    for agent in ("codex", "gemini-cli"):
        home.run("install-hooks", "--agent", agent, "--apply", program=stick / PROGRAM)
    assert status_of(".gemini/settings.json", "BeforeAgent") == (0, "{}\n")
    carried(stick)
    assert status_of(".gemini/settings.json", "BeforeAgent") == (0, "")
    assert status_of(".codex/hooks.json", "UserPromptSubmit") == (127, "")  # 2 is what blocks
    assert not stick.exists()


@pytest.mark.parametrize("tail", [b"", bytes(100)], ids=["cut", "zero-filled"])
def test_a_write_cut_short_loses_only_that_event(world, tail):
    session = world.session()
    session.prompt(TASK)
    session.prompt("Also drop the coupon table")
    for path in (*world.data.glob("journal/*/*/*"), *world.data.glob("local/sessions/*")):
        path.write_bytes(path.read_bytes()[:-20] + tail)
    session.prompt("Keep the invoice format as it is")
    handoff = world.handoff()
    assert TASK in handoff and "Keep the invoice format" in handoff
    assert "coupon" not in handoff


@pytest.fixture
def image(tmp_path):
    make_exfat_image(tmp_path / "stick.img", megabytes=112)  # both programs, each unpacked too
    return tmp_path / "stick.img"


@pytest.mark.system
def test_exfat_at_two_mount_points(image, tmp_path):
    with mounted(image, tmp_path / "media" / "E") as stick:
        home = prepare(stick / "Tools", tmp_path / "home")
        home.program = next(home.data.glob(f"runtime/*/{PROGRAM}"))
        home.session(cwd=home.repository(stick / "Code" / "Shop")).prompt(TASK)
    with mounted(image, tmp_path / "Volumes" / "my stick") as stick:
        office = machine(tmp_path / "office", stick / "Tools")
        assert TASK in office.handoff(cwd=stick / "code" / "shop")
        assert office.json("doctor", program=office.program)["ok"]


def fill(path):
    with pytest.raises(OSError) as refusal, path.open("wb", buffering=0) as file:
        for _ in range(1 << 16):
            file.write(bytes(4096))
    assert refusal.value.errno in (errno.ENOSPC, errno.EIO)


@pytest.mark.system
def test_a_full_stick_costs_one_event_and_blocks_nothing(image, tmp_path):
    with mounted(image, tmp_path / "E") as stick:
        home = prepare(stick, tmp_path / "home")
        session = home.session()
        session.prompt(TASK)
        fill(stick / "film.mkv")
        payload = json.dumps(session.fields | {"prompt": "Drop the coupons. " * 2000}).encode()
        hook = ("hook", "--event", "user-prompt-submit")
        done = home.run(*hook, stdin=payload, program=home.program)
        assert done.stdout == "{}\n" and "warning" in done.stderr
        (stick / "film.mkv").unlink()
        session.prompt("Keep the invoice format as it is")
        handoff = home.handoff()
    assert TASK in handoff and "Keep the invoice format" in handoff


@pytest.fixture
def drive_letter():
    """A letter in the Wine prefix, which the test links to the stick."""
    windows_program()
    link = ROOT / ".cache" / "windows" / "prefix" / "dosdevices" / "s:"
    link.unlink(missing_ok=True)
    yield link
    link.unlink(missing_ok=True)


def under_wine(world, *arguments, **payload):
    command = [ROOT / "ci" / "wine.sh", r"S:\ai-memory.exe", *arguments]
    env = {name: value for name, value in world.env.items() if value} | {"TMPDIR": "/tmp"}
    data = json.dumps(payload).encode()
    done = subprocess.run(command, input=data, capture_output=True, env=env, cwd=world.folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.system
def test_linux_and_windows_share_one_exfat_stick(image, drive_letter, tmp_path):
    with mounted(image, tmp_path / "E") as stick:
        home = prepare(stick, tmp_path / "home")
        project = home.repository(stick / "Code" / "Shop")
        home.session(cwd=project).prompt(TASK)

        shutil.copy(windows_program(), stick)
        drive_letter.symlink_to(stick)
        assert rf"Data directory: S:\{DATA}" in under_wine(home, "init")
        hook = ("hook", "--agent", "codex", "--event")
        session = {"session_id": "on-windows", "cwd": r"S:\Code\Shop"}
        assert TASK in under_wine(home, *hook, "session-start", **session)
        under_wine(home, *hook, "user-prompt-submit", prompt="Rename 表 to não", **session)

        assert "Rename 表 to não" in home.handoff("gemini-cli", cwd=project)
        assert len(list(home.data.glob("runtime/*/build.json"))) == 2
        assert home.json("doctor", program=home.program)["ok"]


def test_a_stick_leaves_the_hooks_of_its_hosts_own_store_alone(stick, home):
    (home.home / ".claude").mkdir()
    home.run("--data-dir", home.home / "own", "install-hooks", "--agent", "claude-code", "--apply")
    before = (settings := home.home / ".claude" / "settings.json").read_bytes()
    for command in (("doctor", "--fix"), ("uninstall", "--apply")):
        home.run(*command, program=stick / PROGRAM)
    assert settings.read_bytes() == before
