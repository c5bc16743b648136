"""Copies an agent's settings, skills and plugins into the private home, and takes up later changes.

A ledger has each file as it was last handed in. That tells the user's changes from the agent's, so that
neither undoes the other. Nothing here writes outside the private home.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pinfold.home.agents import documents
from pinfold.home.agents.access import PresetReach
from pinfold.home.agents.instructions import without_ours
from pinfold.home.agents.listing import SeedFile
from pinfold.home.masking import Credential
from pinfold.home.masking.masker import address
from pinfold.hostile import HostileFolder, read_real
from pinfold.policy.settings import AgentFiles

LARGEST_FILE = 64 << 20
MOST_BYTES = 1 << 30
# The files in a skill or a plugin that are masked. Its code and prose are copied as they are.
_FORMATS = {
    "dotenv": (".env", ".env.*", "*.env"),
    "npmrc": (".npmrc",),
    "toml": ("*.toml",),
    "json": tuple(
        f"*{word}*.json"
        for word in ("auth", "config", "credential", "extension", "mcp", "secret", "settings", "token")
    ),
}


def _format_of(seed: AgentFiles, name: str) -> str:
    if seed.format or "node_modules/" in name:
        return seed.format or "plain"
    if name.count("/") == 1 and name.endswith((".json", ".jsonc")):
        return "json"
    last = os.path.basename(name or seed.source)
    return next(
        (kind for kind, names in _FORMATS.items() if any(fnmatchcase(last, it) for it in names)), "plain"
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Seeder:
    """Brings the copies of one seed up to date. `moves` maps the user's folders to their paths inside.

    The ledger also lists where a top-level file has a credential or one of the `gateways`, but no
    credential's value. `variables` is as `documents.unmasked` takes it.
    """

    def __init__(
        self,
        seed: AgentFiles,
        home: HostileFolder,
        access: PresetReach,
        workspace: str,
        moves: Mapping[str, str],
        variables: Mapping[str, str],
        gateways: Sequence[str],
    ) -> None:
        self._seed, self._home, self._access = seed, home, access
        self._workspace, self._moves = workspace, moves
        self._variables, self._gateways = variables, gateways

    def update(self, files: Mapping[str, SeedFile], ledger: dict[str, Any], recipe: str) -> Iterator[str]:
        """Copies each file anew if it or the `recipe` has changed. Yields what the user should be told."""
        seed, room = self._seed, MOST_BYTES
        for name in sorted({*files, *ledger, *([""] if seed.set else [])}):
            found, known, inner = files.get(name), ledger.get(name, {}), seed.inner + name
            state = [recipe, found and found.stamp]
            if known.get("from") == state or self._access.is_shown(inner):
                continue
            kind = _format_of(seed, name)
            try:
                content, saved = self._copy(found, kind, room)
            except ValueError as problem:
                yield f"{seed.source}{name} {problem}, so the sandbox does without it or its changes."
                if known or not seed.set:
                    continue
                content, saved = None, []
            room -= len(content or b"")
            is_program = bool(found and found.mode & stat.S_IXUSR)
            if kind in documents.MERGED_FORMATS:
                ledger[name] = {"from": state, "base": self._merge(inner, kind, known.get("base"), content)}
            else:
                yield from self._replace(inner, known, content, 0o700 if is_program else 0o600)
                ledger[name] = {"from": state, "size": len(content or b""), "hash": _digest(content or b"")}
            # What lies deeper may have come with a download, and a stranger's key with it.
            if found and name.count("/") < 2:
                ledger[name]["saved"] = [
                    (name, found.path, ".".join(it.key), it.stand_in, it.place) for it in saved
                ]
            if not (found or seed.set):
                del ledger[name]
                self._remove_empty_folders(inner)

    def credentials(self, name: str, found: SeedFile) -> list[Credential]:
        """Those in one of the user's files, as it is now. Raises ValueError."""
        return self._copy(found, _format_of(self._seed, name), LARGEST_FILE)[1]

    def _copy(self, found: SeedFile | None, kind: str, room: int) -> tuple[bytes | None, list[Credential]]:
        """What the tree may see of a file, and its credentials and gateways. Raises ValueError."""
        if not found or not self._access.allows("read", found.path):
            return None, []
        if (content := read_real(found.path, min(room, LARGEST_FILE))) is None:
            raise ValueError("cannot be read, or is too large to copy")
        if kind == "plain":
            return content, []
        if self._seed.secrets and not content:
            raise ValueError("is empty")  # An agent outside is about to write it.
        if kind in documents.MERGED_FORMATS:
            document = documents.narrowed(documents.parse(kind, content), self._seed, self._workspace)
            content = documents.spell(kind, document)
        for outside, inside in self._moves.items():
            content = content.replace(os.fsencode(f"{outside}/"), os.fsencode(f"{inside}/"))
        if "*" in self._seed.keep:
            return content, []
        copy = documents.masked(kind, content, found.path, self._seed.secrets)
        copy = documents.unmasked(copy, self._seed.keep, self._variables)
        return copy.content, [*copy.credentials, *self._find_gateways(kind, content)]

    def _find_gateways(self, kind: str, content: bytes) -> Iterator[Credential]:
        """Only the masker reads every format. It tells the value of each key that it is made to mask."""
        if any(it.rpartition(".")[2].encode() in content for it in self._gateways):
            for found in documents.masked(kind, content, "", self._gateways).credentials:
                if documents.is_listed(found.key, self._gateways):
                    yield Credential(found.key, "", "", address(found.value))

    def _merge(self, inner: str, kind: str, base: str | None, content: bytes | None) -> str:
        """Gives the next merge's base."""
        users = documents.parse(kind, content or b"")
        result, own = users, self._home.read(inner, LARGEST_FILE)
        try:
            if own is not None:
                before = documents.parse(kind, (base or "").encode())
                result = documents.merged(before, users, documents.parse(kind, own))
        except (ValueError, RecursionError):
            self._home.write(f"{inner}.displaced", own or b"")
        if self._seed.set:
            result = documents.overlaid(result, json.loads(self._seed.set))
        if content is None and not result:
            self._home.remove(inner)
        elif (text := documents.spell(kind, result)) != own:
            self._home.write(inner, text)
        return (content or b"").decode()

    def _replace(
        self, inner: str, known: Mapping[str, Any], content: bytes | None, mode: int
    ) -> Iterator[str]:
        """For a file that has no keys to merge by. What the agent added at the end of its notes stays."""
        own, size = self._home.read(inner, LARGEST_FILE), known.get("size", 0)
        own = own and without_ours(own)
        if own is not None and own != content and _digest(own) != known.get("hash"):
            if content is None or _digest(content) == known.get("hash"):
                return
            if inner.endswith(".md") and _digest(own[:size]) == known.get("hash", _digest(b"")):
                content += own[size:]
            else:
                aside = f"{inner}.displaced-{_digest(own)[:8]}"
                self._home.write(aside, own)
                yield f"you and the agent have both changed {inner}. Its version is now ~/{aside} inside."
        if content is None:
            self._home.remove(inner)
        else:
            self._home.write(inner, content, mode)

    def _remove_empty_folders(self, inner: str) -> None:
        while (inner := os.path.dirname(inner)).startswith(f"{self._seed.inner}/"):
            if (status := self._home.status(inner)) and stat.S_ISDIR(status.st_mode):
                self._home.remove(inner)
