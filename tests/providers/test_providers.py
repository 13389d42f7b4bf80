"""The optional LLM and embeddings, against a mock on this machine."""

import contextlib
import json
import os
import shutil
import socket
import socketserver
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import pytest

from tests.support.harness import BINARY, ROOT
from tests.support.mock_provider import KEY, REPLY, MockProvider, chat, error
from tests.support.remembering import answer, lesson, texts
from tests.support.serving import Server, eventually

SECRET = "ghp_" + "a1B2" * 9


@pytest.fixture
def mock():
    with MockProvider() as server:
        yield server


@pytest.fixture
def run(world):
    """Runs the unpacked program, which starts sooner."""
    return lambda *words, **options: world.run(*words, **options)


def work(world, prompt="Fix the cart total. Never touch the tax module."):
    session = world.session()
    session.prompt(prompt)
    session.reply("I moved the rounding into `total()`.")
    session.end()


def reflect(run, **options):
    return run("reflect", "--yes", check=False, **options)


def status(run, role="llm"):
    return json.loads(run("status", "--json").stdout)["providers"][role]


def pause_left(world, role="llm"):
    record = json.loads((world.data / "local" / f"{role}.json").read_bytes())
    return record["retry_at"] / 1000 - time.time()


def end_pause(world):
    file = world.data / "local" / "llm.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"retry_at": 0}))


def write_pages(world, **bodies):
    folder = world.data / "pages" / "_global"
    folder.mkdir(parents=True, exist_ok=True)
    (world.data / "local").mkdir(exist_ok=True)
    for name, body in bodies.items():
        (folder / f"{name}.md").write_text(body, encoding="utf-8")
    return folder


def found(run, query, **options):
    return [hit["path"] for hit in json.loads(run("search", query, "--json", **options).stdout)]


# Settings


def test_keys_and_addresses_alone_turn_nothing_on(world, mock, run):
    world.env |= mock.env(provider="") | mock.env("EMBEDDING", provider="")
    work(world)
    run("maintain")
    assert found(run, "cart")
    rows = [line.split() for line in run("status").stdout.splitlines()]
    assert ["LLM", "off"] in rows and ["Embeddings", "off"] in rows
    assert "the LLM is off" in run("llm-test", check=False).stderr
    assert mock.calls == []


def test_settings_file_then_environment_then_flags(world, mock, run):
    world.data.mkdir()
    text = (
        f'\ufeff[LLM]\r\nProvider = "OpenAI"\r\nmodel = "file"\r\nbase_url = "{mock.url}/v1/"\r\n'
    )
    (world.data / "settings.toml").write_bytes(text.encode())
    world.env["OPENAI_API_KEY"] = KEY
    run("llm-test")
    run("llm-test", env={"AI_MEMORY_LLM_MODEL": "variable"})
    run("llm-test", "--model", "flag", "--api-key", "other", env={"AI_MEMORY_LLM_MODEL": "unused"})
    assert [call.body["model"] for call in mock.calls] == ["file", "variable", "flag"]
    assert {call.path for call in mock.calls} == {"/v1/chat/completions"}
    assert mock.calls[2].headers["Authorization"] == "Bearer other"
    world.env |= {"AI_MEMORY_LLM_PROVIDER": "anthropic", "ANTHROPIC_API_KEY": KEY}
    world.env["LLM_BASE_URL"] = mock.url
    assert mock.url not in status(run)["detail"]  # neither address was meant for this key
    world.env["AI_MEMORY_LLM_PROVIDER"] = "off"
    assert status(run)["state"] == "off"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AI_MEMORY_LLM_PROVIDER": "acme"}, "use anthropic, openai, gemini, openai-compat"),
        ({"AI_MEMORY_LLM_BASE_URL": f"http://me:{KEY}@127.0.0.1"}, "a plain URL"),
        ({"AI_MEMORY_LLM_TIMEOUT": "soon"}, "timeout"),
        ({"OPENAI_API_KEY": ""}, "AI_MEMORY_LLM_API_KEY is missing"),
        ({"OPENAI_API_KEY": f"{KEY}\nX-More: 1"}, "or no key"),
    ],
)
def test_a_bad_setting_is_named_and_stops_nothing(world, mock, run, variables, message):
    world.env |= mock.env(provider="openai") | variables
    work(world)
    assert "1 session page" in run("maintain").stdout
    said = status(run)
    assert said["state"] == "misconfigured" and message in said["detail"]
    assert KEY not in said["detail"] and mock.calls == []


