"""Masked copies keep every setting, lose every credential, and can be read by their tools."""

import base64
import configparser
import json
import netrc
import re
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from pinfold.home.masking import FORMATS, LARGEST_FILE, Flaw, Unreadable, mask_file, mask_variable
from tests.pinfold.home.samples import RANDOM, SAMPLES

STAND_IN = r"pinfold_stand_in_[0-9a-f]{32}"


def b64(text):
    return base64.b64encode(text.encode()).decode()


def plain(text):
    return re.sub(STAND_IN, "X", text)


def masked(format_name, text, **options):
    result = mask_file(format_name, text.encode(), salt="test", **options)
    assert not isinstance(result, Unreadable), result
    return result


def copy_of(format_name, text, **options):
    return plain(masked(format_name, text, **options).content.decode())


def ties(result):
    return [(credential.value, credential.place) for credential in result.credentials]


@pytest.mark.parametrize("sample", SAMPLES)
def test_settings_stay_and_credentials_go(sample):
    format_name, text, expected, credentials = SAMPLES[sample]
    result = masked(format_name, text)
    assert plain(result.content.decode()) == expected
    assert ties(result) == credentials
    assert len({credential.stand_in for credential in result.credentials}) == len(credentials)
    assert "hush" not in repr(result)
    for saved in ("\ufeff" + text, text.replace("\n", "\r\n"), text.rstrip("\n")):
        again = masked(format_name, saved)
        assert (again.content.rstrip(), again.credentials) == (result.content.rstrip(), result.credentials)


def test_every_format_has_a_sample():
    assert {sample[0] for sample in SAMPLES.values()} == set(FORMATS)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("PGPASSWORD", "123456", "X"),
        ("PASSWORD", "$uperman", "X"),
        ("PASSWORD", "/a/b", "X"),
        ("SECRET_KEY_BASE", "hush", "X"),
        ("VAULT_SECRET_ID", "hush", "X"),
        ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}/{RANDOM}", "X"),
        ("POETRY_PYPI_TOKEN_CORP", "hush", "X"),
        ("ANYTHING", RANDOM, "X"),
        ("ANYTHING", "0a" * 16, "X"),
        ("BUILD_ID", f"ghp_{RANDOM}", "ghp_X"),
        ("ANTHROPIC_API_KEY", "sk-ant-api03-hush", "sk-ant-api03-X"),
        ("PIP_INDEX_URL", f"https://{RANDOM}@p.test/simple", "https://X@p.test/simple"),
        ("PIP_INDEX_URL", "https://me@corp.test:hush@p.test/@a", "https://me@corp.test:X@p.test/@a"),
        ("UV_INDEX", "a=https://u:hu/sh@a.test b=https://b.test", "a=https://u:X@a.test b=https://b.test"),
        ("REDIS_URL", "redis://:hu@sh#@r.test:6379/0", "redis://:X@r.test:6379/0"),
        (
            "MONGO",
            "mongodb://u:hush@a:1,b:2/db?authSource=admin",
            "mongodb://u:X@a:1,b:2/db?authSource=admin",
        ),
        ("GOPROXY", "https://a.test,https://u:hush@b.test", "https://a.test,https://u:X@b.test"),
        ("GOPROXY", "https://a.test:1|https://u:hush@b.test", "https://a.test:1|https://u:X@b.test"),
        ("CONFIG", '{"max_tokens":5,"auth":{"token":"hush"}}', '{"max_tokens":5,"auth":{"token":"X"}}'),
        ("PIP_PROXY", '"me:hush@proxy.test"', '"me:X@proxy.test"'),
        ("pnpm_config__auth", '{"@":{"authToken":"hush"}}', '{"@":{"authToken":"X"}}'),
        ("DB_PASSWORD_DEV", "123456", "X"),
        ("DSN", "u:hush@tcp(db:3306)/app", "u:X@tcp(db:3306)/app"),
        ("DB", "Server=s;Password=hush;Pooling=true", "Server=s;Password=X;Pooling=true"),
        ("DB", "Server=s;Password=hu sh;Pooling=true", "Server=s;Password=X;Pooling=true"),
        ("DB", "jdbc:mysql://h/db?user=a&password=hush&ssl=1", "jdbc:mysql://h/db?user=a&password=X&ssl=1"),
        ("WEBHOOK_URL", f"https://h.test/T0/{RANDOM}", "https://h.test/T0/X"),
        ("HEADERS", "X-Team: a\nX-Api-Key: hush", "X-Team: a\nX-Api-Key: X"),
        ("CHECK", "curl -u me:hush https://h.test", "curl -u me:X https://h.test"),
    ],
)
def test_a_variable_is_masked(name, value, expected):
    assert plain(mask_variable(name, value, salt="").value) == expected


