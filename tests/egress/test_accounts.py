import base64

import pytest

from egress.inspect.mitm.values import wanted, with_values
from egress.protocols.fields import fields
from egress.rules.accounts import Account, issuer
from egress.rules.strangers import foreign_credential, foreign_field

ACCOUNTS = {
    0: Account("key", (), "key_stand_in"),
    1: Account("sign-in", (), "token_stand_in", "authorization", sets="authorization"),
    2: Account("guard", (), exclusive=True, required=True, known=("public",)),
    3: Account("issuer", (), paths=("/token",), issues=True),
}
OWN = "X-Api-Key: key_stand_in"


def headers(*lines):
    return [tuple(line.encode().split(b": ", 1)) for line in lines]


def objection(line, *lines, accounts=ACCOUNTS):
    return foreign_credential(accounts, *line.split(), headers(*lines))


@pytest.mark.parametrize(
    "request_",
    [
        ("GET /?beta=true&pageToken=a",),
        ("POST /token",),
        ("POST /", OWN, "Idempotency-Key: a", "Sec-WebSocket-Key: a", "Cookie: __cf_bm=a; _cfuvid=b"),
        ("POST /", "Authorization: bearer eyJh.eyJi.token_stand_in"),
        ("POST /", "Authorization: Bearer public"),
    ],
)
def test_the_users_own_requests_pass(request_):
    assert objection(*request_) == ""


@pytest.mark.parametrize(
    "request_",
    [
        ("POST /",),
        ("GET /", "Content-Length: 9"),
        ("GET /", "Upgrade: WebSocket"),
        ("GET /token?refresh_token=theirs",),
        ("PUT /token", "Authorization: Bearer "),
        ("POST /", "Other-Auth: key_stand_in"),
        ("GET /", "x-api-key: theirs"),
        ("POST /", OWN, "X-Api-Key: theirs"),
        ("POST /", OWN, "X_Goog_Api_Key: theirs"),
        ("POST /", OWN, "Authorization: Basic dGhlaXJzOg=="),
        ("POST /", "X-Api-Key: theirs, key_stand_in"),
        ("POST /", "Authorization: Bearer theirs token_stand_in"),
        ("POST /", OWN, "Cookie: __cf_bm=a; session=theirs"),
        ("GET /", OWN, "Sec-WebSocket-Protocol: realtime, openai-insecure-api-key.theirs"),
        *((f"POST /?a=b&{name}=theirs", OWN) for name in ("key", "%6Bey", "$key", "access_token", "apiKey")),
    ],
)
def test_a_strangers_credential_is_found_and_not_quoted(request_):
    assert objection(*request_) and "theirs" not in objection(*request_)
    assert objection(*request_, accounts={0: ACCOUNTS[0]}) == ""


def test_no_spelling_of_a_token_endpoint_gets_past_the_supervisor():
    paths = ("/token?a", "/token/", "/Token", "/%74oken", "//token", "/a/../token", "/token;a", "/tokeninfo")
    assert [issuer(ACCOUNTS, "POST", it) for it in paths] == [3] * 7 + [None]


def test_the_longest_prefix_sets_a_header_that_is_missing():
    accounts = dict(enumerate(Account("", (), paths=(it,), sets="authorization") for it in ("/a", "/a/b")))
    paths = ("/a/x", "/a/b/x?q", "/ab", "/a/../c", "/a%2Fb/x")
    assert [wanted(accounts, path, []) for path in paths] == [[0], [1], [], [], []]
    sent, undo = with_values(headers("Accept: x"), [(accounts[0], "Basic dummy-value")])
    assert sent == headers("Accept: x", "authorization: Basic dummy-value")
    assert [swap.outside for swap in undo] == [b"dummy-value"]


FORGE = {
    0: Account("guard", (), exclusive=True, required=True, forge=True, known=("passed",)),
    1: Account("registry", (), paths=("/api/v4/packages",), sets="authorization", replaces=True),
}


