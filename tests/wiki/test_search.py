"""`search`, on one wiki that all the tests share. Most queries go through one MCP process."""

import json
import random
import re
from datetime import datetime

import pytest

from tests.support.harness import World
from tests.support.remembering import hits_for, paths

PAGES = {
    "retry": "`fetchUserProfile` gives up after MAX_RETRY_COUNT attempts, in HTTPClientPool.",
    "profile": "A user can fetch a profile picture. Each user has one profile, and a retry link.",
    "tax": "Rounding lives in src/billing/tax_rules.py, in `Invoice.apply_vat_rate`.",
    "billing": "The billing rules for tax are agreed with finance. Send each invoice by mail.",
    "widget": "See web/src/components/checkout/PaymentMethodSelector.tsx for the form.",
    "spring": "It extends AbstractSingletonProxyFactoryBeanPostProcessor.",
    "windows": r"The service reads C:\ProgramData\Shop\agent.ini as it starts.",
    "undefined": "TypeError: Cannot read properties of undefined (reading 'map')",
    "properties": "Read the properties file. An undefined type is an error, and cannot be a map.",
    "refused": "connect ECONNREFUSED 127.0.0.1:5432, and then error[E0502] from rustc.",
    "flags": "Never commit with --no-verify. CI builds with -Werror and node v20.11.1.",
    "native": "The image decoder is written in C++, for speed, and uses std::unique_ptr.",
    "desktop": "The tray icon is written in C#.",
    "driver": "The driver is plain C.",
    "redis": "We dropped Redis because eviction lost carts. Commit 9fceb02d0ae598e9 removed it.",
    "release": "We deployed on Friday, added two indexes, and kept rendering on the server.",
    "habits": "Deploy with care, add a changelog, render a preview.",
    "accents": "Zoë’s café in Zürich reported the Größe bug. Ошибка оплаты.",
    "chinese": "我们把数据库连接池改成了Redis缓存，因为锁的竞争太严重。",
    "chinese-other": "数据分析的连续报告放在仓库里。",
    "japanese": "ユーザー認証はJWTトークンで行う。鍵は毎月交換する。締め切りは時々変わる。",
    "korean": "결제를 처리할 때 데이터베이스에서 PostgreSQL로 값을 옮긴다.",
    "long": "Nothing of note happened here today.\n" * 400 + "At last the flamegraph showed it.",
    "runbooks/kafka-rebalance": "Stop the consumers first.",
    "tagged": "---\ntitle: Quarterly roadmap\ntags: [observability]\n---\nThree goals.",
    "march": "---\ndate: 2024-03-14\n---\nStandup: the importer is slow.",
    "june": "---\ndate: 2024-06-02T23:30:00-02:00\n---\nStandup: the importer is slow.",
    "october": "---\ndate: 2025-10-20\n---\nStandup: the importer is slow.",
    "expired": "---\nexpires_at: 2020-01-01\n---\nThe moratorium holds.",
}
SESSION = "sessions/"
BEST_HITS = {
    "fetchUserProfile": "retry",
    "fetch_user_profile": "retry",
    "FETCHUSERPROFILE": "retry",
    "MAX_RETRY_COUNT": "retry",
    "max retry count": "retry",
    "client pool": "retry",
    "fetchUser": "retry",
    "apply_vat_rate": "tax",
    "Invoice.apply_vat_rate()": "tax",
    "vat": "tax",
    "src/billing/tax_rules.py": "tax",
    r"src\billing\tax_rules.py:42": "tax",
    "tax_rules.py": "tax",
    "PaymentMethodSelector": "widget",
    "selector": "widget",
    "proxy factory": "spring",
    "C:/ProgramData/Shop/agent.ini": "windows",
    "TypeError: Cannot read properties of undefined (reading 'length')": "undefined",
    '"Cannot read properties of undefined"': "undefined",
    "econnrefused": "refused",
    "5432": "refused",
    "E0502": "refused",
    "--no-verify": "flags",
    "20.11.1": "flags",
    "C++": "native",
    "C#": "desktop",
    "unique_ptr": "native",
    "why did we drop redis?": "redis",
    "9fceb02": "redis",
    "index": "release",
    "zoe cafe zurich": "accents",
    "GRÖSSE": "accents",
    "ошибка": "accents",
    "锁": "chinese",
    "缓存": "chinese",
    "数据库": "chinese",
    "数据库连接池": "chinese",
    "为什么改成redis缓存？": "chinese",
    "鍵": "japanese",
    "認証": "japanese",
    "ユーザー": "japanese",
    "ﾄｰｸﾝ": "japanese",
    "締め切り": "japanese",
    "時々": "japanese",
    "jwt": "japanese",
    "ＪＷＴ": "japanese",
    "값": "korean",
    "결제": "korean",
    "결제는": "korean",
    "데이터베이스": "korean",
    "postgresql": "korean",
    "flamegraph": "long",
    "kafka rebalance": "runbooks/kafka-rebalance",
    "roadmap": "tagged",
    "observability": "tagged",
    "standup on 14 March 2024": "march",
    "standup March 14th": "march",
    "standup in June": "june",
    "standup 2024-06-03": "june",
    "在2024年3月14日的standup": "march",
    "what did we do on 20 October 2025": "october",
    "standup": "october",
    "webhook signature": SESSION,
    "署名": SESSION,
    "clockSkewSeconds": SESSION,
    "SignatureMismatch": SESSION,
    "stripe_hooks.py": SESSION,
    "idempotency": SESSION,
}
WORD_FORMS = ("deploy", "deployment", "add", "adding", "render", "rendered")
SYNTAX = (
    *"\"'`()[]{}*^:+-,.;%_\\/? \t\n\0",
    *"AND OR NOT NEAR( terms: redis 数据 값 ー ſep İ ß ﷺ ½ ٣ ²".split(),
    *("2024-13-45", "0000-00-00", "February 31"),
    *("\u0301", "\u200d", "\u202e", "\uff9e", "😀", "x" * 3000),
)


