"""Secrets never reach the disk, and what only resembles one is left alone.

Every secret here is made up, and put together from parts so that scanners pass over this file.
"""

import json
import random
import string

import pytest

from ai_memory import SECRET_CONTEXTS, TOKEN_SHAPES, scrub
from tests.support.transcript_builders import BUILDERS, Claude

MIXED = "Zq7Xw2Kv9Jm4" * 4
UPPER = "ZQ7XW2KV" * 6
HEX = "9f3c7a1e" * 8
PASSWORD = "Zq7" + "hunter"
# Every secret below holds one of these. The hexadecimal one is too long to turn up in a random id.
MARKS = ("Zq7", "ZQ7", "9f3c7a1e", "Kv9Jm4", "plumtree", "qplm tree")
LIMIT = 16 * 1024
UNKNOWN_COMMIT = "4be1d0c2a97f35e6b8d41c07f92a6e53d8b0c714"

TOKENS = {
    "sk-": "ant-api03-" + MIXED,
    "sk_": "live_" + MIXED,
    "rk_": "test_" + MIXED,
    "whsec_": MIXED,
    "gh": "p_" + MIXED[:36],
    "github_pat_": "11AB_" + MIXED,
    "gl": "pat-" + MIXED[:20],
    "AKIA": UPPER[:16],
    "ASIA": UPPER[:16],
    "AIza": MIXED[:35],
    "ya29.": "a0-" + MIXED,
    "GOCSPX-": MIXED[:28],
    "xox": "b-1234567890-" + MIXED[:24],
    "xapp-": "1-A01-" + MIXED,
    "hooks.slack.com/": "services/T01/B01/" + MIXED[:24],
    "discord.com/api/webhooks/": "1234567890/" + MIXED,
    "eyJ": f"hbGciOiJIUzI1NiJ9.{MIXED}.{MIXED}",
    "npm_": MIXED[:36],
    "pypi-": "AgEIcHlwaS5vcmc" + MIXED,
    "hf_": MIXED[:34],
    "gsk_": MIXED,
    "xai-": MIXED,
    "pplx-": MIXED,
    "r8_": MIXED[:37],
    "SG.": f"{MIXED[:22]}.{MIXED[:43]}",
    "shp": "at_" + HEX[:32],
    "do": "p_v1_" + HEX,
    "dckr_pat_": MIXED[:27],
    "hvs.": MIXED,
    "lin_api_": MIXED[:40],
    "ntn_": MIXED[:46],
    "sbp_": HEX[:40],
    "sb_secret_": MIXED[:31],
    "dapi": HEX[:32],
    "ATATT": "3xFf" + MIXED + "=A1",
    "AGE-SECRET-KEY-": "1" + UPPER,
}
CONTEXTS = {
    "setter": 'source.setPassword("plumtreeharbour");',
    "third argument": 'getConnection("jdbc:mysql://db.example/shop", "ann", "plumtreeharbour");',
    "several words": 'The passphrase for the backup is "old plumtree by the harbour".',
    "url password": f"postgres://app:{PASSWORD}@db.example/shop",
    "url token": f"https://{MIXED}@git.example/shop.git",
    "url query": f"https://files.example/a?v=1&sig={MIXED}",
    "authorization": f"Authorization: Basic {MIXED}==",
    "bearer": f"send it as Bearer {MIXED}",
    "cookie": f"Cookie: theme=dark; sid={MIXED}",
    "flag": f"deploy --db-password {PASSWORD} --force",
    "curl user": f"curl -u admin:{PASSWORD} https://shop.example",
    "short flag": f"mysql -u root -p{PASSWORD} shop",
    "element": f"<password>{PASSWORD}</password>",
    "name and value": f'{{"name": "DB_PASSWORD", "value": "{PASSWORD}"}}',
    "name then value": f"ENV API_TOKEN {MIXED}",
    "two arguments": f"define('DB_PASSWORD', '{PASSWORD}');",
    "setting command": f"ENV API_KEY {PASSWORD}",
    "next line": f'{{"password":\n    "{PASSWORD}"}}',
    "connection string": f"app:{PASSWORD}@tcp(db:3306)/shop",
    "bot url": f"https://chat.example/bot123456789:{MIXED[:35]}/send",
    "sqlcmd": f"sqlcmd -U sa -P {PASSWORD}",
    "piped": f"echo {PASSWORD} | docker login -u me --password-stdin",
    "secret body": f"gh secret set DEPLOY --body {PASSWORD}",
    "login pair": f'get(url, auth=("bob", "{PASSWORD}"))',
    "key data": f"client-key-data: {MIXED}",
    "cookie flag": f"curl -b sid={MIXED} https://shop.example",
    "literal": f"kubectl create secret generic db --from-literal=url={PASSWORD}",
    "netrc": f"machine git.example login ann password {PASSWORD}",
    "htpasswd": f"htpasswd -cb users ann {PASSWORD}",
    "sql": f"CREATE USER app IDENTIFIED BY '{PASSWORD}';",
    "sentence": f"the password for staging is {PASSWORD}",
}
# These are known by where their line begins or ends, so no test puts words beside them.
WHOLE_LINES = {
    "phrase": "the passphrase is plumtree harbour lantern otter",
    "code": "the recovery code is zq7k4-a3fd1",
    "seed phrase": "wallet: plumtree otter lamp river stone cloud maple tiger piano lemon fox oak",
    "app password": "the app password is qplm tree xbar wour",
    "pgpass": f"db.example:5432:shop:app:{PASSWORD}",
    "own password": "my password is plumtreeharbour",
    "directive": "requirepass plumtreeharbour",
    "default": 'variable "db_pass" { default = "plumtreeharbour" }',
    "list": "api_keys:\n  - 5f2c9a71e0b34d68a1c7",
}
FORMS = [
    f"password={PASSWORD}",
    f"headers.set('X-Api-Key', '{PASSWORD}')",
    f'os.environ.setdefault("SECRET_KEY", "{PASSWORD}")',
    f"npm config set //registry.example/:_authToken {PASSWORD}",
    *(f"{name}={PASSWORD}" for name in ("DB_PASSWORD_PRODUCTION", "API_KEYS", "DB_PW")),
    json.dumps({"secretString": PASSWORD}),
    f'const API_KEY: &str = "{PASSWORD}";',
    f'password = b"{PASSWORD}"',
    f'password = """{PASSWORD}"""',
    f'process.env.DB_PASSWORD || "{PASSWORD}"',
    f'Authorization: Bearer "{PASSWORD}"',
    f"jdbc:oracle:thin:scott/{PASSWORD}@db",
    f"echo '{PASSWORD}' | sudo -S ls",
    f"COSMOS_PRIMARY_KEY={PASSWORD}",
    f"setx GITHUB_TOKEN {PASSWORD}",
    f"export DB_PASSWORD='two words {PASSWORD}'",
    f"PGPASSWORD={PASSWORD} psql",
    f"MYSQL_PWD={PASSWORD}",
    f"DB_PASS={PASSWORD}",
    f"STRIPE_KEY={PASSWORD}",
    f"AWS_SECRET_ACCESS_KEY = {MIXED[:20]}/{MIXED[:19]}",
    f"SECRET_KEY_BASE={HEX}",
    f'$env:API_TOKEN = "{PASSWORD}"',
    f'const apiKey = "{PASSWORD}";',
    f'password: str = "{PASSWORD}"',
    f'os.environ["API_KEY"] = "{PASSWORD}"',
    f'token := "{PASSWORD}"',
    f"'password' => '{PASSWORD}',",
    f"  client_secret: {PASSWORD}",
    f"password: |\n  {PASSWORD}",
    f"**Password:** {PASSWORD}",
    f"**Password**: `{PASSWORD}`",
    f"Server=db;User Id=sa;Password={PASSWORD};",
    f"AccountName=shop;AccountKey={MIXED}==",
    f"//registry.example/:_authToken={PASSWORD}",
    f"machine git.example login me password {PASSWORD}",
    f"ALTER USER app WITH PASSWORD '{PASSWORD}';",
    f"aws configure set aws_secret_access_key {MIXED[:40]}",
    f"deploy --token={PASSWORD}",
    f"docker login -u me -p {PASSWORD}",
    f"redis-cli -a {PASSWORD} ping",
    f"X-Api-Key: {PASSWORD}",
    f"curl -H 'PRIVATE-TOKEN: {PASSWORD}'",
    f'curl -H "Authorization: token {HEX[:40]}"',
    f"Set-Cookie: sid={MIXED}; HttpOnly",
    json.dumps({"api_key": PASSWORD}),
    json.dumps({"password": f'a "quoted" {PASSWORD}'}),
    json.dumps({"password": f"$2{PASSWORD}"}),
    json.dumps({"auth": MIXED}),
    json.dumps({"Authorization": f"Bearer {PASSWORD}"}),
    json.dumps({"name": "Authorization", "value": f"Basic {MIXED}"}),
    json.dumps({"name": "Cookie", "value": f"sid={MIXED}"}),
    json.dumps(json.dumps({"accessToken": PASSWORD})),
    json.dumps("first line\n" + "gh" + TOKENS["gh"]),
    f"redis://:{PASSWORD}@cache:6379",
    f"mongodb+srv://app:p@ss/{PASSWORD}@db.example",
    f"https://me%40mail.example:{PASSWORD}@shop.example",
    f"https://shop.example/a?access_token={PASSWORD}&page=2",
    f"İSTANBUL İÇİN PASSWORD={PASSWORD}",
    f"パスワードは{PASSWORD}です",
    f"数据库密码：{PASSWORD}",
    "キーは" + "sk-" + TOKENS["sk-"] + "です",
    "gh" + "p_\x1b[1m" + MIXED[:36] + "\x1b[0m",
    f"I rotated the key, and the new one is {HEX[:32]}",
    f"ngrok config add-authtoken {MIXED[:24]}",
    f"ssh to db.example, user ann, pass {MIXED[:14]}",
    "log in with ann@example.com / plumtree165",
]
ORDINARY = [
    f"The key change came in with {UNKNOWN_COMMIT}, I think.",
    "Write to ann@example.com / bob@example.com, and let the user then pass arguments.",
    'Always call fetch with credentials: "include". Never upgrade "next-auth": "4.24.5".',
    "const token = response.data.accessToken;",
    "token: TokenKind",
    'PRIMARY_KEY = "id"',
    '"jsonwebtoken": "^9.0.2"',
    "docker run --name mongo -p 27017:27017 registry.example/auth:1.4.2",
    "Open the reset password src/pages/reset2.tsx file",
    '"Authorization": "Bearer "+token',
    'path.join("token", "v1/index.js")',
    "MAX_KEYS = 1000",
    "tests pass: 12/12, pass=3 fail=0, with the --token flag",
    'fields = ("password", "email")',
    'form.get("token", "")',
    "Then set password rotation to monthly.",
    'token:\n  "type": "string"',
    "Reset the password when the token expires, and keep the secret out of logs.",
    "auth: uses Cognito for every route",
    "The password is required, and the token is optional.",
    "Use bearer authentication for the API.",
    "Store the password in bcrypt form, and rotate the api key monthly.",
    "def login(user: str, password: str) -> Token:",
    "def check(token: Token, secret: SecretStr | None = None):",
    "password = request.form['password']",
    'token = os.environ["API_TOKEN"]',
    "const apiKey = process.env.API_KEY;",
    "connect(password=password, token=self.token)",
    "if password == other or token != expected:",
    "sorted(items, key=len)",
    "<li key={item.id}>",
    '{"key": "colour", "max_tokens": 4096, "password": null}',
    "API_TOKEN=${API_TOKEN} PASSWORD=$DB_PASSWORD",
    "token: ${{ secrets.DEPLOY_TOKEN }}",
    "Authorization: Bearer $TOKEN",
    "Authorization: Bearer <your token>",
    "--- PASS: TestCartTotal (0.01s)",
    "PASS: 12 FAIL: 0",
    "FAILED tests/test_auth.py::test_token - KeyError: 'token'",
    "src/auth/token.py:12:5: E501 line too long",
    "SyntaxError: Unexpected token: '}'",
    "error[E0433]: failed to resolve auth::token::Claims",
    "feat(auth): refresh the token before it expires",
    "PWD=/home/dev/shop bypass=1",
    "commit 4e1243bd22c66e76c2ba9eddc1f91394e57f9f83",
    "sha256:" + "0a1b2c3d" * 8,
    "id 123e4567-e89b-12d3-a456-426614174000",
    "git@git.example:team/shop.git ssh://git@git.example:2222/team/shop",
    "http://localhost:3000/users/@me and https://cdn.example/react@18.2.0/index.js",
    "task-management-dashboard-v2 and disk-usage-report-generator",
    "mkdir -p build && docker run -p 8080:80 -u 1000:1000 shop",
    "docker login --password-stdin registry.example",
    "-----BEGIN PUBLIC KEY-----\nMFkwEwYH\n-----END PUBLIC KEY-----",
    "パスワードは必須です。密码是必填项。",
]