# Each API


@pytest.mark.parametrize(
    ("provider", "path", "header", "limit"),
    [
        ("anthropic", "/v1/messages", "x-api-key", "max_tokens"),
        ("openai", "/v1/chat/completions", "Authorization", "max_completion_tokens"),
        ("openai-compat", "/v1/chat/completions", "Authorization", "max_tokens"),
        (
            "gemini",
            "/v1beta/models/gemini-3.5-flash-lite:generateContent",
            "x-goog-api-key",
            "maxOut",
        ),
    ],
)
def test_llm_test_speaks_each_api(mock, run, provider, path, header, limit):
    mock.answer = "<think>Well.</think> Grüße"
    done = run("llm-test", "--prompt", f"Hi 語 {SECRET}", "--json", env=mock.env(provider=provider))
    (call,) = mock.calls
    sent = json.dumps(call.body, ensure_ascii=False)
    assert json.loads(done.stdout)["reply"] == "Grüße"
    assert (call.path, call.headers[header].removeprefix("Bearer ")) == (path, KEY)
    assert ("anthropic-version" in call.headers) == (provider == "anthropic")
    assert limit in sent and "Hi 語" in sent and SECRET not in sent


def test_passing_errors_are_retried_after_the_time_asked(mock, run):
    times = []
    replies = [error(429, "Slow down", {"Retry-After": "1"}), error(529, "Overloaded"), None]
    mock.script = [lambda _, r=r: times.append(time.monotonic()) or r for r in replies]
    assert "Rounding" in run("llm-test", env=mock.env(provider="anthropic")).stdout
    assert len(times) == 3 and times[1] - times[0] > 0.95


