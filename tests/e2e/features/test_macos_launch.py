"""The macOS launch path, on Linux, against fakes. They confine nothing: these show pinfold's own part."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.e2e.harness.box import PYTHON, python_command, wait_for
from tests.e2e.harness.forge import SshForge
from tests.e2e.harness.servers import HttpServer, TcpServer, network
from tests.fsguard.macos.conftest import fakes, mac  # noqa: F401
from tests.fsguard.macos.fakes import events
from tests.fsguard.macos.fakes.seatbelt import Profile

pytestmark = [pytest.mark.linux, pytest.mark.heavy, pytest.mark.once]

DAEMON = "setsid sh -c 'echo $$; exec sleep 60' & exec sleep 60"


@pytest.fixture
def box(make_box, mac):  # noqa: F811
    made = make_box()
    made.program, made.mac = mac.pinfold(), mac
    return made


def last_profile(box):
    return Profile((box.mac.state / "profile.sb").read_text())


def run_folders(box):
    return list(Path(box.mac.system.temp).glob("*/*"))


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_streams_status_variables_and_temp(box):
    script = 'cat; echo "$SECRET|$TMPDIR"; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; ls /proc/$$/fd; exit 7'
    with open(os.devnull) as extra:
        result = box.shell(script, input="in\n", env={"SECRET": "dummy"}, pass_fds=[extra.fileno()])
    given, variables, *descriptors = result.stdout.split()
    secret, temp = variables.split("|")
    assert (result.returncode, result.stderr, given, secret) == (7, "", "in", "")
    assert (box.mac.state / "compiled").read_text() == "files\n"
    assert descriptors == ["0", "1", "2"]
    assert last_profile(box).allows("file-write-create", f"{temp}/file")
    assert temp.startswith(box.mac.system.temp) and run_folders(box) == []


def test_limits_reach_the_command(box):
    box.configure(limits={"file_size": "1M"})
    source = "import resource; print(resource.getrlimit(resource.RLIMIT_FSIZE)[1])"
    assert int(box.python(source).ok()) == 1 << 20


def test_a_missing_or_refused_program(box):
    assert box.run("no-such-program").returncode == 127
    result = box.run(box.write("nmap", "#!/bin/sh\necho ran", 0o755))
    assert (result.returncode, result.stdout) == (126, "") and "`nmap` (baseline)" in result.stderr


def test_strict_mode_drops_the_bootstrap_port(box):
    def drops(*options):
        return box.shell("test -e /proc/$$/fd/99; echo $?", options=options).ok() == "0\n"

    assert drops("--mode", "strict") and not drops()


def test_a_signal_reaches_the_command_once(box):
    source = """
        import signal
        wanted = {signal.SIGINT, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("up", flush=True)
        while signal.sigwait(wanted) == signal.SIGINT:
            print("interrupted", flush=True)
    """
    process = box.start(*python_command(source))
    assert process.stdout.readline() == "up\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    process.terminate()
    assert (process.stdout.read(), process.wait()) == ("", 0)


def test_a_terminal_is_the_commands_own(box, terminal):
    process = box.start("sh", "-c", "tty >name; echo ready >/dev/tty; exec sleep 60", **terminal.attached)
    terminal.expect("ready")
    assert last_profile(box).allows("file-ioctl", box.read("name").strip())
    terminal.type("\x03")
    assert process.wait(20) == 130


def test_ctrl_z_stops_the_job_and_fg_continues_it(box, terminal):
    shell = box.start_native("bash", "--norc", "-i", **terminal.attached)
    terminal.type(f"{box.program} run -- sh -c 'echo up$((1))!; read word; echo got-$word'\n")
    terminal.expect("up1!")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("fg; exit\nmore\n")
    terminal.expect("got-more")
    assert shell.wait(20) == 0


@pytest.mark.promise(5)
@pytest.mark.promise(6)
@pytest.mark.parametrize("victim", ["command", "pinfold", "job", "keeper", "sweeper", "gate"])
def test_whichever_process_is_killed_nothing_is_left(box, victim):
    if victim == "gate":
        box.mac.install_gate()
    bystander = box.start_native("sleep", "60", env={"FAKE_OPEN_SERVICE": "pinfold.other.open"})
    process = box.start("sh", "-c", DAEMON)
    daemon = psutil.Process(int(process.stdout.readline()))
    command, keeper = daemon.parents()[:2]
    (sweeper,) = set(keeper.children()) - {command}
    everything = psutil.Process(process.pid).children(recursive=True)
    pids = {"command": command.pid, "pinfold": process.pid, "job": -process.pid, "keeper": keeper.pid}
    os.kill({**pids, "sweeper": sweeper.pid, "gate": keeper.ppid()}[victim], signal.SIGKILL)
    status = process.wait(20)
    if victim in ("pinfold", "job"):
        wait_for(lambda: have_ended(everything))
    else:
        assert status == (137 if victim == "command" else 125) and have_ended([daemon, command])
        assert victim == "command" or f"{victim} has died" in process.stderr.read()
        wait_for(lambda: have_ended(everything))
    assert run_folders(box) == [] and bystander.poll() is None


@pytest.mark.promise(5)
@pytest.mark.parametrize(
    ("state", "text", "cause"),
    [
        ("complaint", "sandbox_apply: Operation not permitted", "do not nest"),
        ("too-large", "", "exceeds maximum. `pinfold policy --seatbelt`"),
        ("unmarked", "", "could not be ended"),
    ],
)
def test_a_profile_that_does_not_hold_stops_the_launch(box, state, text, cause):
    box.mac.set(state, text)
    result = box.run("touch", "ran")
    assert result.returncode == 125 and cause in result.stderr
    assert not box.path("ran").exists() and run_folders(box) == []


@pytest.mark.promise(1)
def test_the_proxy_is_on_both_loopbacks_and_wants_its_password(box, sites):
    process = box.start("sh", "-c", f"echo $http_proxy; read _; curl -s {sites.ok.url} {sites.no.url}")
    port = int(process.stdout.readline().rpartition(":")[2])
    for address in ("127.0.0.1", "::1"):
        with socket.create_connection((address, port)) as outsider:
            outsider.sendall(f"CONNECT {sites.ok.endpoint} HTTP/1.1\r\n\r\n".encode())
            assert b" 407 " in outsider.recv(100)
    assert sites.ok.arrivals == []
    assert sites.ok.greeting in process.communicate("\n")[0] and sites.no.arrivals == []
    reachable = [
        last_profile(box).allows("network-outbound", remote_tcp=f"localhost:{it}") for it in (port, 1)
    ]
    assert reachable == [True, False]


def test_the_jvm_uses_the_proxy_and_keeps_its_options(box, serve, authority, need):
    site = serve(HttpServer(authority=authority))
    box.configure(network=network(site.endpoint), env={"set": {"JAVA_TOOL_OPTIONS": "-Dmine=kept"}})
    # The handshake fails, as the JVM does not know the authority, but only once the tunnel is up.
    source = """public class Get { public static void main(String[] urls) throws Exception {
        try { new java.net.URL(urls[0]).openStream(); }
        catch (javax.net.ssl.SSLHandshakeException e) { System.out.print(System.getProperty("mine")); } } }"""
    assert box.run(need("java"), box.write("Get.java", source), site.url).ok() == "kept"
    assert len(site.arrivals) == 1


def test_node_uses_the_proxy(box, serve, authority, need):
    site, node = serve(HttpServer(authority=authority)), need("node")
    box.configure(network=network(site.endpoint), env={"set": {"NODE_EXTRA_CA_CERTS": str(authority.bundle)}})
    if "--use-env-proxy" not in box.native(node, "--help").ok():
        pytest.skip("this Node is older than 22.21")
    fetch = f"fetch('{site.url}').then(it => it.text()).then(console.log)"
    assert box.run(node, "-e", fetch).ok().strip() == site.greeting


def test_git_takes_the_users_ssh_through_the_proxy(box, serve, need):
    heard = []

    def talk(connection):
        connection.sendall(b"SSH-2.0-fake\r\n")
        heard.append(connection.recv(8))

    server = serve(TcpServer(talk))
    keys = {"read": [str(box.write("~/.ssh/deploy"))]}
    box.configure(
        network=network(f"ok.test:{server.port}"), env={"pass": ["GIT_SSH_COMMAND"]}, filesystem=keys
    )
    box.write("~/.gitconfig", f"[core]\nsshCommand = {need('ssh')} -F none -v\n")
    result = box.run("git", "ls-remote", f"ssh://ok.test:{server.port}/repo")
    assert "remote software version fake" in result.stderr and heard == [b"SSH-2.0-"]
    own = {"GIT_SSH_COMMAND": "ssh -F none"}
    result = box.run("git", "ls-remote", f"ssh://no.test:{server.port}/repo", env=own)
    assert "debug1" not in result.stderr and len(server.arrivals) == 1
    assert [it["target"] for it in box.denials()] == ["no.test"]


def test_a_push_goes_through_the_request_socket(box, serve, need):
    forge = SshForge(box, serve, need)
    box.configure(network={"allow": ["ok.test"]}, git={"push": ["agent/*"]}, approval={"policy": "never"})
    script = 'git push -q origin HEAD:agent/a && ! git push origin HEAD:other && dirname "$PINFOLD_DENIALS"'
    result = box.shell(script, options=["--mode", "strict"])
    published, profile = result.ok().strip(), last_profile(box)
    assert "[remote rejected] HEAD -> other" in result.stderr and forge.refs() == ["agent/a", "trunk"]
    assert f'(path "{published}/requests")' in (box.mac.state / "profile.sb").read_text()
    assert profile.allows("process-exec", f"{published}/pinfold-git-ssh")
    assert not profile.allows("file-write-data", f"{published}/pinfold-git-ssh")


@pytest.mark.promise(7)
def test_denials_come_from_the_system_log_with_their_rule(box):
    source = """
        import json, os, sys, time
        tag = os.environ["FAKE_OPEN_SERVICE"].removesuffix(".open")
        with open(sys.argv[1], "a") as log:
            for path, mark in (("/etc/other", "another run"), (sys.argv[2], tag)):
                print(json.dumps(f"Sandbox: cat(42) deny(1) file-read-data {path}\\n{mark}"), file=log)
        while not os.path.getsize(os.environ["PINFOLD_DENIALS"]):
            time.sleep(0.01)
    """
    box.python(source, box.mac.state / "system.log", box.write("~/.ssh/id"), options=["--task", "t1"]).ok()
    (denial,) = box.denials()
    assert (denial["target"], denial["task"]) == (str(box.path("~/.ssh/id")), "t1")
    assert denial["rule"] == "deny_read ~/.ssh"
    box.mac.set("not-an-administrator")
    assert box.run("echo", "ran").ok() == "ran\n"


@pytest.mark.promise(5)
def test_without_the_gate_a_rule_that_needs_it_stops_the_launch(box):
    box.configure(commands={"deny": [{"match": "git", "team_id": "A"}, {"match": "*", "written": True}]})
    result = box.run("touch", "ran")
    assert result.returncode == 125 and not box.path("ran").exists()
    assert all(words in result.stderr for words in ("team_id = A", "written = true", "no signed gate"))
    assert "wall = none" in box.pinfold("policy", "--config", box.config).ok()
    assert "chmod 777" in "".join(box.pinfold("policy", "--json").json()["wall"]["notes"])


def test_with_the_gate_a_question_waits_for_its_answer(box):
    box.mac.install_gate()
    box.configure(commands={"deny": ["echo no"]}, filesystem={"ask_write": ["db"]})
    box.provide(events)
    source = f"import events; print(events.send('{box.mac.state}', 'open', path='{box.path('db')}', fflag=2))"
    process = box.start(PYTHON, "-B", "-c", source, options=["--task", "t1"])
    question = json.loads(wait_for(lambda: box.pinfold("approve", "--list", "--json").ok()))
    box.pinfold("approve", question["id"], "--once").ok()
    assert process.communicate()[0] == "allow\n"
    (record,) = box.records(kind="write")
    assert (record["task"], record["process"][0]["program"]) == ("t1", PYTHON)
    assert last_profile(box).allows("file-write-data", str(box.path("db")))
    refused = box.run("echo", "no")
    assert (refused.returncode, refused.stdout) == (126, "") and "`echo no`" in refused.stderr


def test_allow_says_applied_only_once_the_gate_has_confirmed_it(box):
    box.mac.install_gate()
    box.policy(commands={"deny": ["touch -c", "mkdir -p"]})
    process = box.start("sh", "-c", "echo $PPID; read _")
    gate = psutil.Process(int(process.stdout.readline())).parent()
    gate.suspend()
    try:
        said = box.pinfold("allow", "--exec", "touch -c a").ok()
    finally:
        gate.resume()
    assert "has not taken it up yet" in said and "applied" not in said
    assert box.pinfold("allow", "--exec", "mkdir -p a").ok().endswith(": applied\n")
    process.communicate("\n")
    assert process.returncode == 0


def test_a_command_can_be_ended_while_it_waits_to_start(box):
    box.mac.install_gate()
    box.configure(commands={"ask": ["touch"]})
    process = box.start("touch", "ran")
    wait_for(lambda: box.pinfold("approve", "--list", "--json").ok())
    process.terminate()
    assert process.wait(20) == 128 + signal.SIGTERM and not box.path("ran").exists()


@pytest.mark.promise(5)
def test_a_command_that_the_gate_does_not_see_never_starts(box):
    box.mac.install_gate()
    box.mac.set("fail", "deaf 1")
    box.program = box.mac.pinfold(
        "from fsguard.macos.launch import preflight", "preflight._PATIENCE_SECONDS = 0.1"
    )
    result = box.run("touch", "ran")
    assert result.returncode == 125 and "did not show the command" in result.stderr
    assert not box.path("ran").exists()


def test_the_api_runs_one_command_after_another(box):
    boot = "\n".join([*box.mac.disguise(), "from pinfold.api.supervisor import main", "main(*sys.argv[1:])"])
    supervisor = box.mac.script(box.mac.state / "supervisor", boot)
    host = box.mac.script(
        box.mac.state / "host",
        "import pinfold, pinfold.interpreter",
        f"pinfold.interpreter.command_for = lambda _, *words: [{str(supervisor)!r}, *words]",
        "with pinfold.Sandbox() as box:",
        "    box.run(['sh', '-c', 'echo $FAKE_OPEN_SERVICE >$TMPDIR/mark'])",
        "    print(box.run(['sh', '-c', 'cat $TMPDIR/mark'], capture_output=True, text=True).stdout)",
    )
    assert box.native(host).ok().strip() == last_profile(box).messages[0] + ".open"
    assert run_folders(box) == []


def test_policy_prints_the_profile_and_the_limits_on_any_platform(make_box):
    box = make_box()
    box.policy(network={"allow": ["localhost:5432"]}, limits={"time": "2h"})
    profile = Profile(box.pinfold("policy", "--seatbelt").ok())
    assert profile.allows("file-write-data", str(box.path("a")))
    assert not profile.allows("file-write-data", str(box.path("sandbox.toml")))
    assert profile.allows("network-outbound", remote_tcp="localhost:5432")
    shown = box.pinfold("policy", "--json").json()
    assert shown["wall"]["name"] and shown["limits.time"]["held_by"] == "timer"
    assert "enforced by timer" in box.pinfold("policy").ok()
