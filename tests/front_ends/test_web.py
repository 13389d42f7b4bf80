"""What holds for every view of the web page, in Chromium: safety, access and layout."""

# The fixtures are imported, which looks like a name defined twice.
# ruff: noqa: F811

import json
import re

import pytest

from tests.support.browsing import Person, browser, folder, server  # noqa: F401

pytestmark = pytest.mark.system

MARKUP = '</textarea></pre><script>document.title="ran"</script><img src="/x"><b>bold</b>'
WIDE = "long_identifier_" * 12
BODY = f"""{MARKUP} ![picture](/x.png) [link](javascript:void(0)) [[{MARKUP}]]

| Currency | {WIDE} |
|---|---|
| JPY | 0 |

```
{WIDE}
```
"""


@pytest.fixture(scope="module")
def views(server):
    """The address of each view that shows stored text, all of it wide and full of markup."""
    shop = server.world.project
    session = server.session(shop)
    session.prompt(f"{MARKUP} {WIDE}")
    session.edit(f"{WIDE}.py")
    session.shell(f"echo '{MARKUP}'", MARKUP, status=1)
    session.reply(BODY)
    session.prompt("Go on.")
    session.hit_limit()
    session.end()
    server.write_page("markup.md", BODY, title=f"Note {MARKUP}", cwd=shop)
    server.world.run("remember", f"{MARKUP} {WIDE}")
    server.world.run("maintain")
    [own] = server.api("workspaces/default/projects/shop/sessions")
    parts = ["", f"s/{own['id']}", f"handoff/{own['id']}", f"p/{own['page']}", "p/markup.md"]
    parts += ["pages", "memories", "stats", f"why?path={WIDE}.py", "p/<script>"]
    addresses = ["", f'/search?q=">{MARKUP}', *(f"/w/default/shop/{part}" for part in parts)]
    return [f"{server.url}/web{address}" for address in addresses]


@pytest.fixture(scope="module")
def person(browser, server):
    with Person(browser, server, script=True) as person:
        yield person


def test_the_link_signs_in_and_leaves_no_token_in_sight(browser, server):
    with Person(browser, server, script=True) as person:
        page = person.page
        assert page.url == f"{server.url}/web"
        assert server.token not in page.content() and page.evaluate("document.cookie") == ""
        page.context.clear_cookies()
        assert page.goto(f"{server.url}/web/health").status == 401
        person.box("The token").fill("mistyped")
        assert "not the token" in person.press("Sign in")
        for pasted in (server.token, server.link):
            person.box("The token").fill(pasted)
            person.press("Sign in")
            assert page.url == f"{server.url}/web/health" and person.text("h1") == "Health"
            page.context.clear_cookies()
            page.reload()


def test_in_every_view_stored_markup_stays_text_and_all_fits_360_pixels(person, views):
    page = person.page
    page.set_viewport_size({"width": 360, "height": 640})
    for address in views:
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert "<script>" in person.text("body"), address
        assert page.locator("body script, img, b, [href^=javascript]").count() == 0, address
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
        heights = page.locator("button").evaluate_all("all => all.map(one => one.offsetHeight)")
        assert max(heights) < 45, address  # a label on one line


def test_with_big_text_on_a_phone_nothing_runs_off_the_screen(person, views):
    person.page.set_viewport_size({"width": 360, "height": 640})
    person.page.goto(views[2])
    person.page.evaluate("document.body.style.fontSize = '32px'")
    assert person.page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_policy_would_stop_a_script_or_image_that_got_in(person, views):
    page = person.page
    page.goto(views[0])
    before = len(person.complaints)
    with page.expect_console_message(lambda message: "/x.png" in message.text):
        page.evaluate("""() => {
            const script = document.createElement("script"), image = new Image();
            script.textContent = "window.ran = true";
            image.src = "/x.png";
            document.body.append(script, image);
        }""")
    assert page.evaluate("window.ran") is None
    assert all("Content Security Policy" in text for text in person.complaints[before:])
    del person.complaints[before:]


def test_by_keyboard_alone_a_command_is_copied_and_a_note_is_saved(person, server, folder):
    page = person.page

    def enter_on(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                outline = page.evaluate("getComputedStyle(document.activeElement).outlineStyle")
                assert outline != "none"
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {name}")

    session = server.session(folder)
    session.prompt("Fix the cart.")
    session.hit_limit()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    person.open(folder)
    enter_on("Skip to the content")
    with page.expect_navigation(url="**/handoff/*"):
        enter_on("Fix the cart.")
    enter_on("Copy")
    page.get_by_text("Copied").wait_for()
    task = page.url.rpartition("/")[2]
    assert page.evaluate("navigator.clipboard.readText()").endswith(f" continue {task}")
    enter_on("")
    page.keyboard.type("Ask Zoë.")
    assert person.text("output") == "2,991 bytes left"
    with page.expect_navigation():
        enter_on("Save")
    assert person.text("output") == "2,991 bytes left" and "Ask Zoë." in person.text("article")
    with page.expect_navigation():
        enter_on("Undo")
    assert "Ask Zoë." not in server.world.handoff(cwd=folder)


def test_health_finds_hooks_that_are_there_and_would_deliver_nothing(person, server):
    server.world.run("install-hooks", "--agent", "claude-code", "--apply")
    file = server.world.home / ".claude" / "settings.json"
    narrowed, switched_off = (json.loads(file.read_text("utf-8")) for _ in range(2))
    narrowed["hooks"]["SessionStart"][0]["matcher"] = "resume"
    switched_off["env"] = {"AI_MEMORY_HANDOFF": "off"}
    faults = {"matcher": narrowed, "AI_MEMORY_HANDOFF": switched_off}
    faults["disableAllHooks"] = json.loads(file.read_text("utf-8")) | {"disableAllHooks": True}
    for cause, settings in faults.items():
        file.write_text(json.dumps(settings), "utf-8")
        person.page.goto(f"{server.url}/web")
        assert cause in person.text(".problem")
        person.follow("See Health")
        assert re.match("(?s)broken.*Remedy", person.row(cause).inner_text())
    assert person.row("is writable").inner_text().startswith("ok")


def luminance(colour):
    shares = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    linear = [s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast_in_light_and_dark(person, views, scheme):
    page = person.page
    page.emulate_media(color_scheme=scheme)
    page.goto(next(address for address in views if "/s/" in address))
    ground = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (ground > 0.5) == (scheme == "light")
    colours = page.locator("body *").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
    for colour in set(colours):
        darker, lighter = sorted((ground, luminance(colour)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colour