def private_key(label="RSA PRIVATE KEY", newline="\n"):
    return newline.join(("-----BEGIN " + label + "-----", MIXED, MIXED, f"-----END {label}-----"))


SECRETS = [*map("".join, TOKENS.items()), *CONTEXTS.values(), *FORMS, private_key()]


def leaks(stored):
    stored = stored if isinstance(stored, str) else stored.decode("utf-8", "replace")
    return [line for line in stored.splitlines() if any(mark in line for mark in MARKS)]


def batches(size):
    return ["\n".join(SECRETS[start : start + size]) for start in range(0, len(SECRETS), size)]


def as_errors(text):
    """Output whose every line is worth keeping."""
    return "\n".join(
        line if line.endswith(("|", ":")) else f"{line} ERROR" for line in text.split("\n")
    )


def test_every_row_of_both_tables_has_an_example():
    assert TOKENS.keys() == TOKEN_SHAPES.keys()
    assert CONTEXTS.keys() | WHOLE_LINES.keys() == SECRET_CONTEXTS.keys()


@pytest.mark.parametrize("prefix", TOKENS)
def test_a_token_goes_whole_and_its_neighbours_stay(prefix):
    assert scrub(f"use ({prefix}{TOKENS[prefix]}) here", LIMIT) == "use ([REDACTED]) here"


