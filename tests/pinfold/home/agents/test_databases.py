"""A database in the private home is opened only by a process of its own, which the supervisor distrusts."""

import contextlib
import os
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

from pinfold import imports, interpreter
from pinfold.home.agents import databases
from tests.pinfold.home.agents.test_sessions import OPENCODE, SCHEMA, sql

DAMAGED = "a database is busy, damaged or of an unknown kind."
# The real process, with a line of Python that runs before each message that it sends.
MISBEHAVING = """
import os, resource, sys, time
sys.path.insert(0, {root!r})
from fsguard.channel import Channel
from pinfold.home.agents import database_process as entry
from pinfold.home.agents.database_process import *

honest = Channel.send
def send(channel, it):
    say, is_last = lambda *what: honest(channel, *what), isinstance(it, Dump)
    {line}
    say(it)
Channel.send = send
entry.main()
"""


@pytest.fixture
def real(user):
    """The user's database, with a session of this project's and one of another's."""
    app, path = user.workspace, user.write(OPENCODE, "")
    rows = f"""
        INSERT INTO project VALUES ('p', '{app}', '[]', NULL, 1, 1);
        INSERT INTO session VALUES ('ours', 'p', '{app}', NULL, 1, 1), ('theirs', 'q', '/other', NULL, 1, 1);
        INSERT INTO message VALUES ('first', 'ours', '{{}}');
    """
    sql(path, SCHEMA + rows)
    return path


def add(path, name):
    sql(path, f"INSERT INTO message VALUES ('{name}', 'ours', '{{}}'); UPDATE session SET time_updated = 2;")


def messages(path):
    return sorted(it for (it,) in sql(path, "SELECT id FROM message"))


def misbehave(monkeypatch, line):
    source = MISBEHAVING.format(root=imports.ROOT, line=line)
    monkeypatch.setattr(interpreter, "command_for", lambda *_, only: [sys.executable, "-c", source])


def as_if_killed(path, script):
    """Leaves the script's changes in the log alone."""
    log = Path(f"{path}-wal")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(f"PRAGMA journal_mode = WAL; {script}")
        left = path.read_bytes(), log.read_bytes()
    path.write_bytes(left[0])
    log.write_bytes(left[1])


def test_rows_in_the_log_come_back_and_stay_inside(user, real, monkeypatch):
    with user.run("opencode") as home:
        inside = home / OPENCODE
        as_if_killed(inside, "INSERT INTO message VALUES ('logged', 'ours', '{}'), ('own', 'other', '{}');")
        assert b"logged" not in inside.read_bytes()
        opened, connect = [], sqlite3.connect
        monkeypatch.setattr(sqlite3, "connect", lambda it, **rest: opened.append(it) or connect(it, **rest))
    assert opened == [f"file:{real}?mode=rw"]
    assert not user.said and messages(real) == ["first", "logged"]
    add(real, "later")
    with user.run("opencode"):
        assert not os.path.exists(f"{inside}-wal")
        assert messages(inside) == ["first", "later", "logged", "own"]
        assert sql(inside, "PRAGMA integrity_check") + sql(inside, "PRAGMA journal_mode") == [
            ("ok",),
            ("wal",),
        ]


def test_values_of_each_type_and_many_rows_travel_unchanged(user, real):
    many = (
        "WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 300) INSERT INTO message SELECT {}, 'ours',"
    )
    many += " json_object('text', hex(randomblob(5000)) || 'é😀') FROM n;"
    values = "(x'00ff', 'ours', x'7b7d'), (1.0, 'ours', '{}'), (-9223372036854775808, 'ours', '{}')"
    others = "(x'ff00', 'ours', x'7b7d'), (9e999, 'ours', '{}'), ('a' || char(0) || 'b', 'ours', '{}')"
    everything = "SELECT typeof(id), typeof(data), * FROM message ORDER BY id"
    sql(real, many.format("'out' || i") + f"INSERT INTO message VALUES {values};")
    with user.run("opencode") as home:
        assert sql(home / OPENCODE, everything) == sql(real, everything)
        sql(home / OPENCODE, many.format("'in' || i") + f"INSERT INTO message VALUES {others};")
    assert len(rows := sql(real, everything)) == 607 and rows == sql(home / OPENCODE, everything)


def test_codexs_index_inside_is_told_of_a_session_that_goes_in(user):
    with user.run("codex") as home:
        (home / ".codex").mkdir(exist_ok=True)
        index = home / ".codex/state_5.sqlite"
        as_if_killed(index, "CREATE TABLE backfill_state AS SELECT 'complete' status, NULL last_watermark;")
    name = "sessions/2026/01/02/rollout-2026-01-02T03-04-05-a.jsonl"
    user.write(f".codex/{name}", f'{{"payload": {{"id": "a", "cwd": "{user.workspace}"}}}}\n')
    with user.run("codex"):
        assert not user.said and sql(index, "SELECT * FROM backfill_state") == [("pending", name[:-1])]


