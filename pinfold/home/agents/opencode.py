"""Exchanges this project's sessions between opencode's database inside and the user's.

The user's has every project's sessions, and tokens too, so rows are copied and never the file.
"""

import itertools
import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pinfold.home.agents import databases
from pinfold.home.agents.databases import Database, DatabaseCopy, Row
from pinfold.hostile import HostileFolder
from pinfold.policy.settings import Settings
from pinfold.policy.site import within

_NO_PROJECT = "global"
_TIMES = ("time_created", "time_updated")
# The columns that come back. Not among them: a session's permissions, and a project's start-up commands.
_RETURNING = {
    "session": ("id", "project_id", "parent_id", "slug", "directory", "path", "title", "version", *_TIMES),
    "message": ("id", "session_id", "data", *_TIMES),
    "part": ("id", "message_id", "session_id", "data", *_TIMES),
}
# The tables that go in, each with the column that names the session.
_ENTERING = {
    **dict.fromkeys(("message", "part", "todo", "session_message"), "session_id"),
    **dict.fromkeys(("event_sequence", "event"), "aggregate_id"),
}


def exchange(
    source: str,
    home: HostileFolder,
    inner: str,
    starts: Sequence[str],
    ledger: dict[str, Any],
    directions: Collection[str],
    settings: Settings,
) -> None:
    """Copies sessions "back", "in" or both. No agent may be running inside. Raises OSError.

    `starts` are as in `SessionLayout`. The `ledger` has the sessions that both sides have had, so that a
    deleted one does not return.
    """
    with databases.copied(home, inner, settings) as inside, databases.opened(source, settings) as real:
        kinds = {it["name"]: it["type"] for it in inside.execute("SELECT * FROM sqlite_master")}
        if not kinds:
            ledger.clear()
        elif any(kinds[table] != "table" for table in _RETURNING):
            raise sqlite3.DatabaseError
        elif "back" in directions:
            returned = _carry_back(inside, real, starts, ledger)
            real.commit()
            ledger |= dict.fromkeys(returned)
        if "in" not in directions:
            return
        real.execute("BEGIN")  # One consistent view, though an agent outside may be writing.
        if not kinds:
            _copy_schema(real, inside)
        entered = _hand_in(real, inside, starts[0], ledger)
    ledger |= dict.fromkeys(entered)


def _select(database: Database, table: str, column: str, value: object) -> list[Row]:
    return list(database.execute(f"SELECT * FROM {table} WHERE {column} = ?", (value,)))


def _columns(database: Database, table: str) -> set[str]:
    return {it["name"] for it in database.execute(f"PRAGMA table_info({table})")}


def _insert(database: Database, table: str, rows: Iterable[Row], conflict: str = "IGNORE") -> None:
    """Leaves out the columns that the table lacks. No column's name may come from the sandbox."""
    columns = _columns(database, table)
    shapes = itertools.groupby(rows if columns else (), lambda row: [name for name in row if name in columns])
    for names, alike in shapes:
        listed, marks = ", ".join(f'"{name}"' for name in names), ", ".join("?" * len(names))
        values = ([row[it] for it in names] for row in alike)
        database.executemany(f"INSERT OR {conflict} INTO {table} ({listed}) VALUES ({marks})", values)


def _sessions(database: Database, workspace: str) -> dict[str, Row]:
    rows = database.execute("SELECT * FROM session")
    return {row["id"]: row for row in rows if within(os.path.normpath(row["directory"]), workspace)}


def _touch(database: Database, session: Row) -> None:
    query = "UPDATE session SET time_updated = ? WHERE id = ? AND time_updated < ?"
    database.execute(query, [session[it] for it in ("time_updated", "id", "time_updated")])


def _copy_schema(real: sqlite3.Connection, inside: DatabaseCopy) -> None:
    for row in real.execute(
        "SELECT * FROM sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite%'"
    ).fetchall():
        inside.execute(row["sql"])
        if row["name"] in ("migration", "data_migration", "__drizzle_migrations"):
            _insert(inside, row["name"], real.execute(f"SELECT * FROM {row['name']}"))


def _hand_in(
    real: sqlite3.Connection, inside: DatabaseCopy, workspace: str, known: Collection[str]
) -> list[str]:
    present, entered = _sessions(inside, workspace), []
    for name, session in _sessions(real, workspace).items():
        if name in known and (
            name not in present or present[name]["time_updated"] == session["time_updated"]
        ):
            continue
        projects = _select(real, "project", "id", session["project_id"])
        _insert(inside, "project", [it | {"worktree": workspace, "sandboxes": "[]"} for it in projects])
        _insert(inside, "session", [session])
        _touch(inside, session)
        for table, column in _ENTERING.items():
            if _columns(real, table):
                _insert(inside, table, _select(real, table, column, name), "REPLACE")
        entered.append(name)
    return entered


def _carry_back(
    inside: DatabaseCopy, real: sqlite3.Connection, starts: Sequence[str], known: Collection[str]
) -> list[str]:
    """Only adds rows, and only to sessions that are this project's in the user's database."""

    def add(table: str, rows: Iterable[Row]) -> None:
        _insert(real, table, ({it: row[it] for it in _RETURNING[table] if it in row} for row in rows))

    workspace = starts[0]
    present, returned = _sessions(real, workspace), []
    for name, session in _sessions(inside, workspace).items():
        texts = (session.get(it) for it in _RETURNING["session"] if it not in _TIMES)
        if any(type(session[it]) is not int for it in _TIMES) or not all(
            isinstance(it, str | None) for it in texts
        ):
            continue
        if name not in present:
            if name in known or session["directory"] not in starts or _select(real, "session", "id", name):
                continue
            if not _claim_project(real, session, workspace, present.values()):
                continue
            add("session", [session])
        _touch(real, session)
        add("message", _added_rows(inside, real, "message", name))
        messages = set(_ids(real, "message", name))
        add("part", (it for it in _added_rows(inside, real, "part", name) if it["message_id"] in messages))
        returned.append(name)
    return returned


def _ids(database: Database, table: str, session: str) -> list[object]:
    return [it["id"] for it in database.execute(f"SELECT id FROM {table} WHERE session_id = ?", (session,))]


def _added_rows(inside: DatabaseCopy, real: sqlite3.Connection, table: str, session: str) -> list[Row]:
    """The session's rows that only the copy has. It may answer with any, so each is checked here."""
    present = set(_ids(real, table, session))
    wanted = ((it,) for it in _ids(inside, table, session) if it not in present)
    rows = inside.executemany(f"SELECT * FROM {table} WHERE id = ?", wanted)
    return [it for it in rows if it["session_id"] == session and _is_conversation(it)]


def _claim_project(real: sqlite3.Connection, session: Row, workspace: str, ours: Iterable[Row]) -> bool:
    """Whether the session's project is this one. If the user's database has none of that name, it gets it."""
    name = session["project_id"]
    new = {"id": name, "worktree": "/" if name == _NO_PROJECT else workspace, "sandboxes": "[]"}
    _insert(real, "project", [new | {it: session[it] for it in _TIMES}])
    folders = [
        it
        for row in _select(real, "project", "id", name)
        for it in (row["worktree"], *json.loads(row["sandboxes"]))
    ]
    return name == _NO_PROJECT or workspace in folders or any(it["project_id"] == name for it in ours)


def _is_conversation(row: Row) -> bool:
    """Not a `patch`, whose files an undo outside would delete, nor a `subtask`, which is run on resuming."""
    try:
        return json.loads(row["data"]).get("type") not in ("patch", "subtask")
    except (ValueError, AttributeError, RecursionError):
        return False
