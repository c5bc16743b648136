"""Where the agents that keep one JSON Lines file for each session put it, and what is in its records."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pinfold.hostile import HostileFolder
from pinfold.policy.settings import project_name
from pinfold.policy.site import within

TranscriptLine = dict[str, Any]
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class SessionLayout:
    """One agent's way of storing sessions. A session has one `key` on both sides, by default its path.

    A side is a folder and the `top` of the sessions in it. `starts` are the workspace and the folder in it
    that the run was started from. Only a session in one of those comes back: in a folder of the tree's
    choice, the agent outside would find settings that the tree wrote.
    """

    def __init__(self, starts: Sequence[str]) -> None:
        self.starts, self.workspace = starts, starts[0]

    def find(self, side: HostileFolder, top: str) -> Iterator[tuple[str, str]]:
        """The key and the path of each session that may be this project's."""
        raise NotImplementedError

    def place(self, side: HostileFolder, top: str, key: str) -> tuple[str, dict[str, bytes]]:
        """The path for a new session, and the files that must be there with it."""
        return f"{top}/{key}", {}

    def folder_of(self, key: str, record: TranscriptLine) -> object:
        """The session's working folder, if this record names it."""
        raise NotImplementedError

    def may_return(self, key: str, folder: str) -> bool:
        """Whether a session that is new inside would land among this project's."""
        return True

    def entering(self, content: bytes) -> bytes:
        """Lines of the user's transcript, as the agent inside gets them."""
        return content

    def returning(self, record: TranscriptLine) -> TranscriptLine | None:
        """A record as it may come back: the conversation, without what would set a later session up."""
        return record


class ClaudeCode(SessionLayout):
    """Claude Code's sessions: `projects/NAME/UUID.jsonl`. `app/two` and `app-two` have the same NAME."""

    _LONGEST_NAME = 200  # A longer one is cut, and gets a hash.
    _CONVERSATION = ("user", "assistant", "system", "attachment", "summary", "custom-title", "ai-title")
    _RESUMED = ("command_permissions", "goal_status", "hook_deferred_tool")  # Would take effect on resuming.

    def find(self, side: HostileFolder, top: str) -> Iterator[tuple[str, str]]:
        start = project_name(self.workspace)[: self._LONGEST_NAME]
        for folder in (it for it in side.names(top) if f"{it}-".startswith(f"{start}-")):
            for name in side.names(f"{top}/{folder}"):
                if re.fullmatch(rf"{_UUID}\.jsonl", name):
                    yield f"{folder}/{name}", f"{top}/{folder}/{name}"

    def folder_of(self, key: str, record: TranscriptLine) -> object:
        return record.get("cwd")

    def may_return(self, key: str, folder: str) -> bool:
        name, longest = project_name(folder), self._LONGEST_NAME
        start = f"{name}/" if len(name) <= longest else f"{name[:longest]}-"
        return key.startswith(start)

    def returning(self, record: TranscriptLine) -> TranscriptLine | None:
        if record.get("type") not in self._CONVERSATION:
            return None
        attachment = record.get("attachment")
        if isinstance(attachment, dict) and attachment.get("type") in self._RESUMED:
            record["attachment"] = {
                "type": "command_permissions",
                "allowedTools": [],
            }  # It is a link in a chain.
        return {name: value for name, value in record.items() if name != "permissionMode"}