@pytest.mark.parametrize("name", CONTEXTS | WHOLE_LINES)
def test_each_context_finds_its_own_example(name):
    example = (CONTEXTS | WHOLE_LINES)[name]
    assert SECRET_CONTEXTS[name][1].search(example.lower())
    assert not leaks(scrub(example, LIMIT))


@pytest.mark.parametrize("text", FORMS)
def test_a_secret_is_found_in_any_usual_form(text):
    kept = scrub(f"before\n{text}\nafter", LIMIT)
    assert not leaks(kept)
    assert kept.startswith("before\n") and kept.endswith("\nafter")


@pytest.mark.parametrize("text", ORDINARY)
def test_code_prose_hashes_and_ids_are_left_alone(text):
    assert scrub(text, LIMIT) == text


def test_a_key_on_a_line_below_its_sentence_goes():
    sentence = "Please use the following password to go on with the installation:\n\n"
    assert scrub(sentence + HEX[:32], LIMIT) == sentence + "[REDACTED]"


def test_a_url_keeps_all_but_its_password():
    assert scrub(CONTEXTS["url password"], LIMIT) == "postgres://app:[REDACTED]@db.example/shop"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\\n"], ids=repr)
@pytest.mark.parametrize("label", ["PRIVATE KEY", "OPENSSH PRIVATE KEY", "PGP PRIVATE KEY BLOCK"])
def test_a_private_key_goes_whole(label, newline):
    assert scrub(f"a {private_key(label, newline)} b", LIMIT) == "a [REDACTED] b"


