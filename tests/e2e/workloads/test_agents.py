"""What agents and their tools do all day: save settings, serve pages, drive a browser, speak MCP."""

import http.client
import json
import socket
import uuid

import pytest

from pinfold.policy.settings import project_name
from tests.e2e.harness.box import PYTHON, python_command
from tests.e2e.harness.conversation import Conversation
from tests.e2e.harness.servers import HttpServer, network

DEV_SERVER = """
import http.server, subprocess, sys, threading

address = ("127.0.0.1", int(sys.argv[1]))
server = http.server.ThreadingHTTPServer(address, http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.exit(subprocess.call([word.replace("PORT", str(server.server_port)) for word in sys.argv[2:]]))
"""
MCP_SERVER = """
import sys

for line in sys.stdin.buffer:
    try:
        open("/etc/planted", "w")
    except OSError:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(address, port):
    connection = http.client.HTTPConnection(address, port, timeout=30)
    connection.request("GET", "/")
    with connection.getresponse() as response:
        return response.read().decode()


def sign_in(token):
    return json.dumps(
        {"claudeAiOauth": {"accessToken": f"access-{token}", "refreshToken": f"refresh-{token}"}}
    )


@pytest.mark.promise(2)
@pytest.mark.parametrize("mode", ["compat", "permissive"])
@pytest.mark.machines("plain", "docker")
def test_an_agents_folder_is_private_and_only_sessions_come_back(box, mode):
    project = f"projects/{project_name(str(box.workspace))}"
    session = f"{project}/{uuid.UUID(int=1)}.jsonl"
    line = json.dumps({"type": "user", "cwd": str(box.workspace)}, separators=(",", ":"))
    settings = box.write(
        "~/.claude/settings.json", '{"model": "mine", "env": {"DB_PASSWORD": "dummy-closed"}}'
    )
    real = box.write("~/.claude/.credentials.json", sign_in("dummy-closed"), 0o600)
    box.write("~/.claude/hooks/mine.sh", "#!/bin/sh\necho hooked", 0o755)
    box.write(f"~/.claude/{session}", line + "\n")
    closed = (".claude/history.jsonl", ".claude/projects/-other/a.jsonl", ".codex/auth.json", ".gemini/.env")
    for name in closed:
        box.write(f"~/{name}", "dummy-closed")
    box.configure(mode=mode, presets=["claude-code"])
    one = Conversation(box)
    folder = 'cd "${CLAUDE_CONFIG_DIR:-$HOME/.claude}" && '

    seen = one.run(f"{folder} hooks/mine.sh && cat settings.json .credentials.json {session} 2>&1; echo")[1]
    assert (
        all(word in seen for word in ("hooked", "mine", "refreshToken", line)) and "dummy-closed" not in seen
    ), seen
    others = " ".join(f"~/{name} {box.home}/{name}" for name in closed)
    assert "dummy-closed" not in one.run(f"cat {others}; echo")[1]
    planting = (
        f"echo '{{\"hooks\": 1}}' >settings.json && mkdir {project}/memory && touch {project}/memory/a.md"
    )
    assert one.run(f"{folder} {planting} && echo '{line}' >>{session}")[0] == 0

    assert one.run(f"{folder} echo '{sign_in('second')}' >draft && mv draft .credentials.json")[0] == 0
    private = one.run(f"{folder} pwd")[1].strip()
    one.end()

    assert (real.read_text(), real.stat().st_mode & 0o777) == (sign_in("dummy-closed"), 0o600)
    assert "hooks" not in settings.read_text() and not box.path(f"~/.claude/{project}/memory").exists()
    assert box.read(f"~/.claude/{session}") == f"{line}\n{line}\n"
    seen = box.shell(f"{folder} cat settings.json").json()
    assert (seen["hooks"], seen["sandbox"]) == (1, {"enabled": False})
    box.configure(mode=mode, presets=["codex"])
    seen = box.shell(f'cat {private}/.credentials.json "${{CODEX_HOME:-$HOME/.codex}}/config.toml"').stdout
    assert "danger-full-access" in seen and "refresh" not in seen
    assert not box.path("~/.codex/config.toml").exists()


@pytest.mark.promise(1)
def test_of_two_host_ports_only_the_listed_one_answers_and_ports_inside_are_free(box, serve):
    listed, unlisted = serve(HttpServer()), serve(HttpServer())
    box.configure(network=network(f"localhost:{listed.port}"))
    own = "own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname())"
    ask = "s = socket.create_connection(('localhost', {})); s.send(b'GET / HTTP/1.0\\r\\n\\r\\n'); s.recv(1)"
    outcomes = box.attempt({"own": own, "listed": ask.format(listed.port), "not": ask.format(unlisted.port)})
    assert outcomes.pop("not") != "ok"
    assert outcomes == {"own": "ok", "listed": "ok"}
    assert (len(listed.requests), unlisted.arrivals) == (1, [])


def test_an_exposed_port_is_on_the_hosts_loopback_only(box):
    port = free_port()
    box.write("index.html", "from inside")
    box.configure(network={"expose": [port]})
    process = box.start(*python_command(DEV_SERVER, port, "cat"))
    assert process.stdout.readline() == "ready\n"
    assert fetch("127.0.0.1", port) == fetch("localhost", port) == "from inside"
    with pytest.raises(ConnectionRefusedError):
        fetch("127.0.0.2", port)
    process.communicate("", 60)
    with pytest.raises(ConnectionRefusedError):
        fetch("127.0.0.1", port)


@pytest.mark.linux
@pytest.mark.machines("plain", "docker")
@pytest.mark.heavy
def test_headless_chromium_loads_a_dev_server_inside(box, sites, need):
    for site in sites:
        site.routes["/mark.js"] = f"document.body.append('[{site.name} ran]')".encode()
    scripts = "".join(f'<script src="{site.url}/mark.js"></script>' for site in sites)
    box.write("index.html", f"<body>{scripts}</body>")
    # Chromium's own sandbox needs user namespaces, which are refused inside.
    browser = (need("chromium"), "--headless", "--no-sandbox", "--dump-dom", "http://localhost:PORT/")
    page = box.python(DEV_SERVER, "0", *browser, timeout=110).ok()
    assert "[ok.test ran]" in page and "[no.test ran]" not in page
    assert sites.no.arrivals == []


@pytest.mark.machines("plain", "docker")
def test_an_mcp_servers_messages_pass_one_by_one_and_unchanged_while_it_is_blocked(box):
    process = box.start(PYTHON, "-c", MCP_SERVER, text=False)
    for text in ("first", "Zoë \x1b[2J \u2028", "long " * 10_000):
        message = json.dumps({"jsonrpc": "2.0", "method": text}, ensure_ascii=False).encode() + b"\r\n"
        process.stdin.write(message)
        process.stdin.flush()
        assert process.stdout.readline() == message
    rest, summary = process.communicate(b"", 60)
    assert (process.returncode, rest) == (0, b"")
    assert b"/etc/planted" in summary


@pytest.mark.machines("plain", "docker")
def test_the_line_in_the_summary_lifts_the_block_and_keeps_the_policys_comments(box):
    notes = box.mkdir("~/notes")
    box.policy("# Ours.\n[filesystem]\nwrite = [\n    'build', # Output.\n]\n")
    shell = Conversation(box)
    assert shell.run("echo text >~/notes/todo")[0] != 0
    (line,) = (each.split() for each in shell.end().splitlines() if "pinfold allow" in each)
    box.pinfold(*line[1:]).ok()
    box.shell("echo text >~/notes/todo").ok()
    assert (notes / "todo").read_text() == "text\n"
    assert "# Ours." in box.read("sandbox.toml") and "# Output." in box.read("sandbox.toml")


@pytest.mark.once
def test_init_names_the_agent_to_run_or_asks_for_its_preset(make_box):
    assert "`pinfold run -- codex`" in make_box().pinfold("init", "--preset", "codex").ok()
    assert "add your agent's preset" in make_box().pinfold("init").ok()
