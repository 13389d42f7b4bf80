"""Secrets as people paste them, and `redact` for those that are stored already. All are made up."""

import random
import string

import pytest

from tests.support.harness import snapshot
from tests.support.remembering import page_of, remember
from tests.support.tasks import leave

VALUE = "vT2mQx7LnR8sWz1Y"
LONG = "wJa7rXUtnF3MI/K7MDeNG/bPxRf9CY" + VALUE[:10]
FORMS = {
    "a bracket": f"DB_PASSWORD=Kp(9{VALUE}",
    "a square bracket": f"APP_SECRET=aB[4{VALUE}",
    "API_KEY first": f"API_KEY_OPENAI={VALUE}",
    "PASSWORD first": f"PASSWORD_DB={VALUE}",
    "SECRET_KEY first": f"SECRET_KEY_DJANGO={VALUE}",
    "PAT": f"GITHUB_PAT={VALUE}",
    "Korean": f"비밀번호: {VALUE}",
    "German": f"Passwort: {VALUE}",
    "aws configure": f"AWS Secret Access Key [None]: {LONG}",
    "AWS's CSV": f"Access key ID,Secret access key\n{'AKIA'}ZQ7XW2KVZQ7XW2KV,{LONG}",
    "prose": f"here is the api key {VALUE}",
    "letters only": "my password is plumtreeharbour",
    "the next line": f"Password:\n{VALUE}",
    "wrapped": f"token: {'ghp'}_Zq7Xw2Kv9Jm4Zq7Xw2Kv\n{VALUE}",
    "Kubernetes": f"apiVersion: v1\nkind: Secret\ndata:\n  db: {VALUE}",
    "a table": f"| service | password |\n| --- | --- |\n| db | {VALUE} |",
    "gh": f"echo {VALUE} | gh secret set DEPLOY",
    "vercel": f"echo {VALUE} | vercel env add STRIPE production",
    "secretsmanager": f"aws secretsmanager create-secret --name db --secret-string {VALUE}",
}
ORDINARY = [
    "git switch feature/sk-1234-fix-the-login-page",
    "Unexpected token: EOF",
    "auth: oauth2",
    "CACHE_KEY=user_profile",
    "the token is base64 encoded",
    "if let token = playbackObserverToken",
    "Add a <private> tag to the schema. Never touch billing.",
]


@pytest.mark.parametrize("form", FORMS)
def test_no_eight_characters_of_it_are_stored(world, form):
    world.session().prompt(f"Deploy with this.\n{FORMS[form]}")
    stored = world.stored_bytes()
    assert b"Deploy with this." in stored
    assert VALUE[:8].encode() not in stored and b"plumtree" not in stored


def test_of_passwords_with_punctuation_under_one_in_a_hundred_leave_eight_characters(world):
    chance, letters = random.Random(1), string.ascii_letters + string.digits + string.punctuation
    passwords = ["".join(chance.choices(letters, k=16)) for _ in range(400)]
    session = world.session()
    for start in range(0, 400, 50):
        session.prompt("\n".join(f"DB_PASSWORD={p}" for p in passwords[start : start + 50]))
    stored = "\n".join(world.texts("prompt"))
    left = [p for p in passwords if any(p[n : n + 8] in stored for n in range(9))]
    assert "DB_PASSWORD" in stored and len(left) < 4, left


def test_what_only_resembles_one_stays_as_written(world):
    session = world.session()
    for text in ORDINARY:
        session.prompt(text)
    assert world.texts("prompt") == ORDINARY


def test_redact_cleans_what_an_older_redactor_let_through_and_a_dry_run_changes_nothing(world):
    harmless, secret = f"SHOP_VERSION_NAME={'x' * len(VALUE)}", f"SECRET_KEY_DJANGO={VALUE}"
    leave(world, f"Deploy with {harmless} today")
    memory = page_of(world, remember(world, f"Staging is reached with {harmless} from the office."))
    world.run("maintain")
    for file in (*world.data.glob("journal/**/*.jsonl"), *world.data.glob("pages/**/*.md")):
        file.write_bytes(file.read_bytes().replace(harmless.encode(), secret.encode()))
    world.run("reindex")
    before = snapshot(world.data)
    told = world.run("redact", "--dry-run").stdout
    assert memory.name in told and "ledger.jsonl" in told and VALUE not in told
    assert snapshot(world.data) == before
    world.run("redact", "--confirm")
    assert VALUE[:8].lower().encode() not in world.stored_bytes().lower()
    assert world.json("redact", "--dry-run")["files"] == {}
    handoff = world.handoff()
    assert "Deploy with SECRET_KEY_DJANGO=" in handoff and "from the office" in handoff
