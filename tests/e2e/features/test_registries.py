"""Registries that the user's settings name, by curl and Java. scripts/registries has real clients."""

import gzip
import json

import pytest

from tests.e2e.harness import registries
from tests.e2e.harness.internet import Internet
from tests.e2e.harness.servers import HttpServer

pytestmark = [pytest.mark.linux]

DUMMY, LOCAL = "dummy-Zq81xKp04LmWv7Rt55Ab", "dummy-Hh37sPw92QcNv1Ty08Xe"
JAVA = """class Get { public static void main(String[] urls) throws Exception {
    for (String url : urls) new java.net.URL(url).openStream().transferTo(System.out); } }"""


def echo_in_gzip(handler):
    body = gzip.compress(b"x" * 300_000 + handler.headers["Authorization"].encode())
    handler.send_response(200)
    handler.send_header("Content-Encoding", "gzip")
    handler.send_header("Set-Cookie", "session=dummy")
    handler.send_header("X-Echo", handler.headers["Authorization"])
    handler.send_header("Content-Length", str(len(body)))
    handler.end_headers()
    handler.wfile.write(body)


def archive_called_encoded(handler):
    handler.send_response(200)
    handler.send_header("Content-Encoding", "gzip")
    handler.send_header("Content-Length", str(len(body := gzip.compress(b"packed"))))
    handler.end_headers()
    handler.wfile.write(body)


@pytest.mark.machines("plain", "docker")
def test_no_mode_shows_the_kept_ca(box):
    box.configure(presets=["node"], mode="permissive", filesystem={"write": ["~"]})
    script = 'cat "$1"/*; touch "$1/planted"; echo ran'
    result = box.shell(script, folder := box.home / ".local/state/pinfold/authorities")
    assert result.ok() == "ran\n" and [b"BEGIN" in it.read_bytes() for it in folder.iterdir()] == [True]


def seen(server):
    return [(each.method, each.path, each.headers["Authorization"]) for each in server.requests]


@pytest.mark.promise(3)
@pytest.mark.machines("plain", "docker")
def test_a_registry_gets_the_credential_for_installing_and_for_nothing_else(box, serve, authority, need):
    need("curl"), need("rev")
    internet, local = Internet(box, serve, authority), serve(HttpServer("localhost"))
    private, public, other = map(internet.host, ("npm.corp.test", "registry.npmjs.org", "other.test"))
    private.routes["/npm/echo"] = echo_in_gzip
    box.environment["LOCAL_TOKEN"] = LOCAL
    box.write(
        "~/.npmrc",
        f"@corp:registry=https://npm.corp.test/npm/\n//npm.corp.test/npm/:_authToken={DUMMY}\n"
        f"@here:registry={local.url}/\n//{local.endpoint}/:_authToken=${{LOCAL_TOKEN}}\n",
    )
    box.write(".npmrc", "registry=https://other.test/\n//other.test/:_authToken=${LOCAL_TOKEN}\n")
    box.configure(presets=["node"], network={"hosts": internet.hosts})
    script = """
        get() { curl -s -o /dev/null -w '%{http_code} ' "$@"; }
        get -H "Authorization: Bearer a-strangers" https://npm.corp.test/npm/a https://npm.corp.test/npm/b
        get https://npm.corp.test/beside; get $1/a; get https://registry.npmjs.org/a
        get -d '{}' https://npm.corp.test/npm/-/npm/v1/security/advisories/bulk; echo
        for url in https://npm.corp.test/npm $1 https://registry.npmjs.org; do get -X PUT -d x $url/a; done
        get https://npm.corp.test/npm/-/npm/v1/tokens; get --path-as-is https://npm.corp.test/npm/../beside
        get -X GET -d "PUT /a HTTP/1.1" https://registry.npmjs.org/a; get https://other.test/; echo
        case $JAVA_TOOL_OPTIONS in *trustStore*) exit 1; esac
        curl -si --compressed https://npm.corp.test/npm/echo | tr -s x; echo; echo $LOCAL_TOKEN
        cp .npmrc ~/.npmrc
    """
    result = box.shell(script, local.url)
    allowed, refused, *echo, variable = result.ok().splitlines()
    assert "./.npmrc wants $LOCAL_TOKEN for other.test" in result.stderr
    assert (allowed.replace("hello from npm.corp.test", ""), refused) == ("200 " * 6, "403 " * 5 + "400 000 ")
    assert echo[-1] == "xBearer " + "*" * len(DUMMY) and "X-Echo: Bearer pinfold_stand_in" in echo
    assert variable.startswith("pinfold_stand_in_") and "session" not in str(echo)
    assert [(path, token == f"Bearer {DUMMY}") for _, path, token in seen(private)] == [
        *(("/npm/a", True), ("/npm/b", True), ("/beside", False)),
        *(("/npm/-/npm/v1/security/advisories/bulk", True), ("/npm/echo", True)),
    ]
    assert (seen(local), seen(public)) == ([("GET", "/a", f"Bearer {LOCAL}")], [("GET", "/a", None)])
    assert [each["rule"] for each in box.denials(kind="http")][:3] == ["installing only"] * 3

    # The copy that the last run has edited decides nothing, and a table lets one package be published.
    table = {"host": "npm.corp.test", "allow": ["GET /**", "PUT /npm/mine"]}
    box.configure(presets=["node"], network={"hosts": internet.hosts}, http=[table])
    box.write("upload", body := json.dumps(["x" * 2_000_000]))
    private.routes["/npm/a.tgz"] = archive_called_encoded
    script = "curl -s other.test:443; curl -sO https://npm.corp.test/npm/a.tgz; "
    script += "curl -sT upload 'https://npm.corp.test/npm/{mine,theirs}'"
    assert box.shell(script).ok().count("Blocked by pinfold") == 2
    assert gzip.decompress(box.path("a.tgz").read_bytes()) == b"packed"
    assert seen(private)[-1] == ("PUT", "/npm/mine", f"Bearer {DUMMY}")
    assert private.requests[-1].body.decode() == body and not other.arrivals
    registries.assert_kept_out(box, DUMMY, LOCAL)


@pytest.mark.machines("plain", "docker")
@pytest.mark.heavy
def test_the_jvm_trusts_the_runs_ca_and_a_server_is_still_verified(box, serve, authority, need):
    need("javac"), need("curl")
    internet = Internet(box, serve, authority)
    mirror = internet.host("maven.corp.test")
    internet.host("repo1.maven.org")
    forged = internet.host("plugins.gradle.org")
    forged.tls = authority.context("another.test")
    server = f"<server><id>corp</id><username>me</username><password>{DUMMY}</password></server>"
    place = "<mirror><id>corp</id><url>https://maven.corp.test/m2</url></mirror>"
    box.write(
        "~/.m2/settings.xml", f"<settings><servers>{server}</servers><mirrors>{place}</mirrors></settings>"
    )
    box.write("Get.java", JAVA)
    box.configure(presets=["java"], network={"hosts": internet.hosts})
    script = """
        java -XX:TieredStopAtLevel=1 Get.java https://maven.corp.test/m2/a https://repo1.maven.org/a
        curl -s https://plugins.gradle.org/m2/; echo "$JAVA_TOOL_OPTIONS"
    """
    said = box.shell(script).ok()
    assert said.startswith("hello from maven.corp.testhello from repo1.maven.org")
    assert ("user.home" in said) != box.has_namespaces  # The wall's own options stay.
    assert "unverified server" in said and not forged.requests
    assert seen(mirror) == [("GET", "/m2/a", registries.basic("me", DUMMY))]
