"""Keeps outside the tokens that an LFS server issues in its answer to a batch. See git-lfs's "Batch API".

The tree gets a ticket in their place: the action's headers and query, encrypted, and good for that one method
and URL. GitLab's token would also push, and a server may send the user's own password back.
"""

import base64
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from egress.rules.accounts import CREDENTIAL_HEADERS
from egress.rules.forges import plain_path

PREFIX = "Bearer pinfold_stand_in_lfs_"
METHODS = {"download": "GET", "upload": "PUT", "verify": "POST"}
# The client acts on these.
OPEN_HEADERS = r"(?i)accept|content-(type|length|md5)|transfer-encoding"
# An object store's signature holds for one request, as a signed link does, and opens nothing else.
SIGNATURE = r"(?i)(AWS|AWS4-\S+|GOOG4-\S+|SharedKey\w*) .*"
UNREADABLE = "the LFS server's answer cannot be read, and may hold a token"
# Only these fields of an answer, an object and an action pass. A token could be in any other.
_ANSWER = ("transfer", "hash_algo", "message", "documentation_url", "request_id")
_OBJECT, _ACTION = ("oid", "size", "authenticated", "error"), ("href", "header", "expires_in", "expires_at")
_NONCE_BYTES = 12


class WebOrigin(NamedTuple):
    """The scheme, host and port to which a request goes."""

    tls: bool
    host: str
    port: int


class Issued(NamedTuple):
    """What a ticket stands for."""

    headers: dict[str, str]
    query: str


def is_batch(method: str, target: str) -> bool:
    """However the path is spelled."""
    return method.upper() == "POST" and bool(re.search("objects/.*batch", unquote(target).lower()))


def has_token(headers: dict[str, str]) -> bool:
    named = (it for name, it in headers.items() if re.fullmatch(f"(?i)(?!x-amz-){CREDENTIAL_HEADERS}", name))
    return any(it and not re.fullmatch(SIGNATURE, it) for it in named)


def _only(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: it for name, it in fields.items() if name in names}


class Tickets:
    """The tokens that LFS servers have issued, for which the tree has stand-ins.

    `is_served` says whether the requests to an origin come through this process.
    """

    def __init__(self, is_served: Callable[[WebOrigin], bool]) -> None:
        self._is_served, self._cipher = is_served, AESGCM(os.urandom(32))

    def redeem(self, origin: WebOrigin, method: str, target: str, authorization: str) -> Issued | None:
        if not authorization.startswith(PREFIX) or "?" in target:
            return None
        try:
            encrypted = base64.urlsafe_b64decode(authorization.removeprefix(PREFIX) + "==")
            use = repr((origin, method, plain_path(target))).encode()
            return Issued(
                *json.loads(self._cipher.decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], use))
            )
        except (ValueError, InvalidTag):
            return None

    def conceal(self, content: bytes, is_users: bool) -> tuple[bytes | None, set[str]]:
        """A batch's answer with tickets, and why any object has an error instead.

        It is written anew from what was understood, or is None if it cannot be read. If the batch was not the
        user's, a token that cannot be kept outside is left as it is.
        """
        try:
            answer = json.loads(content)
            shown, objects, problems = _only(answer, _ANSWER), [], set()
            for each in answer.get("objects") or ():
                given = each.get("actions") or each.get("_links") or {}
                actions = {name: _only(action, _ACTION) for name, action in given.items() if action}
                found = [
                    self._conceal_action(METHODS.get(name, ""), action) for name, action in actions.items()
                ]
                objects.append(each := _only(each, _OBJECT))
                if is_users and (problem := next(filter(None, found), "")):
                    each["error"] = {"code": 403, "message": f"Blocked by pinfold: {problem}"}
                    problems.add(problem)
                elif actions:
                    each["actions"] = actions
            return json.dumps(shown | {"objects": objects}).encode(), problems
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None if is_users else content, set()

    def _conceal_action(self, method: str, action: dict[str, Any]) -> str:
        """Changes the action. Gives why a credential is still in it, if one is."""
        url, given = urlsplit(action.get("href") or ""), action.get("header") or {}
        tls = url.scheme == "https"
        origin = WebOrigin(tls, url.hostname or "", url.port or (443 if tls else 80))
        hidden = {
            name.lower(): it for name, it in given.items() if it and not re.fullmatch(OPEN_HEADERS, name)
        }
        # A server may build the URL from the object's name, which the tree has chosen.
        path = plain_path(f"{url.path}?{url.query}")
        if "@" in url.netloc or (not path and has_token(hidden)):
            return f"the LFS server gave a credential with an ambiguous address at {origin.host}"
        if not (path and self._is_served(origin)):
            table = f'[[http]] with host = "{origin.host}" and allow = ["* /**"]'
            return f"LFS has a token for {origin.host}. To keep it outside, add {table}" * has_token(hidden)
        if hidden or url.query:
            nonce, plain = os.urandom(_NONCE_BYTES), json.dumps(Issued(hidden, url.query)).encode()
            encrypted = nonce + self._cipher.encrypt(nonce, plain, repr((origin, method, path)).encode())
            kept = {name: it for name, it in given.items() if re.fullmatch(OPEN_HEADERS, name)}
            ticket = PREFIX + base64.urlsafe_b64encode(encrypted).decode().rstrip("=")
            action.update(href=url._replace(query="").geturl(), header={**kept, "Authorization": ticket})
        return ""