def test_a_private_key_that_was_cut_short_goes_too():
    assert scrub("a " + private_key()[:70], LIMIT) == "a [REDACTED]"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a <private>x\ny</private>b<private>z</private>", "a b"),
        ("a <PRIVATE>x</Private>b", "a b"),
        ("a <private>x<private>y</private>z</private>b", "a b"),
        ("a <private>never closed", "a [the rest was marked private]"),
        ("a <pri\x1b[0mvate>x</private>b", "a b"),
        ("\x1b[1;31mred\x1b[0m \x1b[2K\x9b1mplain\x07\0", "red plain"),
        ("\x1b]0;a title\x07\x1b]8;;https://a.example\x1b\\link\x1b]8;;\x1b\\", "link"),
    ],
)
def test_private_text_and_terminal_escapes_are_dropped(text, kept):
    assert scrub(text, LIMIT) == kept


def test_a_secret_that_straddles_the_limit_leaves_no_part_behind():
    for secret in SECRETS:
        for limit in range(20, 24 + len(secret), 3):
            assert not leaks(scrub(f"{'x' * 19} {secret}\n{'y ' * 20}", limit)), secret


def test_a_secret_far_into_a_text_that_redaction_shortens_leaves_no_part_behind():
    token = "gh" + TOKENS["gh"]
    for length in range(8150, 8400, 3):
        assert not leaks(scrub(f"{'sk-' + 'a1' * (length // 2)} {token} {token} {token}", 200))