def basic(login):
    return "Authorization: Basic " + base64.b64encode(login.encode()).decode()


@pytest.mark.parametrize(
    "request_",
    [
        ("GET /api/v4/projects?page_token=a&key=b",),
        ("GET /a", basic("me:pinfold_stand_in_1")),
        ("POST /api/v4/snippets", "Private-Token: passed"),
        ("POST /api/v1/issues", basic("passed:x-oauth-basic")),
        ("POST /api/v4/packages/npm/-/audit", "Authorization: Bearer replaced"),
        ("POST /me/api.git/git-upload-pack",),
        ("POST /me/lib.git/git-upload-pack", basic("deploy:in-a-url")),
    ],
)
def test_at_a_forge_git_reading_and_the_users_own_token_pass(request_):
    assert objection(*request_, accounts=FORGE) == ""


@pytest.mark.parametrize(
    "request_",
    [
        ("POST /api/v4/snippets",),
        ("POST /api/v4/snippets", "Authorization: Bearer pinfold_stand_in_1"),
        *(("GET /api/v4/user", f"{name}: theirs") for name in ("Private-Token", "JOB-TOKEN", "Deploy-Token")),
        *((f"GET /api/v4/user?{name}=theirs",) for name in ("private_token", "job_token", "token")),
        ("GET /", "Cookie: _gitlab_session=theirs"),
        ("POST /api/v1/issues", basic("passed:theirs")),
        ("POST /me/app.git/git-upload-pack", "Private-Token: theirs"),
        ("POST /api/v4/projects/1/repository/files/git-upload-pack", "Authorization: Bearer theirs"),
        ("POST /2.0/repositories/a/b/src/git-upload-pack", basic("a:theirs")),
    ],
)
def test_at_a_forge_a_strangers_credential_is_found(request_):
    assert objection(*request_, accounts=FORGE)


JSON, FORM, PARTS = "application/json", "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"


def part(header):
    return f"--x\r\n{header}\r\n\r\ntheirs\r\n--x--\r\n".encode()


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (JSON, b'{"model": "a", "api_key": "theirs"}'),
        (JSON, b'{"Access\\u0054oken": "theirs", "accessToken": ""} trailing'),
        ("text/plain", b'\xef\xbb\xbf {"private_token": "theirs"}'),
        (JSON, '{"refresh_token": "theirs"}'.encode("utf-16")),
        (FORM, b"a=b&%6Bey=theirs"),
        ("", b"a=b;token[]=theirs"),
        (FORM, b"grant_type=jwt-bearer&assertion=theirs"),
        (PARTS, part('Content-Disposition: form-data; name="access_token"')),
        (PARTS, part("content-disposition: form-data;\r\n name*=utf-8''job%5Ftoken")),
        (PARTS, part('X-Content-Disposition: form-data name="token"')),
        (PARTS, part("Content-ID: private_token")),
    ],
)
def test_a_strangers_credential_in_a_body_is_found(kind, body):
    assert "field that is not yours" in foreign_field(ACCOUNTS, fields(kind, body))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (
            JSON,
            b'{"max_tokens": 1, "prompt_cache_key": "a", "key": "a", "input": [{"api_key": "in a file"}]}',
        ),
        (JSON, b'{"token": "eyJh.eyJi.token_stand_in", "password": ["1.0.0"]}\n{"next": "line"}'),
        (FORM, b"access_token=key_stand_in&text=token%3Da"),
        (PARTS, part('Content-Disposition: form-data; name="file"; filename="token"')),
        ("text/plain", b"token=a"),
    ],
)
def test_a_body_that_only_mentions_one_passes(kind, body):
    assert foreign_field(ACCOUNTS, fields(kind, body)) == ""


@pytest.mark.parametrize(("kind", "body"), [(JSON, b"{/**/'api_key': 1}"), ("multipart/mixed", b"")])
def test_a_body_that_a_server_could_read_otherwise_is_refused(kind, body):
    with pytest.raises(ValueError):
        list(fields(kind, body))
