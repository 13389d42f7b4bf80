"""Chromium, and a person who uses the web page with it."""

import contextlib
import re
import shutil
import uuid
from importlib.util import find_spec

import pytest

from tests.support.harness import World
from tests.support.serving import Server
from tests.support.system_tools import need

ZONE = "JST-9"  # the server's, which needs no zone files
# The browser's own toolbar and a new frame for each view would take a third of the tests' time.
UNUSED = "RenderDocument PaintHolding WebUIOmniboxPopup WebUIOmniboxAimPopup InitialWebUI"
UNUSED += " WebUIReloadButton PreloadTopChromeWebUI OptimizationHints Translate MediaRouter"
FLAGS = ["--disable-gpu", "--disable-quic", "--kiosk", "--force-prefers-reduced-motion"]
FLAGS += ["--disable-site-isolation-trials", f"--disable-features={','.join(UNUSED.split())}"]
WINDOW = {"width": 800, "height": 600}


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # lighter first
    need(find_spec("playwright") and program, "Chromium and Playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


class Person:
    """Signed in by the printed link. The browser may neither complain nor ask anyone else."""

    def __init__(self, browser, server, script=False):
        self.server, self.complaints, self.requests = server, [], []
        self.page = page = browser.new_page(java_script_enabled=script, viewport=WINDOW)
        page.set_default_timeout(15_000)
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(server.link)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.page.close()
        complaints = [text for text in self.complaints if not re.search(r"status of 4\d\d", text)]
        elsewhere = [url for url in self.requests if not url.startswith(f"{self.server.url}/")]
        assert not complaints + elsewhere, complaints + elsewhere

    def open(self, folder, part=""):
        """A project's view. Returns the status."""
        return self.page.goto(f"{self.server.url}/web/w/default/{folder.name}/{part}").status

    def follow(self, *names):
        for name in names:
            self.page.locator("a:visible", has_text=name).first.click()
            self.page.wait_for_load_state()

    def unfold(self, label, within=None):
        (within or self.page).locator("summary", has_text=label).first.click()

    def press(self, label, within=None):
        """Returns what the next view says of it."""
        with self.page.expect_navigation():
            (within or self.page).locator(f'button:text-is("{label}"):visible').first.click()
        return " ".join(self.page.locator("[role=status], [role=alert]").all_inner_texts())

    def press_twice(self, label):
        """A double click sends the form twice, and shows only the second answer."""

        def send_twice(route):
            headers = {name: route.request.headers[name] for name in ("content-type",)}
            path = route.request.url.removeprefix(self.server.url)
            assert self.server.post(path, route.request.post_data, headers=headers).status == 303
            route.continue_()

        self.page.route("**/web/w/**", send_twice, times=1)
        return self.press(label)

    def box(self, label):
        return self.page.locator(f'[aria-label^="{label}"]:visible').first

    def search(self, words):
        self.page.locator("[type=search]").fill(words)
        self.press("Search")

    def row(self, text):
        return self.page.locator(".rows > li", has_text=text).first

    def text(self, selector="main"):
        return self.page.inner_text(selector)

    def sees(self, selector):
        """Whether it begins inside the window, as that is scrolled now."""
        box = self.page.locator(selector).first.bounding_box()
        return bool(box) and 0 <= box["y"] < self.page.viewport_size["height"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory, runtime):
    world = World(tmp_path_factory.mktemp("web").resolve(), runtime)
    world.env["TZ"] = ZONE
    with Server(world) as server:
        yield server


@pytest.fixture(scope="module")
def person(browser, server):
    """Without script, since reading and every action must work so."""
    with Person(browser, server) as person:
        yield person


@pytest.fixture
def folder(server):
    """A project for one test."""
    return server.world.repository(f"app-{uuid.uuid4().hex[:8]}")