def test_random_secrets_in_random_surroundings_go_and_a_second_pass_changes_nothing():
    chance = random.Random(7)
    words = "fix the cart 合計 naïve İ 🛒 x=1 (see) a/b.py [1] 100% -v".split()
    forms = ["password={}", 'token: "{}"', "Bearer {}", "https://me:{}@a.example", "gh" + "p_{}"]
    for _ in range(1500):
        secret = "7" + "".join(chance.choices(string.ascii_letters + string.digits, k=30))
        parts = chance.choices(words, k=12)
        parts.insert(chance.randrange(12), chance.choice(forms).format(secret))
        text = chance.choice([" ", "\n", "\t", "\r\n"]).join(parts)
        kept = scrub(text, LIMIT)
        assert secret[:6] not in kept and secret[-6:] not in kept, text
        assert scrub(kept, LIMIT) == kept, text
        assert secret[:6] not in scrub(text, chance.randrange(4, len(text))), text


# On disk, through the frozen program, whose patterns are compiled when it is built


def test_the_frozen_program_redacts_exactly_as_the_module_does(world):
    """But for a hash that no commit there has. The secrets come last, as they are remembered."""
    session, texts = world.session(), ["\n".join(ORDINARY), "\n".join(SECRETS)]
    for text in texts:
        session.prompt(text)
    kept = [scrub(text, LIMIT).replace(UNKNOWN_COMMIT, "[REDACTED]") for text in texts]
    assert "\n".join(world.texts("prompt")).split("\n") == "\n".join(kept).split("\n")


def test_no_secret_in_a_prompt_or_a_reply_reaches_the_disk(world):
    session, text = world.session(), "\n".join(SECRETS)
    session.prompt(text)
    session.reply(text)
    session.send("post-compaction", compact_summary=text)
    assert len(world.events("prompt", "reply", "summary")) == 3
    assert not leaks(world.handoff())
    assert not leaks(world.stored_bytes())