@pytest.mark.parametrize(
    "line",
    [
        "os._exit(1)",
        "os.write(0, b'nonsense')",
        "it = Save()",
        "it = Dump(0)",
        "say(it, [0])",
        "it = Found([[]]) if isinstance(it, Found) else it",
        "it = Found([[2**64 if v == 2 else v for v in r] for r in it.rows]) if isinstance(it, Found) else it",
        "while True: say(Found([['x' * 100_000]]))",
        "if is_last: os._exit(1)",
        "if is_last: say(it), os.write(0, b'SQLite format 3\\0'), os._exit(1)",
        "if is_last: say(Dump(4)), os.write(0, b'junk')",
        "if is_last: say(Dump(-1)), os.write(0, b'SQLite format 3\\0'), os._exit(1)",
        pytest.param("__import__('mmap').mmap(-1, MOST_MEMORY)", marks=pytest.mark.linux),
        "time.sleep(600)",
    ],
)
@pytest.mark.heavy
def test_a_process_that_fails_costs_no_row(user, real, monkeypatch, line):
    with monkeypatch.context() as patch:
        with user.run("opencode") as home:
            add(inside := home / OPENCODE, "inside")
            add(real, "outside")
            sql(real, "UPDATE session SET time_updated = 3;")
            before = inside.read_bytes()
            misbehave(patch, line)
            patch.setattr(databases, "LARGEST_DATABASE", 1 << 20)
            patch.setattr(databases, "MOST_SECONDS", 0.5 if "sleep" in line else 600)
        with user.run("opencode"):
            assert user.said == [f"{real} and its copy in the sandbox may differ: {DAMAGED}"]
    assert inside.read_bytes() == before
    misbehave(monkeypatch, "pass")
    with user.run("opencode"):
        assert not user.said and messages(real) == messages(inside) == ["first", "inside", "outside"]


def test_an_answer_cannot_add_to_another_projects_session(user, real, monkeypatch):
    lie = "[[r[0], 'theirs', r[2]] if r[:2] == ['planted', 'ours'] else r for r in it.rows]"
    with user.run("opencode") as home:
        add(home / OPENCODE, "planted"), add(home / OPENCODE, "honest")
        misbehave(monkeypatch, f"it = Found({lie}) if isinstance(it, Found) else it")
    assert not user.said and messages(real) == ["first", "honest"]


@pytest.mark.parametrize("suffix", ["", "-wal"])
@pytest.mark.parametrize("kind", ["link", "fifo", "large"])
def test_the_process_is_given_only_plain_files(user, real, suffix, kind):
    with user.run("opencode") as home:
        (path := home / (OPENCODE + suffix)).unlink(missing_ok=True)
        if kind == "large":
            path.touch(), os.truncate(path, databases.LARGEST_DATABASE + 1)
        else:
            path.symlink_to(real) if kind == "link" else os.mkfifo(path)
    assert [it.rpartition(": ")[2] for it in user.said] == [
        "the database inside is too large, or is no plain file."
    ]


def test_the_users_database_is_not_opened_if_the_tree_can_write_it(user, real):
    path, data = user.write("data/opencode/opencode.db", ""), str(user.home / "data")
    path.write_bytes(real.read_bytes())
    config = user.write(".config/pinfold/config.toml", f"filesystem.write = ['{path.parent}']")
    with user.run("opencode", XDG_DATA_HOME=data) as home:
        assert not (home / OPENCODE).exists()
        assert ["lets the sandbox write" in it for it in user.said] == [True]
    config.unlink()
    with user.run("opencode", XDG_DATA_HOME=data):
        assert not user.said and messages(home / OPENCODE) == ["first"]


def test_no_process_starts_without_a_database_to_open(user, monkeypatch):
    monkeypatch.setattr(interpreter, "start_helper", lambda *_: pytest.fail("a process was started"))
    for preset in ("opencode", "codex"):
        with user.run(preset):
            pass
        assert not user.said


def test_a_lack_of_threads_costs_no_row(user, real, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, user.run("opencode") as home:
        add(home / OPENCODE, "inside")
        patch.setattr(threading.Timer, "start", refuse)
    assert ["may differ" in it for it in user.said] == [True]
    with user.run("opencode"):
        assert messages(real) == ["first", "inside"]