class Codex(SessionLayout):
    """Codex's sessions: `sessions/YEAR/MONTH/DAY/rollout-TIME-UUID.jsonl`, for all projects together.

    A resumed session takes its sandbox from its records, not from config.toml. So they are rewritten each
    way: inside there is none, and a session that comes back is read-only until the user says otherwise.
    """

    _INSIDE: Mapping[str, Any] = {
        "permission_profile": {"type": "disabled"},
        "sandbox_policy": {"type": "danger-full-access"},
    }
    _OUTSIDE: Mapping[str, Any] = {
        "permission_profile": {
            "type": "managed",
            "file_system": {
                "type": "restricted",
                "entries": [{"path": {"type": "special", "value": {"kind": "root"}}, "access": "read"}],
            },
            "network": "restricted",
        },
        "sandbox_policy": {"type": "read-only"},
        "approval_policy": "on-request",
        "approvals_reviewer": "user",
        "requested_approvals_reviewer": "user",
        "approved_command_prefixes": [],
    }
    _DROPPED = ("active_permission_profile", "file_system_sandbox_policy", "dynamic_tools")

    def find(self, side: HostileFolder, top: str) -> Iterator[tuple[str, str]]:
        days = [top]
        for _ in ("year", "month", "day"):
            days = [f"{above}/{it}" for above in days for it in side.names(above) if it.isdecimal()]
        for day in days:
            for name in side.names(day):
                if name.startswith("rollout-") and name.endswith(".jsonl"):
                    yield f"{day[len(top) + 1 :]}/{name}", f"{day}/{name}"

    def folder_of(self, key: str, record: TranscriptLine) -> object:
        payload = record.get("payload")
        return payload.get("cwd") if isinstance(payload, dict) and f"-{payload.get('id')}" in key else None

    def may_return(self, key: str, folder: str) -> bool:
        return bool(re.fullmatch(rf"\d{{4}}/\d\d/\d\d/rollout-[\dT-]{{19}}-{_UUID}\.jsonl", key, re.ASCII))

    def entering(self, content: bytes) -> bytes:
        def enter(line: bytes) -> bytes:
            return spell(self._rewritten(it, self._INSIDE) for it in records(line)) or line

        lines = content.splitlines(keepends=True)
        return b"".join(
            enter(it) if b'"permission_profile"' in it or b'"sandbox_policy"' in it else it for it in lines
        )

    def returning(self, record: TranscriptLine) -> TranscriptLine | None:
        payload = record.get("payload")
        # Codex's parser would take a list for a table too.
        if not isinstance(payload, dict) or not isinstance(payload.get("thread_settings", {}), dict):
            return None
        if record.get("type") == "session_meta":
            payload["memory_mode"] = "disabled"  # Or Codex would distil it into notes for every session.
        roots = dict.fromkeys(("runtime_workspace_roots", "workspace_roots"), (self.workspace,))
        try:
            return record | {"payload": self._rewritten(payload, {**self._OUTSIDE, **roots})}
        except RecursionError:
            return None

    def _rewritten(self, value: Any, settings: Mapping[str, Any], name: str = "") -> Any:
        if name in settings:
            return settings[name]
        if isinstance(value, dict):
            return {it: self._rewritten(value[it], settings, it) for it in value if it not in self._DROPPED}
        if isinstance(value, list):
            return [self._rewritten(it, settings) for it in value]
        if name == "cwd" and isinstance(value, str) and value.startswith("/"):
            return value if value in self.starts else self.workspace
        return value


class GeminiCli(SessionLayout):
    """Gemini CLI's sessions: `tmp/NAME/chats/session-*.jsonl`.

    Each side picks its own NAME, and marks it with the project.
    """

    def _projects(self, side: HostileFolder, top: str) -> dict[str, str]:
        marks = ((it, side.read(f"{top}/{it}/.project_root", 4096)) for it in sorted(side.names(top)))
        return {os.fsdecode(mark).strip(): f"{top}/{name}" for name, mark in marks if mark}

    def find(self, side: HostileFolder, top: str) -> Iterator[tuple[str, str]]:
        for project, folder in self._projects(side, top).items():
            for name in side.names(f"{folder}/chats") if within(project, self.workspace) else ():
                if re.fullmatch(r"session-[\w-]+\.jsonl", name):
                    yield f"{project}/{name}", f"{folder}/chats/{name}"

    def place(self, side: HostileFolder, top: str, key: str) -> tuple[str, dict[str, bytes]]:
        project, name = os.path.split(key)
        if folder := self._projects(side, top).get(project):
            return f"{folder}/chats/{name}", {}
        mark, last = os.fsencode(project), project_name(os.path.basename(project)).lower()[:40]
        folder = f"{top}/{last}-{hashlib.sha256(mark).hexdigest()[:8]}"
        return f"{folder}/chats/{name}", {f"{folder}/.project_root": mark}

    def folder_of(self, key: str, record: TranscriptLine) -> object:
        return os.path.dirname(key)

    def returning(self, record: TranscriptLine) -> TranscriptLine | None:
        # A resumed session adds `directories` to its workspace.
        tables = (record, record.get("$set"))
        for table in (it for it in tables if isinstance(it, dict)):
            table.pop("directories", None)
        return record


LAYOUTS = {"claude-code": ClaudeCode, "codex": Codex, "gemini-cli": GeminiCli}


def records(content: bytes) -> Iterator[TranscriptLine]:
    """The lines that are JSON objects."""
    for line in re.finditer(rb"[^\n]+", content):
        try:
            record = json.loads(line[0])
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            yield record


def spell(kept: Iterable[TranscriptLine]) -> bytes:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in kept).encode()