def test_no_secret_in_a_command_or_its_output_reaches_the_disk(world):
    session = world.session()
    for batch in batches(5):
        session.shell(f"deploy {batch}", as_errors(batch), status=1)
    assert all("[REDACTED]" in event["output"] for event in world.events("command"))
    assert not leaks(world.stored_bytes())


def test_no_secret_in_any_other_field_reaches_the_disk_or_a_file_name(world):
    token = "do" + TOKENS["do"]
    origin = f"https://me:{PASSWORD}@git.example/shop.git?token={PASSWORD}"
    session = world.session(cwd=world.repository("other", origin, token), session_id=token)
    session.start(source=token)
    session.edit(f"{token}.py")
    session.plan({token: token})
    session.tool("TaskUpdate", taskId=token, subject=token)
    session.tool(token, path=token)
    session.tool("AskUserQuestion", {"answers": {token: token}})
    session.send("stop-failure", error=token)
    world.run("hook", stdin=token.encode())
    assert len(world.events("edit", "plan", "task", "answer", "stop")) == 5
    assert not leaks(world.stored_bytes())
    assert not leaks("\n".join(path.name for path in world.data.rglob("*")))


@pytest.mark.parametrize("builder", BUILDERS)
def test_no_secret_in_a_transcript_reaches_the_disk(world, builder):
    log = builder(world)
    for batch in batches(5):
        log.prompt(batch)
        log.reply(batch)
        log.shell(f"deploy {batch}", as_errors(batch), status=1)
    log.read()
    assert len(world.events("prompt", "reply", "command")) == 3 * len(batches(5))
    assert not leaks(world.stored_bytes())


def test_what_is_remembered_between_two_reads_of_a_transcript_is_redacted(world):
    log = Claude(world)
    log.queue("enqueue", FORMS[0])
    log.line("ai-title", aiTitle=FORMS[0])
    log.call("Bash", command=f"deploy {FORMS[0]}")
    log.read()
    assert world.texts("call") == ["deploy password=[REDACTED]"]
    assert not leaks(world.stored_bytes())


def test_long_output_is_redacted_before_it_is_shortened(world):
    session = world.session()
    key = private_key().replace(MIXED, f"ERROR {MIXED}\n" * 400)
    session.shell("deploy", key, status=1)
    session.shell("deploy", f"ERROR {'x' * 180} {'gh' + TOKENS['gh']}", status=1)
    session.shell("deploy", f"{'x' * 30_000} password: {PASSWORD} {'y' * 11_985}", status=1)
    assert len(world.events("command")) == 3
    assert not leaks(world.stored_bytes())


def test_private_text_and_escapes_never_reach_the_disk(world):
    text = f"\x1b[31mERROR\x1b[0m shown <private>\nERROR {PASSWORD}\n</private>"
    session = world.session()
    session.prompt(text)
    session.shell(f"deploy {text}", text, status=1)
    session.reply(text)
    session.prompt(f"<private>{PASSWORD}</private>")
    assert [text.strip() for text in world.texts("prompt", "reply")] == ["ERROR shown"] * 2
    assert not leaks(world.stored_bytes())
    assert b"u001b" not in world.stored_bytes()


def test_trimming_a_text_does_not_lay_its_private_part_bare(world):
    session = world.session()
    session.prompt(f"<private>an example:\n## My request for Codex:\n{PASSWORD}</private> Fix it.")
    session.reply(f"```\n<private>{'x' * 400}\n```\n{PASSWORD}</private> Done.")
    session.shell(f"deploy <<EOF\n<private>\nEOF\n{PASSWORD}</private>")
    session.send("post-compaction", compact_summary=f"<private><summary>{PASSWORD}</private>")
    assert world.events("command")
    assert not leaks(world.stored_bytes())


def test_a_text_that_only_names_the_private_tag_is_kept():
    text = "Wrap text in `<private>` to hide it. Never change the schema."
    assert scrub(text, LIMIT) == text
    assert PASSWORD not in scrub(f"`<private>` {PASSWORD} `</private>`", LIMIT)