@pytest.mark.parametrize(
    "setting",
    [
        "MAX_THINKING_TOKENS=8000",
        "TOKEN_LIFETIME=15m",
        "NEXTAUTH_URL=http://localhost:3000",
        "AUTHOR=someone",
        "PASSWORD_MIN_LENGTH=12",
        "CONTACT=mailto:me@corp.test",
        "PACKAGE=npm:left-pad@1.3.0",
        "GIT_ASKPASS=helper",
        "GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json",
        "SSH_KEY=~/.ssh/id_ed25519",
        "MODEL_A=claude-sonnet-4-5-20250929",
        "CARGO_BUILD_TARGET=x86_64-unknown-linux-gnu",
        "TENANT=3f2b8c1e-9a4d-4e7b-8c2a-1d5e6f7a8b9c",
        "GIT_SHA=0123456789abcdef0123456789abcdef01234567",
        "npm_config_registry=https://npm.test:4873/@scope/",
        "REMOTE=ssh://git@f.test:22/a/b.git@v1",
        "SOURCE_A=https://f.test/a/b/archive/0123456789abcdef0123456789abcdef01234567",
        "UV_KEYRING_PROVIDER=subprocess",
        "RULE=Bash(export TOKEN=*)",
        "HEADER=Authorization: Bearer ${TOKEN}",
    ],
)
def test_a_setting_is_no_credential(setting):
    name, _, value = setting.partition("=")
    assert mask_variable(name, value, salt="") == (value, ())


@pytest.mark.parametrize(
    ("name", "lead", "user"),
    [
        ("npm_config__auth", "", "me:"),
        ("npm_config_//n.test/:_password", "", ""),
        ("YARN_NPM_AUTH_IDENT", "", "me:"),
        ("GIT_CONFIG_VALUE_0", "AUTHORIZATION: basic ", "me:"),
    ],
)
def test_base64_stays_base64(name, lead, user):
    value, (credential,) = mask_variable(name, lead + b64(f"{user}hush"), salt="")
    assert (value, credential.value) == (lead + b64(user + credential.stand_in), "hush")


def test_a_credential_in_a_query_says_so():
    (credential,) = mask_variable("URL", "https://h.test/a?x=1&api_key=hu%2Bsh", salt="").credentials
    assert (credential.value, credential.place, credential.in_url) == ("hu+sh", "https://h.test/a", True)


def test_a_stand_in_follows_the_salt_and_the_key_but_not_the_value():
    def stand_in(name, value, salt):
        return mask_variable(name, value, salt=salt).value

    assert stand_in("TOKEN", "one", "a") == stand_in("TOKEN", "another", "a")
    assert len({stand_in("TOKEN", "v", "a"), stand_in("TOKEN", "v", "b"), stand_in("SECRET", "v", "a")}) == 3


def test_a_long_secret_is_masked_under_other_names_too():
    text = "NOTE=use correct-horse-battery here\nPASSWORD=correct-horse-battery\n"
    assert copy_of("dotenv", text) == "NOTE=use X here\nPASSWORD=X\n"


def test_a_preset_can_name_secret_keys():
    text = '{"a": {"type": "oauth", "refresh": "r", "expires": 5}}'
    for keys, kind in ((["*.refresh"], "oauth"), (["*"], "X")):
        copy = json.loads(copy_of("json", text, secret_keys=keys))
        assert copy == {"a": {"type": kind, "refresh": "X", "expires": 5}}


@pytest.mark.parametrize(
    ("format_name", "text"),
    [("netrc", "machine a login hush"), ("git-config", "[alias]\na = hush"), ("dotenv", "A=hush")],
)
def test_every_value_can_be_secret(format_name, text):
    assert [each.value for each in masked(format_name, text, secret_keys=["*"]).credentials] == ["hush"]


