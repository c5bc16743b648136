"""An `ask` rule makes a call wait until a person answers, and `allow` reaches a run under way."""

import re
import signal

import pytest

from tests.e2e.harness.box import wait_for
from tests.e2e.harness.conversation import Conversation
from tests.e2e.harness.servers import HttpServer, TcpServer, network

KEY = "~/.ssh/id_ed25519"


def fetch(server, flags=""):
    return f"curl -fsS {flags} {server.url} -w '\\n'"


@pytest.fixture
def asked(box, serve, need):
    """A policy with an `ask` rule of each kind, and for each a command that runs into it and then prints."""
    need("curl")
    by_proxy, direct = serve(HttpServer()), serve(HttpServer())
    box.write(KEY, "dummy key\n")
    box.mkdir("migrations")
    box.policy(
        network=network(ask=[by_proxy.endpoint, direct.endpoint]),
        filesystem={"ask_read": ["~/.ssh"], "ask_write": ["migrations"]},
        commands={"ask": ["uname -s"]},
    )
    writes = "echo up >migrations/1 && cat migrations/1"
    return [fetch(by_proxy), fetch(direct, "--noproxy '*'"), f"cat {KEY}", writes, "uname -s"]


def answers_by_rule(records):
    answers = {}
    for each in filter(lambda it: it["answer"], records):
        answers.setdefault(each["rule"], []).append((each["answer"]["choice"], each["decision"]))
    return list(answers.values())


def refused(result):
    return result[0] != 0 and not result[1].strip()


def worked(result):
    return result[0] == 0 and bool(result[1].strip())


@pytest.mark.machines("plain", "docker")
def test_no_then_once_then_this_run(box, asked):
    shell = Conversation(box)
    for command in asked:
        for choice, expected in (("deny", refused), ("once", worked), ("session", worked)):
            shell.send(command)
            question = shell.answer(choice)
            assert expected(shell.result()), command
            assert "wants to" in question["text"] and question["process"]
        assert worked(shell.run(command)), command
    shell.end()
    wanted = [("deny", "deny"), ("once", "allow"), ("session", "allow")]
    assert [each[:3] for each in answers_by_rule(box.records())] == [wanted] * len(asked)


@pytest.mark.parametrize(("choice", "expected"), [("project", worked), ("never", refused)])
@pytest.mark.machines("plain", "docker")
def test_a_lasting_answer_holds_in_the_next_run(box, asked, choice, expected):
    shell = Conversation(box)
    for command in asked:
        shell.send(command)
        shell.answer(choice)
        assert expected(shell.result()), command
    shell.end()
    assert box.path("sandbox.local.toml").exists()
    later = Conversation(box)
    assert [command for command in asked if expected(later.run(command))] == asked


@pytest.mark.promise(5)
@pytest.mark.parametrize(
    ("approval", "cause"), [('timeout = "1s"', "timeout"), ('policy = "never"', "policy")]
)
@pytest.mark.machines("plain", "docker")
def test_without_an_answer_a_question_is_a_denial(box, asked, approval, cause):
    box.policy(f"{box.read('sandbox.toml')}\n[approval]\n{approval}\n")
    script = 'for line; do (sh -c "$line" || echo refused) & done; wait'
    assert box.shell(script, *asked).ok().split() == ["refused"] * len(asked)
    denials = box.denials()
    assert {each["answer"]["choice"] for each in denials} == {cause}
    assert len(answers_by_rule(denials)) == len(asked)


@pytest.mark.machines("plain", "docker")
def test_twenty_requests_are_one_question_and_without_an_answer_none_arrives(box, serve, need):
    server = serve(HttpServer())
    box.configure(mode="permissive", network=network(ask=[server.endpoint]), approval={"timeout": "5s"})
    shell = Conversation(box)
    shell.send(f"{need('curl')} -fs --parallel --parallel-immediate '{server.url}/[1-20]'")
    (question,) = wait_for(shell.questions)
    assert (question["target"], question["port"]) == ("ok.test", server.port)
    assert question["process"][0]["program"].endswith("curl")
    assert refused(shell.result())
    shell.end()
    assert sum(each["count"] for each in box.denials(kind="net")) == 20
    assert server.arrivals == []


def test_a_waiting_call_stalls_no_other_and_yields_to_a_signal(box):
    box.write(KEY, "dummy key\n")
    box.configure(filesystem={"ask_read": ["~/.ssh"]})
    script = """
        import os, signal, threading
        def interrupt(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, interrupt)
        def meanwhile():
            open("made", "w").close()
            signal.alarm(1)
        threading.Timer(0.2, meanwhile).start()
        try: open(os.path.expanduser("~/.ssh/id_ed25519"))
        except TimeoutError: print("interrupted", os.listdir())
    """
    assert box.python(script).ok() == "interrupted ['made']\n"


