"""One OAuth sign-in: its tokens as they are kept outside, and their renewal.

A provider retires a refresh token when it is used. So the store is read again under the agent's locks before
one is spent, and its successor goes to the disk before anything else happens: first as a spare in the state
folder, from which any run completes a renewal that was cut short.
"""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from egress.inspect.secrets import PUBLIC_PREFIXES
from pinfold.accounts.agents.stores import File, Keychain, SignInStore, locked
from pinfold.accounts.supply import claims
from pinfold.policy.settings import SignInLayout

VERSION = 1  # Of a spare, and of a sign-in that was made inside.
# Agents renew five minutes ahead. They must not be told that a token is good which they hold to be due.
DUE_SECONDS = 600
# The tree can ask as often as it likes. A token that has not expired is replaced at most this often.
PAUSE_SECONDS = 30
SLOW_STORE_SECONDS = 30
# An agent outside that has spent the token first needs a moment to save the next.
RIVAL_SECONDS = 3
USUAL_LIFETIME = 3600
CANNOT_SAVE = "it could not be saved. Run the agent outside once"

SignInDocument = dict[str, Any]
# Sends a renewal with this refresh token, and gives the provider's status and answer.
SendRenewal = Callable[[str], tuple[int, bytes]]


class Tokens(NamedTuple):
    """A sign-in's OAuth tokens.

    `expires` is in seconds since 1970, or 0 if it is not known. Printing these shows none.
    """

    access: str = ""
    refresh: str = ""
    identity: str = ""
    expires: float = 0
    scope: str = ""

    def __repr__(self) -> str:
        return "Tokens(...)"


class SignInLocation(NamedTuple):
    """Where a sign-in is kept: in the file at `path`, which is free of links, or in a user's keychain."""

    layout: SignInLayout
    path: str
    spare: str
    may_write: bool = True
    keychain_user: str = ""

    def store(self) -> SignInStore:
        user = self.keychain_user
        return Keychain(self.layout.keychain, user) if user else File(self.path, self.may_write)


class Unsaved(NamedTuple):
    """Tokens that are to go into the store, as long as that has the refresh token `spent`."""

    spent: str
    tokens: Tokens


class RenewalOutcome(NamedTuple):
    """How a renewal went. Without a `status`, the provider was not asked or gave no answer."""

    status: int = 0
    answer: bytes = b""
    unsaved: Unsaved | None = None
    problem: str = ""


def look_up(document: Any, key: str) -> Any:
    for name in key.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def put(document: SignInDocument, key: str, value: Any) -> None:
    *above, last = key.split(".")
    for name in above:
        if not isinstance(document.get(name), dict):
            document[name] = {}
        document = document[name]
    document[last] = value


def parse(content: bytes) -> SignInDocument | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(content), dict):
            return document
    return None


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else 0


def stored_tokens(document: SignInDocument, layout: SignInLayout) -> Tokens:
    access, refresh, identity = (
        _text(look_up(document, key)) for key in (layout.access, layout.refresh, layout.identity)
    )
    expires = _number(look_up(document, layout.expires)) / 1000 or _number(claims(access).get("exp"))
    scope = look_up(document, layout.scope)
    scope = " ".join(map(str, scope)) if isinstance(scope, list) else _text(scope)
    return Tokens(access, refresh, identity, expires, scope)


def issued_tokens(answer: SignInDocument, before: Tokens) -> Tokens:
    """A provider leaves out what has not changed."""
    access, lifetime = _text(answer.get("access_token")), _number(answer.get("expires_in"))
    return Tokens(
        access or before.access,
        _text(answer.get("refresh_token")) or before.refresh,
        _text(answer.get("id_token")) or before.identity,
        time.time() + lifetime if lifetime else _number(claims(access).get("exp")),
        _text(answer.get("scope")) or before.scope,
    )


def put_tokens(document: SignInDocument, layout: SignInLayout, tokens: Tokens) -> None:
    values = {
        layout.access: tokens.access,
        layout.refresh: tokens.refresh,
        layout.identity: tokens.identity,
        layout.expires: int(tokens.expires * 1000),
    }
    for key, value in values.items():
        if key and value:
            put(document, key, value)


def disguised(token: str, inside: str) -> str:
    """Agents read the account and the expiry from a JSON Web Token, which is useless unsigned."""
    if claims(token):
        return f"{token.rpartition('.')[0]}.{inside}"
    return token and next((prefix for prefix in PUBLIC_PREFIXES if token.startswith(prefix)), "") + inside


