"""What the release job publishes, and how it gets by without one system's build."""

import hashlib
import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.harness import ROOT, WINDOWS

pytestmark = pytest.mark.skipif(WINDOWS, reason="the release job runs on Linux")

REPOSITORY = "https://example.com/some-team/ai-memory"
ADDRESS = f"{REPOSITORY}/releases/download/v1.20"  # unquoted, YAML would read 1.2
LINUX, ARM_MAC, INTEL_MAC, PC = "linux-x86_64", "macos-arm64", "macos-x86_64", "windows-x86_64"
ALL = (LINUX, ARM_MAC, INTEL_MAC, PC)
WINGET = {
    "version": "some-team.ai-memory.yaml",
    "installer": "some-team.ai-memory.installer.yaml",
    "defaultLocale": "some-team.ai-memory.locale.en-US.yaml",
}


def zip_of(platform):
    return f"ai-memory-1.20-{platform}.zip"


def source(platform):
    return f"{ADDRESS}/{zip_of(platform)}", hashlib.sha256(platform.encode()).hexdigest()


def assemble(folder, platforms, *flags):
    (builds := folder / "builds").mkdir(exist_ok=True)
    for platform in platforms:
        (builds / zip_of(platform)).write_text(platform, "utf-8")
        (builds / f"timings-{platform}.txt").write_text(f"37 ms on {platform}\n", "utf-8")
    # -S: the release job installs no packages.
    command = [sys.executable, "-S", "-m", "ci.release.assemble", builds, folder / "release"]
    command += ["--repository", REPOSITORY, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def released(folder, *platforms):
    done = assemble(folder, platforms, "--tag", "v1.20")
    assert done.returncode == 0, done.stderr
    paths = (path for path in (folder / "release").rglob("*") if path.is_file())
    return {path.name: path.read_text("ascii") for path in paths}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return released(tmp_path_factory.mktemp("whole"), *ALL)


def test_the_checksums_and_notes_have_each_system(files):
    assert files["SHA256SUMS"] == "".join(f"{source(p)[1]}  {zip_of(p)}\n" for p in ALL)
    for platform in ALL:
        assert f"### {platform}\n\n    37 ms on {platform}\n" in files["notes.md"]
    assert "no build" not in files["notes.md"]


def test_each_address_leads_to_a_file_of_this_release(files):
    addresses = set(re.findall(r"https?://[^\s'\"]+", "\n".join(files.values())))
    ours = {address for address in addresses if not address.startswith("https://aka.ms/winget-")}
    assert ours == {REPOSITORY, ADDRESS} | {
        f"{ADDRESS}/{name}" for name in ("install.sh", "install.ps1", *map(zip_of, ALL))
    }


def test_the_scoop_manifest_fits_scoops_schema(files):
    manifest = json.loads(files["ai-memory.json"])
    schema = json.loads((ROOT / "tests" / "data" / "schemas" / "scoop.json").read_bytes())
    import jsonschema  # which Wine can't load

    jsonschema.validate(manifest, schema)
    url, checksum = source(PC)
    assert manifest["architecture"] == {"64bit": {"url": url, "hash": checksum}}
    assert manifest["version"] == "1.20"


def test_the_winget_manifests_agree_and_have_what_schema_1_10_requires(files):
    version, installer, locale = manifests = [yaml.safe_load(files[n]) for n in WINGET.values()]
    shared = {"PackageIdentifier": "some-team.ai-memory", "PackageVersion": "1.20"}
    for kind, manifest in zip(WINGET, manifests, strict=True):
        wanted = shared | {"ManifestType": kind, "ManifestVersion": "1.10.0"}
        assert manifest.items() >= wanted.items()
    url, checksum = source(PC)
    assert installer["Installers"] == [
        {"Architecture": "x64", "InstallerUrl": url, "InstallerSha256": checksum.upper()}
    ]
    assert (installer["InstallerType"], installer["NestedInstallerType"]) == ("zip", "portable")
    assert installer["NestedInstallerFiles"] == [{"RelativeFilePath": "ai-memory.exe"}]
    assert version["DefaultLocale"] == locale["PackageLocale"] == "en-US"
    for key in ("Publisher", "PackageName", "License", "ShortDescription"):
        assert 3 <= len(locale[key]) <= 256


def homebrew_sources(formula):
    """The URL, checksum and requirement that each system and processor gets."""
    block = r'on_(\w+) do\s+url "(.*)"\s+sha256 "(.*)"\s+(?:depends_on (.*)\s+)?end'
    return {
        f"{system} {processor}": tuple(facts)
        for system, body in re.findall(r"(?ms)^  on_(\w+) do$(.*?)^  end$", formula)
        for processor, *facts in re.findall(block, body)
    }


def test_the_formula_gives_each_system_its_zip_or_refuses_it(files):
    assert homebrew_sources(files["ai-memory.rb"]) == {
        "macos arm": (*source(ARM_MAC), ""),
        "macos intel": (*source(INTEL_MAC), ""),
        "linux arm": (*source(LINUX), "arch: :x86_64"),
        "linux intel": (*source(LINUX), ""),
    }


def test_systems_that_were_not_built_are_named_and_left_out(tmp_path):
    files = released(tmp_path, ARM_MAC)
    expected = {zip_of(ARM_MAC), "SHA256SUMS", "install.sh", "ai-memory.rb", "notes.md"}
    assert files.keys() == expected
    assert f"no build for {LINUX}, {INTEL_MAC}, {PC}" in files["notes.md"]
    assert "install.ps1" not in files["notes.md"]
    refusals = [refusal for *_, refusal in homebrew_sources(files["ai-memory.rb"]).values()]
    assert refusals == ["", "arch: :arm64", ":macos", ":macos"]


def test_windows_alone_is_a_release_too(tmp_path):
    files = released(tmp_path, PC)
    routes = {"install.ps1", "ai-memory.json", *WINGET.values()}
    assert files.keys() == {zip_of(PC), "SHA256SUMS", "notes.md", *routes}
    assert "install.sh" not in files["notes.md"]


@pytest.mark.parametrize(
    ("platforms", "flags", "complaint"),
    [
        ((), (), "has none"),
        (ALL, ("--tag", "v1.21"), "the zips are of version 1.20"),
        (ALL, ("--repository", "https://example.com/it's/here"), "not an address"),
    ],
)
def test_wrong_facts_make_no_release(tmp_path, platforms, flags, complaint):
    done = assemble(tmp_path, platforms, *flags)
    assert done.returncode == 1 and complaint in done.stderr
    assert not (tmp_path / "release").exists()


# The workflow's scripts, with a `gh` that gives prepared answers

GH = """#!/bin/sh
echo "$*" >>calls
[ "$2" = view ] || exit 0
cat "answer-$(grep -c view calls)"
"""


def with_gh(folder, answers, script, *arguments):
    """None as an answer is a failed request. Returns the outcome, and the calls of `gh`."""
    for name, text in (("gh", GH), ("sleep", "#!/bin/sh\n")):
        (folder / name).write_text(text, "utf-8")
        (folder / name).chmod(0o755)
    for number, answer in enumerate(answers, 1):
        if answer is not None:
            (folder / f"answer-{number}").write_text(answer, "utf-8")
    command, env = (
        [ROOT / "ci" / "release" / script, *arguments],
        {"PATH": f"{folder}:/usr/bin:/bin"},
    )
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=20)
    return done, (folder / "calls").read_text("utf-8").splitlines()