REFUSAL = {"choices": [{"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"}]}
BAD_GOOGLE_KEY = error(400, "API key not valid", details=[{"reason": "API_KEY_INVALID"}])
FAILURES = {
    "401": ("openai", error(401, f"Incorrect API key: {KEY}"), "check AI_MEMORY_LLM_API_KEY"),
    "400 for a key": ("gemini", BAD_GOOGLE_KEY, "check AI_MEMORY_LLM_API_KEY"),
    "404": ("anthropic", error(404, "model: nope"), "404: model: nope; check the model"),
    "cut, anthropic": ("anthropic", chat("anthropic", REPLY, "max_tokens"), "max_tokens"),
    "cut, openai": ("openai", chat("openai", REPLY, "length"), "(length)"),
    "cut, gemini": ("gemini", chat("gemini", REPLY, "MAX_TOKENS"), "MAX_TOKENS"),
    "refusal, anthropic": ("anthropic", chat("anthropic", "No.", "refusal"), "refusal"),
    "refusal, openai": ("openai", REFUSAL, "refusal"),
    "refusal, gemini": ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, "SAFETY"),
    "not JSON": ("openai", b"<html>Sign in</html>", "200: <html>Sign in"),
    "torn JSON": ("openai", b'{"choices": [{"mess', "answered 200"),
    "other JSON": ("gemini", {"candidates": [7, {"content": []}]}, "no text"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_lasting_error_is_told_and_not_retried(mock, run, name):
    provider, mock.always, message = FAILURES[name]
    done = run("llm-test", env=mock.env(provider=provider), check=False)
    assert (done.returncode, done.stdout, len(mock.calls)) == (1, "", 1)
    assert message in done.stderr and KEY not in done.stderr


UNPAID = {
    "quota": ("openai", error(429, "No", type="insufficient_quota")),
    "credit": ("openai", error(429, "No", code="credit_balance_exhausted")),
    "project limit": ("openai", error(429, "No", code="project_spend_limit_exceeded")),
    "usage limit": ("openai", error(429, "No", code="organization_usage_limit_exceeded")),
    "cap": ("anthropic", error(429, "No", details={"error_code": "enforced_spend_limit_reached"})),
    "own limit": ("anthropic", error(400, "You have reached your specified API usage limits.")),
    "payment": ("anthropic", error(402, "No", type="billing_error")),
    "no billing": ("gemini", (400, {"error": {"status": "FAILED_PRECONDITION"}}, {})),
}


@pytest.mark.parametrize("name", UNPAID)
def test_an_unpaid_account_is_not_retried_and_the_batch_is_not_given_up(world, mock, run, name):
    provider, refusal = UNPAID[name]
    world.env |= mock.env(provider=provider)
    mock.script = [refusal]
    work(world)
    reflect(run)
    assert len(mock.calls) == 1 and "billing and limits" in status(run)["detail"]
    end_pause(world)
    assert "Read 1 turn" in reflect(run).stdout


def test_a_redirect_is_not_followed(mock, run):
    with MockProvider() as other:
        mock.always = (307, b"", {"Location": f"{other.url}/v1/chat/completions"})
        assert "answered 307" in run("llm-test", env=mock.env(), check=False).stderr
        assert other.calls == []


def test_a_silent_server_times_out(mock, run):
    mock.always = mock.hang
    done = run("llm-test", env=mock.env(timeout=0.3), check=False)
    assert "no answer within 0.3 s" in done.stderr


# TLS


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """An authority's file, a context with its certificate for 127.0.0.1, and another's file."""
    places = os.pathsep.join((os.environ["PATH"], os.path.join(sys.prefix, "Library", "bin")))
    if not (openssl := shutil.which("openssl", path=places)):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("tls")
    (folder / "config").write_text("[req]\ndistinguished_name = names\n[names]\n")
    authority = "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign"
    server = "-CA ours.pem -CAkey ours.key -addext subjectAltName=IP:127.0.0.1"
    for name, rest in {"ours": authority, "other": authority, "server": server}.items():
        command = (
            "req -x509 -config config -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            f" -keyout {name}.key -out {name}.pem -subj /CN={name} {rest}"
        )
        done = subprocess.run(
            [openssl, *command.split()], cwd=folder, input=b"", capture_output=True
        )
        assert done.returncode == 0, done.stderr
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return str(folder / "ours.pem"), context, str(folder / "other.pem")


@pytest.mark.frozen
@pytest.mark.parametrize("form", ["single file", "runtime"])
def test_tls_is_verified(world, certificate, form):
    program = BINARY if form == "single file" else world.program
    with MockProvider(certificate[1]) as mock:
        trusting = mock.env() | {"SSL_CERT_FILE": certificate[0]}
        misnamed = trusting | {"AI_MEMORY_LLM_BASE_URL": f"https://localhost:{mock.server_port}"}
        for env in (mock.env(), trusting | {"SSL_CERT_FILE": certificate[2]}, misnamed):
            done = world.run("llm-test", env=env, program=program, check=False)
            assert "certificate is not trusted" in done.stderr
        assert mock.calls == []
        assert "Rounding" in world.run("llm-test", env=trusting, program=program).stdout


@pytest.mark.frozen
def test_a_proxy_gets_a_tunnel_and_never_the_key(run, certificate):
    seen = []

    def relay(source, target):
        with contextlib.suppress(OSError):  # the other direction has closed both
            while data := source.recv(65536):
                seen.append(data)
                target.sendall(data)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            seen.extend(iter(self.rfile.readline, b"\r\n"))
            with socket.create_connection(mock.server_address) as server:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                threading.Thread(target=relay, args=(self.request, server), daemon=True).start()
                relay(server, self.request)

    proxy = socketserver.TCPServer(("127.0.0.1", 0), Tunnel)
    with proxy, MockProvider(certificate[1]) as mock:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        via = {"HTTPS_PROXY": f"http://me:pw@127.0.0.1:{proxy.server_address[1]}"}
        run("llm-test", env=mock.env() | via | {"SSL_CERT_FILE": certificate[0]})
    assert seen[0].startswith(b"CONNECT 127.0.0.1:%d" % mock.server_port)
    assert b"Basic bWU6cHc=" in b"".join(seen) and KEY.encode() not in b"".join(seen)


def test_other_commands_do_not_load_openssl(world):
    command = [sys.executable, "-X", "importtime", "-m", "ai_memory", "status"]
    done = subprocess.run(command, input=b"", capture_output=True, cwd=ROOT, env=world.env)
    assert b"msgspec" in done.stderr and b"_ssl" not in done.stderr


# Hooks


def test_no_hook_calls_a_provider_even_with_work_waiting(world, mock, run):
    run("remember", "The cart total is rounded once.")
    world.env |= mock.env() | mock.env("EMBEDDING")
    work(world)
    session = world.session("codex")
    assert "moved the rounding" in session.start()
    session.prompt("Why is the cart total rounded once?")
    session.shell("pytest", "1 failed", status=1)
    session.send("pre-compact")
    session.start("compact")
    session.hit_limit()
    session.end()
    assert mock.calls == []
    run("maintain")
    assert {call.path for call in mock.calls} == {"/v1/embeddings"}


# Limits and pauses


def test_calls_are_bounded_by_day(world, mock, run):
    world.env |= mock.env(daily_calls=2)
    for total in (1, 2, 2):
        work(world)
        done = reflect(run)
        assert len(mock.calls) == total
    assert "daily_calls is 2" in done.stderr
    assert "2 calls today; paused until tomorrow" in status(run)["detail"]


def test_after_a_failure_the_handoff_stands_calls_pause_and_doctor_tells(world, mock, run):
    world.env |= mock.env()
    mock.always = error(503, f"No capacity for {KEY}")
    work(world)
    before = run("handoff").stdout
    reflect(run)
    assert "paused until" in reflect(run).stderr
    assert len(mock.calls) == 3 and run("handoff").stdout == before
    first_pause = pause_left(world)
    findings = json.loads(run("doctor", "--json", check=False).stdout)["findings"]
    (warning,) = [f for f in findings if f["check"] == "providers" and f["level"] == "warning"]
    assert "503: No capacity" in warning["detail"] and KEY.encode() not in world.stored_bytes()
    end_pause(world)
    mock.always = error(401, "Expired")
    reflect(run)
    assert 0 < first_pause <= 60 < pause_left(world) <= 120
    mock.always = None
    assert "Read 1 turn" in reflect(run, env={"LLM_API_KEY": "a-new-key"}).stdout
    assert status(run)["state"] == "on"


@pytest.mark.parametrize("form", ["seconds", "date", "body"])
def test_a_long_wait_is_left_to_a_later_run(world, mock, run, form):
    mock.always = {
        "seconds": error(429, "Wait", {"Retry-After": "7200"}),
        "date": error(503, "Wait", {"Retry-After": formatdate(time.time() + 7200, usegmt=True)}),
        "body": error(429, "Wait", details=[{"retryDelay": "7200s"}]),
    }[form]
    work(world)
    reflect(run, env=mock.env(provider="gemini"))
    assert len(mock.calls) == 1 and 6900 < pause_left(world) <= 7200


def test_nothing_waits_for_a_slow_model_under_serve(world, mock, run):
    world.env |= mock.env()
    work(world)
    run("reflect", "--yes")
    (world.data / "local" / "reflections.json").unlink()
    (world.data / "settings.toml").write_text("[reflect]\nturns = 1\n")
    mock.always, mock.answer = mock.hang, answer(lesson("fact", "Coupons expire.", "coupon codes"))
    work(world, "Add coupon codes.")
    with Server(world) as server:
        assert eventually(lambda: len(mock.calls) == 2)
        work(world, "Add invoices.")
        assert found(run, "cart")
        assert eventually(lambda: server.api("search", q="invoices", project="shop"))
        mock.released.set()
        assert eventually(lambda: texts(world))
        assert "reads 1 of 1 turn" in server.errors.read_text("utf-8")
        server.errors.write_text("")  # which is no complaint


def test_secrets_that_a_person_typed_into_pages_are_not_sent(world, mock, run):
    run("remember", "Use pnpm for installing packages.")
    work(world)
    for page in world.data.glob("pages/*/memories/*.md"):
        page.write_bytes(page.read_bytes() + f"It needs {SECRET} or {KEY}\n".encode())
    straddling = "word " * 155 + f"password = hunter22hunter22 {SECRET}"
    write_pages(world, a=f"# {'Long title ' * 6}{SECRET}\n{straddling}", b=f"{'x ' * 390}{KEY}")
    run("maintain", env=mock.env("EMBEDDING"))
    run("reflect", "--yes", env=mock.env())
    assert "Use pnpm" in str(mock.calls[-1].body["messages"])
    sent = str([call.body for call in mock.calls])
    assert "Long title" in sent
    assert not any(part in sent for part in (SECRET[:8], "hunter22", KEY[:11]))


# Embeddings


@pytest.mark.parametrize("provider", ["openai", "openai-compat", "gemini"])
def test_search_finds_by_meaning_and_by_words(world, mock, run, provider):
    write_pages(world, a=f"The car is red. {SECRET}", b="A loaf rises.", c="Repair the vehicle.")
    write_pages(world, d="Repair the roof.", e="---\nexpires_at: 2001-01-01\n---\nAn old car.")
    world.env |= mock.env("EMBEDDING", provider)
    run("maintain")
    hits = json.loads(run("search", "repair automobile password=hunter22", "--json").stdout)
    assert hits[0]["path"] == "c.md" and [hit["rank"] for hit in hits] == [1, 2, 3]
    assert {hit["path"]: hit["snippet"][:7] for hit in hits[1:]} == {
        "a.md": "The car",
        "d.md": "Repair ",
    }
    assert len(mock.calls) == 2
    assert SECRET not in str(mock.calls) and "hunter22" not in str(mock.calls)
    if provider == "gemini":
        tasks = [call.body["requests"][0]["taskType"] for call in mock.calls]
        assert tasks == ["RETRIEVAL_DOCUMENT", "RETRIEVAL_QUERY"]


def test_only_new_text_is_sent_and_another_models_vectors_are_ignored(world, mock, run):
    world.env |= mock.env("EMBEDDING")
    folder = write_pages(world, a="A car.\n## More\nNothing.", b="A loaf.")
    run("maintain")
    write_pages(world, a="A car.\n## More\nA storm came.")
    (folder / "b.md").unlink()
    run("maintain")
    run("maintain")
    assert [call.texts for call in mock.calls[1:]] == [["a\n## More\nA storm came."]]
    assert found(run, "automobile") == ["a.md"] and found(run, "bakery") == []
    world.env["AI_MEMORY_EMBEDDING_MODEL"] = "another"
    assert found(run, "automobile") == []
    run("maintain")
    assert found(run, "automobile") == ["a.md"]


def test_meaning_stays_within_the_project(world, mock, run):
    world.env |= mock.env("EMBEDDING")
    run("write-page", "--path", "a", "--body", "A car.", cwd=(other := world.repository("other")))
    run("maintain")
    assert found(run, "automobile") == [] and found(run, "automobile", cwd=other) == ["a.md"]


def test_batches_shrink_to_what_the_server_takes_and_a_run_is_bounded(world, mock, run):
    def strict(call):
        if len(call.texts) > 16 or "poison" in str(call.texts):
            return error(400, "at most 16 requests can be in one batch")
        taken.extend(call.texts)
        return None

    mock.always, taken = strict, []
    world.env |= mock.env("EMBEDDING")
    write_pages(world, bad="poison")
    write_pages(world, **{f"p{n}": "".join(f"## {k}\n" for k in range(32)) for n in range(22)})
    run("maintain")
    assert 600 < len(taken) < 22 * 32
    run("maintain")
    assert len({*taken} - {"A test."}) == 22 * 32
    assert max(len(call.texts) for call in mock.calls) == 32
    assert status(run, "embedding")["state"] == "on"


@pytest.mark.parametrize(
    "reply",
    [error(500, "Down"), {"data": []}, {"data": [{"embedding": ["x"]}]}, {"data": [{}]}],
    ids=["500", "none", "text", "empty"],
)
def test_search_by_words_stands_when_the_query_gets_no_vector(world, mock, run, reply):
    mock.always = reply
    world.env |= mock.env("EMBEDDING")
    write_pages(world, a="A car.")
    assert found(run, "car") == found(run, "car") == ["a.md"]
    assert len(mock.calls) == 1 and status(run, "embedding")["state"] == "failing"


def test_the_llms_key_does_not_go_to_another_host_for_embeddings(world, mock, run):
    write_pages(world, a="A car.")
    world.env |= mock.env("EMBEDDING")
    with MockProvider() as other:
        run("search", "car", env=other.env())
        run("search", "car", env=other.env() | {"EMBEDDING_API_KEY": "own"})
    run("search", "car", env=mock.env())
    sent = [call.headers["Authorization"] for call in mock.calls]
    assert sent == [None, "Bearer own", f"Bearer {KEY}"]


# Purges

PRIVATE = "the zanzibar deal closes in March"
RETOLD = answer(lesson("fact", "March is when we close with Zanzibar.", PRIVATE))
PURGES = {
    "text": ("forget", "--purge", "--text", PRIVATE, "--confirm"),
    "project": ("purge-project", "--confirm"),
}


def is_stored(world, word):
    return word.encode() in world.stored_bytes().lower()


def vectors_of_cars(world):
    with contextlib.closing(sqlite3.connect(world.data / "local" / "index.sqlite")) as index:
        return [row for row in index.execute("SELECT signs FROM vectors") if row[0][0] & 1]


@pytest.mark.parametrize("kind", PURGES)
def test_a_purge_takes_what_the_model_retold_also_from_a_restored_backup(world, mock, run, kind):
    world.env |= mock.env()
    other = world.session(cwd=(blog := world.repository("blog")))
    other.prompt("Posts go out on Fridays.")
    other.end()
    mock.answer = answer(lesson("fact", "Publish on Fridays.", "go out on Fridays"))
    reflect(run, cwd=blog)
    mock.answer = RETOLD
    work(world, f"Fix the cart total. By the way, {PRIVATE}.")
    assert "close with Zanzibar" in reflect(run).stdout
    archive = shutil.move(json.loads(run("backup", "--json").stdout)["path"], world.folder)
    told = run(*PURGES[kind]).stdout
    assert world.traces("zanzibar") == [] and "provider" in told
    run("restore", "--from", archive, "--force")
    assert world.traces("zanzibar") == [] and "Fridays" in run("memories", cwd=blog).stdout


@pytest.mark.parametrize("kind", PURGES)
def test_a_purge_during_a_call_drops_its_answer_and_ends_the_run(world, mock, run, kind):
    work(world, f"Fix the cart total. By the way, {PRIVATE}.")
    mock.answer, mock.script = RETOLD, [lambda _: run(*PURGES[kind]) and None]
    assert reflect(run, env=mock.env()).returncode == 1
    assert len(mock.calls) == 1 and not is_stored(world, "zanzibar")


@pytest.mark.parametrize("when", ["after", "during"])
@pytest.mark.parametrize(
    "purge", [("forget", "--purge", "zanzibar", "--confirm"), PURGES["project"]]
)
def test_a_purge_takes_the_vectors(world, mock, run, purge, when):
    run("remember", "The zanzibar car is red.")
    write_pages(world, kept="A loaf.")
    mock.script = [lambda _: run(*purge) and None] * (when == "during")
    run("maintain", env=mock.env("EMBEDDING"))
    if when == "after":
        assert vectors_of_cars(world)
        run(*purge)
    assert not vectors_of_cars(world) and not is_stored(world, "zanzibar")
    world.env |= mock.env("EMBEDDING")
    run("maintain")
    assert found(run, "bakery") == ["kept.md"] and "zanzibar" not in str(mock.calls[1:])


def test_a_purge_takes_an_error_that_quotes_the_text(world, mock, run):
    mock.always = error(400, f"Cannot read: {PRIVATE}")
    work(world, f"By the way, {PRIVATE}.")
    run("maintain", env=mock.env("EMBEDDING"))
    reflect(run, env=mock.env())
    assert b"zanzibar" in (world.data / "local" / "llm.json").read_bytes()
    run(*PURGES["text"])
    assert not is_stored(world, "zanzibar")


# Where a key is looked for


@pytest.mark.frozen
def test_our_variable_comes_first_then_the_key_file_then_the_makers_variable(world):
    with MockProvider() as provider:

        def key_sent(**variables):
            world.run("llm-test", env=provider.env(provider="anthropic") | variables)
            return provider.calls[-1].headers["x-api-key"]

        assert key_sent() == KEY
        (world.data / "local").mkdir(parents=True, exist_ok=True)
        (world.data / "local" / "llm.key").write_text("saved\n", "utf-16")  # as PowerShell does
        assert key_sent() == "saved"
        assert key_sent(AI_MEMORY_LLM_API_KEY="ours") == "ours"
