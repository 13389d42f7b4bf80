"""A project's pages as an Obsidian vault."""

import re

from tests.support.remembering import memories, page_of, remember

HOME = """---
aliases: [Start here, Dashboard]
tags:
  - "#hub"
related: "[[Checkout flow]]"
cssclasses:
created: 2026-03-04T09:30
---
[[checkout FLOW]], [[Checkout flow|the flow]], [[Checkout flow#Totals]], [[Checkout flow#^a1b2]],
[[#Here]], [[notes/Checkout flow]], [[Checkout flow.md]], [[Release 1.2]], [[Café]],
![[diagram.png]], ![[diagram.png|300]], ![[spec.pdf#page=3]], ![[Board.canvas]], ![[Open.base]],
[md](notes/Checkout%20flow.md#Totals), [md](<notes/Checkout flow.md>), ![](assets/diagram.png),
[web](https://example.com/read.md), [[daily/index]], [[_overview]].

| Page | Note |
| --- | --- |
| [[Checkout flow\\|flow]] | in a table |

`[[in code]]` %% [[in a comment]] %% \\[[escaped]] $[[0, 1]]$

$$
A = [[1, 2]]
$$

~~~sh
if [[ -f .env ]]; then :; fi
~~~

> [!note] A callout
> ```sh
> [[ -d build ]]
> ```

- [ ] A task
    - nested, with [[Nowhere]] and ![[lost.png]]
"""
VAULT = {
    "Home.md": HOME,
    "notes/Checkout flow.md": "## Totals\n\nIn cents. ^a1b2 #billing/vat\n\n[up](../Home.md)\n",
    "notes/Release 1.2.md": "---\ntitle: Fix: the cart\npinned: true\n---\nShip on Tuesdays.\n",
    "notes/Cafe\u0301.md": "---\n---\nEspresso.\n",
    "notes/index.md": "Notes.\n",
    "daily/index.md": "Days.\n",
    "daily/2026-03-04.md": "",
    "Templates/Daily.md": "---\ndate: {{date}}\ntitle: <% tp.file.title %>\n---\n# {{title}}\n",
    "assets/diagram.png": "",
    "assets/spec.pdf": "",
    "Board.canvas": "{}",
    "Open.base": "",
    ".obsidian/snippets/readme.md": "[[Unseen]] zeppelin",
    ".trash/Old.md": "[[Unseen]] zeppelin",
}


def write_vault(world, files):
    root = page_of(world, remember(world, "The shop sells tea.")).parent.parent
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def findings(world):
    return sorted((found["kind"], found["path"], found["detail"]) for found in world.json("lint"))


def test_lint_finds_the_links_that_obsidian_leaves_unresolved_and_no_others(world):
    write_vault(world, VAULT | {"_overview.md": "Ours.\n"})
    assert findings(world) == [
        ("broken_link", "Home.md", "no page is called Nowhere"),
        ("broken_link", "Home.md", "no page is called lost.png"),
    ]


def test_a_note_is_found_by_its_alias_and_its_tags_and_the_trash_is_not(world):
    write_vault(world, VAULT)
    for query, path in (("dashboard", "Home.md"), ("#billing/vat", "notes/Checkout flow.md")):
        assert world.json("search", query)[0]["path"] == path
    assert world.json("search", "zeppelin") == []


def test_loose_front_matter_is_read_and_what_is_not_is_named(world):
    pages = {
        "old.md": "---\npinned: true\nexpires_at: 2020/01/31\n---\nThe sale is on.\n",
        "vague.md": "---\nexpires_at: soon\n---\nA plan.\n",
        "torn.md": "---\ntags: [a, b\n---\nA list.\n",
    }
    root = write_vault(world, pages | {"fix.md": VAULT["notes/Release 1.2.md"]})
    (root.parent / "stray.md").write_text("Outside any project.\n", encoding="utf-8")
    assert world.json("read-page", "fix.md")["title"] == "Fix: the cart"
    assert [m["text"] for m in memories(world) if m["pinned"]] == ["Ship on Tuesdays."]
    assert [finding[:2] for finding in findings(world)] == [
        ("expired", "old.md"),
        *(("unreadable", path) for path in ("../stray.md", "torn.md", "vague.md")),
    ]


def test_a_folder_named_after_a_project_belongs_to_it(world):
    root = write_vault(world, {})
    (root.parent / "shop").mkdir()
    (root.parent / "shop" / "tea.md").write_text("Oolong is restocked weekly.\n", encoding="utf-8")
    assert [project["name"] for project in world.json("projects")] == ["shop"]
    assert [hit["path"] for hit in world.json("search", "oolong")] == ["tea.md"]


def test_a_memory_of_claude_codes_with_loose_front_matter_gives_its_fact(world):
    name = re.sub("[^A-Za-z0-9]", "-", str(world.project))
    (folder := world.home / ".claude" / "projects" / name / "memory").mkdir(parents=True)
    matter = "---\nname: deploy\ndescription: Deploy order: database first\ntype: project\n---\n"
    (folder / "deploy.md").write_bytes(f"{matter}Migrations go out before the API.\n".encode())
    world.run("bridge", "import")
    told = world.handoff()
    assert "Migrations go out before the API." in told and "description" not in told


def test_a_link_to_an_alias_is_broken_only_once_that_is_gone(world):
    root = write_vault(
        world, {"qa.md": "---\naliases: [FAQ, '?']\n---\nA.", "a.md": "[[faq]] [[?]]"}
    )
    assert findings(world) == []
    (root / "qa.md").write_text("---\naliases: '?'\n---\nAnswers.", encoding="utf-8")
    assert findings(world) == [("broken_link", "a.md", "no page is called faq")]