def jobs(intel_mac):
    return f"completed build {LINUX}\n{intel_mac} build {INTEL_MAC}\nin_progress release\n"


def test_the_release_waits_until_every_build_has_ended(tmp_path):
    answers = [None, "in_progress release\n", *map(jobs, ("queued", "in_progress", "completed"))]
    done, calls = with_gh(tmp_path, answers, "await-builds.sh", "7", "600")
    assert (done.returncode, done.stdout, len(calls)) == (0, "", len(answers))


def test_the_release_goes_on_without_a_runner_that_never_comes(tmp_path):
    done, _ = with_gh(tmp_path, [jobs("queued")], "await-builds.sh", "7", "0")
    assert done.returncode == 0
    assert done.stdout == f"::warning::Going on without: queued build {INTEL_MAC}\n"


def test_the_workflow_names_its_builds_as_the_release_expects():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "build.yml").read_bytes())
    build, release = workflow["jobs"]["build"], workflow["jobs"]["release"]
    assert build["name"].startswith("build ") and "needs" not in release
    assert {row["name"] for row in build["strategy"]["matrix"]["include"]} == {*ALL}


@pytest.mark.parametrize(
    ("is_draft", "status", "then"),
    [(None, 0, ["create"]), ("true", 0, ["delete", "create"]), ("false", 1, [])],
)
def test_a_draft_is_replaced_and_a_published_release_is_not(tmp_path, is_draft, status, then):
    done, calls = with_gh(tmp_path, [is_draft], "publish.sh", "v1.20", "release")
    assert (done.returncode, [call.split()[1] for call in calls[1:]]) == (status, then)