def test_includes_are_reported():
    text = '[include]\npath = ~/a\n[includeIf "gitdir:~/w/"]\npath = b\n'
    assert masked("git-config", text).includes == ("~/a", "b")
    assert masked("shell", "source_env '.private'\necho source x\n").includes == (".private",)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("format_name", "content", "expected"),
    [
        ("dotenv", b'A=1\nKEY="hush\nhush\n', (Flaw.SYNTAX, 2)),
        ("dotenv", b"A=1\n\nthe password is hush\n", (Flaw.SYNTAX, 3)),
        ("dotenv", b"KEY=hush\nhush==\n", (Flaw.SYNTAX, 2)),
        ("dotenv", "TOKEN=hush".encode("utf-16"), (Flaw.NOT_TEXT, 0)),
        ("dotenv", b"#" * (LARGEST_FILE + 1), (Flaw.TOO_LARGE, 0)),
        ("shell", b"a\nTOKEN='hush\n", (Flaw.SYNTAX, 2)),
        ("shell", b"cat <<END\nhush\n", (Flaw.SYNTAX, 1)),
        ("git-config", b"[a\ntoken = hush", (Flaw.SYNTAX, 0)),
        ("ini", b"password = hush", (Flaw.SYNTAX, 1)),
        ("ini", b"[a]\nhush", (Flaw.SYNTAX, 2)),
        ("json", b'{/*\n*/"token": hush}', (Flaw.SYNTAX, 2)),
        ("json", b"[" * 100_000, (Flaw.TOO_COMPLEX, 0)),
        ("maven", b"<a>\n<password>hush</a>", (Flaw.SYNTAX, 2)),
        ("maven", b'<!DOCTYPE a [<!ENTITY p "hush">]><a/>', (Flaw.SYNTAX, 1)),
        ("netrc", b"machine a password hush hush", (Flaw.SYNTAX, 1)),
        ("toml", b"a = 1\ntoken = hush", (Flaw.SYNTAX, 2)),
        ("yaml", b"a: 1\ntoken: hush: x", (Flaw.SYNTAX, 2)),
        ("yaml", ALIASES.encode(), (Flaw.TOO_COMPLEX, 0)),
        ("yaml", rb'a: "\U99999999"', (Flaw.SYNTAX, 0)),
        ("toml", b"a = 0x" + b"f" * 5000, (Flaw.SYNTAX, 0)),
        ("yarnrc", b"token hush hush", (Flaw.SYNTAX, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_left_out(format_name, content, expected):
    assert mask_file(format_name, content, salt="") == expected


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("dotenv", "URL=https://me:{}\n"),
        ("go-env", "GOPROXY=https://a.test/key={}/b\n"),
        ("ini", "[{}]\n\n"),
        ("netrc", "machine a.test login me+{}@a.test\n"),
        ("properties", "[{}]=a\n"),
    ],
)
def test_a_well_known_token_is_masked_where_no_value_belongs(format_name, text):
    assert copy_of(format_name, text.format(f"ghp_{RANDOM}")) == text.format("ghp_X")
    assert plain(mask_variable("URL", f"https://me:ghp_{RANDOM}", salt="").value) == "https://me:ghp_X"


def test_a_name_that_only_starts_like_a_token_stays():
    text = "npm_package_config_port2=https://sk-artifacts-europe-west1.test\n"
    assert copy_of("dotenv", text) == text


def test_a_variable_that_is_nested_too_deeply_is_emptied():
    assert mask_variable("TOKEN", "${a:-" * 1100 + "hush" + "}" * 1100, salt="") == ("", ())


def test_latin_1_passes_through():
    result = mask_file("git-config", b"[user]\nname = Jos\xe9\ntoken = hush\xe9\n", salt="")
    assert re.fullmatch(rb'\[user]\n\tname = "Jos\xe9"\n\ttoken = pinfold\w+\n', result.content)


def read_ini(text):
    parser = configparser.RawConfigParser()
    parser.read_string(text)
    return dict(parser["s"])


def write_xml(table):
    root = ElementTree.Element("s")
    for name, value in table.items():
        ElementTree.SubElement(root, name).text = value
    return ElementTree.tostring(root, encoding="unicode")


def assignments(table, spell=json.dumps, between="="):
    return "".join(f"{name}{between}{spell(value)}\n" for name, value in table.items())


def read_assignments(text, between="="):
    pairs = (line.split(between, 1) for line in text.splitlines())
    return {name: json.loads(value) if value[0] == '"' else value for name, value in pairs}


# How to write a table in each format, and how to read it back without the code under test.
CODECS = {
    "json": (json.dumps, json.loads),
    "toml": (assignments, tomllib.loads),
    "yaml": (lambda table: assignments(table, between=": "), YAML(typ="safe").load),
    "ini": (lambda table: "[s]\n" + assignments(table, str), read_ini),
    "maven": (write_xml, lambda text: {e.tag: e.text for e in ElementTree.fromstring(text.encode())}),
    "dotenv": (assignments, read_assignments),
    "npmrc": (assignments, read_assignments),
    "yarnrc": (lambda table: assignments(table, between=" "), lambda text: read_assignments(text, " ")),
}
printable = st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=12)


@pytest.mark.parametrize("format_name", CODECS)
@settings(max_examples=40, deadline=None, database=None)
@given(name=st.sampled_from(["password", "my_token", "api_key"]), before=printable, after=printable)
def test_no_planted_secret_survives_and_the_keys_stay(format_name, name, before, after):
    write, read = CODECS[format_name]
    secret = f"!{before}hush{after}!"
    result = masked(format_name, write({"colour": "dark red", name: secret, "url": "https://u:hush@h.test/"}))
    copy = read(plain(result.content.decode()))
    assert copy == {"colour": "dark red", name: "X", "url": "https://u:X@h.test/"}
    assert ties(result)[0][0] == secret