@pytest.fixture(scope="module")
def wiki(tmp_path_factory, runtime):
    world = World(tmp_path_factory.mktemp("search").resolve(), runtime)
    session = world.session()
    session.prompt("Fix the webhook signature check. 署名の検証が失敗する。")
    session.edit("app/stripe_hooks.py")
    session.shell("pytest", "E   SignatureMismatch: digest differs", status=1)
    filler = "".join(f"Step {n} went as planned.\n" for n in range(260))
    session.reply(f"I raised clockSkewSeconds.\n{filler}It concerns idempotency.\n{filler[:900]}")
    world.run("write-page", "--project", "blog", "--path", "cache", "--body", "Redis holds drafts.")
    [project] = world.data.glob("journal/shop-*")
    for name, text in PAGES.items():
        file = world.data / "pages" / project.name / f"{name}.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    return world


@pytest.fixture(scope="module")
def found(wiki):
    return hits_for(wiki, [*BEST_HITS, *WORD_FORMS, "moratorium", "drafts", "zeppelin", "量子"])


@pytest.mark.parametrize("query", BEST_HITS)
def test_the_page_that_answers_comes_first(found, query):
    wanted = BEST_HITS[query]
    best = next(iter(paths(found[query])), "")
    assert best.startswith(SESSION) if wanted == SESSION else best == f"{wanted}.md"


@pytest.mark.parametrize("query", WORD_FORMS)
def test_a_word_finds_its_other_forms(found, query):
    assert {"release.md", "habits.md"} <= {*paths(found[query])}


@pytest.mark.parametrize("query", ["zeppelin", "量子", "moratorium", "drafts"])
def test_what_is_absent_expired_or_another_projects_is_not_found(found, query):
    assert found[query] == []


@pytest.mark.parametrize("query", ["flamegraph", "缓存", "값", "E0502", "clockSkewSeconds"])
def test_the_answer_has_the_match_and_so_has_the_snippet_in_one_short_line(wiki, found, query):
    snippet = wiki.json("search", query)[0]["snippet"]
    assert query in snippet and query in found[query][0]["answer"]
    assert re.fullmatch(".{1,300}", snippet)


def test_a_hit_is_dated_by_its_front_matter_in_utc(wiki):
    dates = [hit["date"] for hit in wiki.json("search", "standup")]
    assert dates == ["2025-10-20T00:00:00Z", "2024-06-03T01:30:00Z", "2024-03-14T00:00:00Z"]


def test_any_text_is_a_valid_query(wiki):
    chance = random.Random(5)
    mixed = ("".join(chance.choices(SYNTAX, k=chance.randint(2, 8))) for _ in range(120))
    noise = ["".join(chr(chance.randrange(0x3400)) for _ in range(12)) for _ in range(30)]
    texts = ["", "ſep 3", *SYNTAX, *mixed, *noise]
    found = hits_for(wiki, [*texts, *(f"flamegraph {text}" for text in noise)])
    assert [text for text in noise if "long.md" not in paths(found[f"flamegraph {text}"])] == []


@pytest.mark.parametrize("words", [["--no-verify"], ["--", "-Werror"], ["never", "commit"]])
def test_a_query_may_look_like_an_option_or_be_several_arguments(wiki, words):
    assert json.loads(wiki.run("search", "--json", *words).stdout)[0]["path"] == "flags.md"


def test_a_misspelt_option_beside_a_query_is_refused(wiki):
    done = wiki.run("search", "redis", "--all-project", check=False)
    assert done.returncode == 2
    assert "--all-project" in done.stderr


def test_json_is_a_list_of_at_most_n_hits(wiki):
    hits = wiki.json("search", "roadmap standup", "-n", 2)
    assert len(hits) == 2
    assert (hits[0]["path"], hits[0]["title"]) == ("tagged.md", "Quarterly roadmap")
    assert hits[0]["snippet"] == "Three goals."
    assert datetime.fromisoformat(hits[0]["date"]).tzinfo
    assert wiki.json("search", '"(*') == []


def test_other_projects_are_searched_only_when_asked_for(wiki):
    assert paths(wiki.json("search", "redis", "--project", "blog")) == ["cache.md"]
    everywhere = wiki.json("search", "redis", "--all-projects", cwd=wiki.home)
    assert {(hit["project"].partition("-")[0], hit["path"]) for hit in everywhere} == {
        ("blog", "cache.md"),
        ("shop", "redis.md"),
        ("shop", "chinese.md"),
    }


def test_plain_output_shows_each_hit_or_where_else_to_look(wiki):
    said = wiki.run("search", "roadmap").stdout
    assert all(part in said for part in ("Quarterly roadmap", "tagged.md", "Three goals."))
    assert "--all-projects" in wiki.run("search", "drafts").stdout