@pytest.mark.promise(4)
@pytest.mark.machines("plain", "docker")
def test_the_sandbox_cannot_answer_its_own_question(box):
    box.write(KEY, "dummy key\n")
    box.configure(mode="permissive", filesystem={"ask_read": ["~/.ssh"]})
    shell = Conversation(box)
    shell.run(f"cat {KEY} >stolen 2>&1 &")
    (question,) = wait_for(shell.questions)
    assert shell.run(f"{box.program} approve {question['id']} --once")[0] != 0
    assert box.read("stolen") == ""
    shell.answer("once")
    wait_for(lambda: box.read("stolen") == "dummy key\n")


@pytest.mark.promise(4)
@pytest.mark.machines("plain", "docker")
def test_on_the_runs_own_terminal_only_the_code_is_a_yes_and_the_child_sees_none_of_it(box, terminal):
    box.write(KEY, "dummy key\n")
    box.configure(filesystem={"ask_read": ["~/.ssh"]})
    script = f": >heard; read go; cat /dev/tty >heard & cat {KEY}; kill $!"
    process = box.start("sh", "-c", script, **terminal.attached)
    terminal.type("go\ny\no\n")
    terminal.expect("allow once")
    assert "dummy key" not in terminal.screen()
    code = re.search(r"o\d{4}", terminal.screen())[0]
    terminal.type(code + "\r")
    terminal.expect("dummy key")
    assert process.wait(60) == 0
    assert code not in box.read("heard")


@pytest.mark.promise(1)
@pytest.mark.parametrize("setting", ["deny", "ask"])
@pytest.mark.machines("plain", "docker")
def test_reading_a_secret_narrows_the_network(box, serve, setting):
    usual, exempt = serve(HttpServer("no.test")), serve(HttpServer("ok.test"))
    box.write(KEY, "dummy key\n")
    narrowing = {"after_secret_read": setting, "after_secret_read_allow": [exempt.endpoint]}
    box.configure(
        network=network(usual.endpoint, exempt.endpoint, **narrowing), filesystem={"ask_read": ["~/.ssh"]}
    )
    shell = Conversation(box)
    assert worked(shell.run(fetch(usual)))
    shell.send(f"cat {KEY}")
    shell.answer("once")
    assert worked(shell.result())
    shell.send(fetch(usual))
    if setting == "ask":
        shell.answer("deny")
    assert refused(shell.result())
    assert worked(shell.run(fetch(exempt)))
    assert "id_ed25519" in shell.end()
    assert len(usual.requests) == 1


def test_allow_takes_effect_in_a_run_under_way_or_says_that_it_cannot(box, serve):
    server = serve(HttpServer())
    box.policy(network=network(), filesystem={"deny_write": ["docs"]}, commands={"deny": ["uname"]})
    box.mkdir("docs")
    shell = Conversation(box)
    for command, words in (
        (fetch(server), [server.endpoint]),
        ("echo x >docs/a && cat docs/a", ["--write", "docs/a"]),
        ("uname -s", ["--exec", "uname -s"]),
    ):
        assert refused(shell.run(command))
        told = box.pinfold("allow", *words)
        assert told.returncode == 0 and "restart" not in told.stdout + told.stderr
        assert worked(shell.run(command))
    assert refused(shell.run("touch ../outside/late"))
    assert "restart" not in box.pinfold("allow", "--write", box.outside).ok()
    assert shell.run("touch ../outside/late")[0] == 0
    assert "restart" in box.pinfold("allow", "--read", "~").ok()
    assert refused(shell.run("touch ../never"))
    said = shell.end()
    assert said.count("(allowed since)") == 4 and re.findall(r"pinfold allow .*/(\w+)", said) == ["never"]


@pytest.mark.promise(7)
@pytest.mark.machines("plain", "docker")
def test_an_unlisted_port_of_the_hosts_is_logged_with_the_line_that_allows_it(box, serve):
    server = serve(TcpServer())
    box.policy()
    tries = {"host": f"socket.create_connection(('127.0.0.1', {server.port})).recv(1)"}
    closed = {"closed": "socket.create_connection(('127.0.0.1', 9))"}
    assert box.attempt(tries | closed) == {"host": "ECONNREFUSED", "closed": "ECONNREFUSED"}
    assert [(each["target"], each["port"]) for each in box.denials()] == [("localhost", server.port)]
    box.pinfold(*re.search(r"pinfold (allow \S+)", box.pinfold("log").ok())[1].split()).ok()
    assert box.attempt(tries) == {"host": "ok"}


@pytest.mark.machines("plain", "docker")
def test_ending_a_run_withdraws_its_questions(box):
    box.configure(commands={"ask": ["uname"]})
    shell = Conversation(box)
    shell.send("uname")
    wait_for(shell.questions)
    shell.process.send_signal(signal.SIGTERM)
    assert shell.process.wait(60) == 128 + signal.SIGTERM
    assert shell.questions() == []
    assert [each["answer"]["choice"] for each in box.denials()] == ["closed"]