@pytest.mark.parametrize("sample", SAMPLES)
@settings(max_examples=25, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_file_gives_a_copy_or_a_cause(sample, data):
    format_name, text, _, _ = SAMPLES[sample]
    cut = data.draw(st.integers(0, len(text)))
    damaged = text[:cut].encode() + data.draw(st.binary(max_size=3)) + text[cut + 1 :].encode()
    result = mask_file(format_name, damaged, salt="")
    assert isinstance(result, Unreadable) or all(each.value for each in result.credentials)


def test_toml_keeps_every_type():
    text = 'a = [1, 1e30, -inf, true, 2020-01-02T03:04:05Z, "é\\u007f\\n"]\n[b]\n[[c."d e"]]\nf.g = 1\n'
    assert tomllib.loads(copy_of("toml", text)) == tomllib.loads(text)


def test_the_common_formats_load_no_parser_library():
    code = (
        "import sys; from pinfold.home.masking import mask_file\n"
        "for name in ('git-config', 'npmrc', 'dotenv'): mask_file(name, b'', salt='')\n"
        "print([m for m in ('ruamel.yaml', 'tomlkit', 'xml', 'configparser') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.fixture
def both(tmp_path):
    """Writes a sample and its copy, and checks that `read(path)` differs between them only in credentials."""

    def compare(sample, read):
        format_name, text, _, _ = SAMPLES[sample]
        result = masked(format_name, text)
        (tmp_path / "real").write_text(text)
        (tmp_path / "copy").write_bytes(result.content)
        inside = read(tmp_path / "copy")
        assert "hush" not in inside
        assert "pinfold_stand_in" in inside
        for credential in result.credentials:
            inside = inside.replace(credential.stand_in, credential.value)
        assert inside == read(tmp_path / "real")

    return compare


def output(*command, **variables):
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
    return subprocess.check_output(words, text=True, stdin=subprocess.DEVNULL)


def test_git_reads_the_copy(both, need):
    both("git", lambda path: output(need("git"), "config", "--file", path, "--list"))


def test_pip_reads_the_copy(both):
    pytest.importorskip("pip")
    command = (sys.executable, "-m", "pip", "config", "list")
    both("pip", lambda path: output(*command, PIP_CONFIG_FILE=path).replace(str(path), ""))


def test_go_reads_the_copy(both, need):
    both("go", lambda path: output(need("go"), "env", "GOPROXY", GOENV=path))


def test_bash_reads_the_copy(both, need):
    script = 'use() { :; }; gh() { :; }; login() { echo "$2"; }; . "$0"; '
    script += 'echo "$A $DB_PASS $URL $TLS" ${API_KEYS[*]}'
    both("envrc", lambda path: output(need("bash"), "-c", script, path, HOST="h"))


def test_python_reads_the_netrc(tmp_path):
    result = masked(*SAMPLES["netrc"][:2])
    (tmp_path / "copy").write_bytes(result.content)
    assert netrc.netrc(tmp_path / "copy").hosts["a.test"] == ("me", "", result.credentials[0].stand_in)


def test_npm_reads_the_copy(tmp_path, need):
    (tmp_path / "copy").write_bytes(masked(*SAMPLES["npmrc"][:2]).content)
    shown = output(need("npm"), "config", "list", "--json", "--userconfig", tmp_path / "copy", NPM_TOKEN="t")
    read = json.loads(shown)
    assert (read["ignore-scripts"], read["@corp:registry"]) == (True, "https://corp.test/npm/")
    assert (read["registry"], read["init-author-name"]) == ("https://npm.test/", "A B")
    assert "hush" not in shown


@pytest.mark.parametrize("quote", ["", "'"])
def test_a_long_random_value_inside_a_text_is_masked_whole(quote):
    assert copy_of("dotenv", f'RUN="go a={quote}{RANDOM * 30}{quote} b"') == f'RUN="go a={quote}X{quote} b"\n'


def test_no_number_of_credentials_lets_a_second_use_of_one_show():
    def text(count):
        return "".join(f"A{it}_PASSWORD=dummy-and-longer-{it}.\n" for it in range(count)) + (
            f"NOTE=dummy-and-longer-{count - 1}.\n"
        )

    assert "dummy" not in copy_of("dotenv", text(300))
    assert mask_file("dotenv", text(2001).encode(), salt="") == (Flaw.TOO_COMPLEX, 0)