class SignIn:
    """One OAuth sign-in, which this reads, renews and saves.

    Its methods may be called from any thread. The tree knows it by tokens that end in `stand_in`. `complain`
    is told of a renewal that could not be saved.
    """

    def __init__(
        self, place: SignInLocation, stand_in: str = "", complain: Callable[[str], None] = lambda _: None
    ) -> None:
        self.place, self.stand_in = place, stand_in
        self._store, self._layout, self._complain = place.store(), place.layout, complain
        self._spare = File(place.spare)
        self._document: SignInDocument = {}
        self._read = self._renewed = -math.inf
        self._given = self._refused = ""
        self._unsaved: Unsaved | None = None  # While saving fails. Each request tries again.
        self._has_complained = False
        self._lock = threading.RLock()

    def document(self, fresh: bool = False) -> SignInDocument:
        with self._lock:
            if fresh or not self._store.is_slow or abs(time.time() - self._read) > SLOW_STORE_SECONDS:
                content, self._read = self._store.read(), time.time()
                # An agent outside may be writing the file, and a keychain may be locked.
                if (document := parse(content)) is not None or not self._is_there():
                    self._document = document or {}
            return self._document

    def tokens(self, fresh: bool = False) -> Tokens:
        with self._lock:
            stored = stored_tokens(self.document(fresh), self._layout)
            return self._unsaved[1] if self._unsaved and self._unsaved[0] == stored.refresh else stored

    def disguise(self, tokens: Tokens) -> Tokens:
        access, refresh, identity = (disguised(token, self.stand_in) for token in tokens[:3])
        return tokens._replace(access=access, refresh=refresh, identity=identity)

    def supply(self, refused: bool) -> str:
        self.complete()
        with self._lock:
            if refused:
                self._refused = self._given
            self._given = self.tokens(fresh=refused).access
            return self._given and f"Bearer {self._given}"

    def complete(self) -> None:
        """Saves what a renewal has left unsaved, in this run or another."""
        with contextlib.suppress(TypeError, LookupError):
            spare = parse(self._spare.read()) or {}
            if spare["v"] == VERSION:
                self._unsaved = Unsaved(spare["spent"], Tokens(*spare["tokens"]))
        if unsaved := self._unsaved:
            self._save(unsaved)

    def renew(self, spend: Callable[[Tokens], RenewalOutcome]) -> Tokens | tuple[int, SignInDocument]:
        """Good tokens, or the provider's refusal. `spend` has that method called. Raises OSError."""
        self.complete()
        if not self._is_due(before := self.tokens(fresh=True)):
            return before
        if self._unsaved:
            raise PermissionError(0, CANNOT_SAVE)
        status, answer, self._unsaved, problem = spend(before)
        self.complete()
        if problem:
            raise OSError(0, problem)
        if status == 200:
            self._renewed = time.time()
        if status in (0, 200):
            return self.tokens(fresh=True)
        for _ in range(RIVAL_SECONDS * 10 if status in (400, 401) else 0):
            if (now := self.tokens(fresh=True)).refresh not in ("", before.refresh):
                return now
            time.sleep(0.1)
        return status, parse(answer) or {}

    def spend(self, seen: Tokens, send: SendRenewal) -> RenewalOutcome:
        """Asks the provider for new tokens, unless somebody has replaced those `seen`. Raises OSError."""
        layout, folder = self._layout, os.path.dirname(os.path.realpath(self._layout.file))
        for each in (folder, os.path.dirname(self.place.spare)):
            os.makedirs(each, 0o700, exist_ok=True)
        # Runs of pinfold take turns by the folder, since some agents have no lock.
        with locked("flock", [folder]), locked(layout.lock_kind, layout.locks):
            self.complete()
            if self.tokens(fresh=True)[:2] != seen[:2]:
                return RenewalOutcome()
            if not self._store.can_write(len(self._spell(self.document())) + 64):
                raise PermissionError(0, CANNOT_SAVE)
            status, content = send(seen.refresh)
            if status != 200 or not (answer := parse(content) or {}).get("access_token"):
                return RenewalOutcome(502 if status == 200 else status, content)
            unsaved = Unsaved(seen.refresh, issued_tokens(answer, seen))
            with contextlib.suppress(OSError):
                self._spare.write(json.dumps({"v": VERSION, **unsaved._asdict()}).encode())
            self._save(unsaved)
            return RenewalOutcome(status, unsaved=self._unsaved)

    def replace(self, tokens: Tokens) -> None:
        """For a store of pinfold's own. Raises OSError."""
        document: SignInDocument = {"v": VERSION, self._layout.scope: tokens.scope}
        put_tokens(document, self._layout, tokens)
        with locked("flock", [os.path.dirname(self._layout.file)]):
            self._store.write(self._spell(document))

    def _is_there(self) -> bool:
        return self._store.is_slow or os.path.exists(self._layout.file)

    def _is_due(self, tokens: Tokens) -> bool:
        if not tokens.refresh:
            return False
        if tokens.expires and tokens.expires < time.time() + DUE_SECONDS:
            return True
        is_doubtful = not tokens.expires or tokens.access == self._refused
        return is_doubtful and abs(time.time() - self._renewed) > PAUSE_SECONDS

    def _spell(self, document: SignInDocument) -> bytes:
        spacing: Any = {"separators": (",", ":")} if self._store.is_slow else {"indent": 2}
        return json.dumps(document, **spacing).encode()

    def _save(self, unsaved: Unsaved) -> None:
        """Writes renewed tokens to the store, unless the user has signed in or out since."""
        layout = self._layout
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # To write without the lock is the lesser harm.
                stack.enter_context(locked(layout.lock_kind, layout.write_locks))
            stack.enter_context(self._lock)
            self._unsaved = unsaved
            document = json.loads(json.dumps(self.document(fresh=True)))
            if not document and self._is_there() and parse(self._store.read()) is None:
                return  # It cannot be read just now, which is no sign-out.
            try:
                if stored_tokens(document, layout).refresh == unsaved.spent:
                    put_tokens(document, layout, unsaved.tokens)
                    if layout.renewed:
                        put(document, layout.renewed, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
                    self._store.write(self._spell(document))
                    self._document = document
            except OSError as error:
                if not self._has_complained:
                    self._complain(
                        f"the renewed sign-in could not be saved in {layout.file}: {error.strerror}. "
                        "Mend that and start a run, which tries again, before you use the agent outside."
                    )
                self._has_complained = True
                return
            self._unsaved = None
            with contextlib.suppress(OSError):
                os.unlink(self.place.spare)
