"""Answers the tree's requests to a provider's token endpoint, so that it only ever gets stand-ins.

The real request is made outside. If the tree held that connection, it could hang up between the
old token's end and the new one's arrival, and sign the user out.
"""

import json
import os
import pwd
import sys
import time
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

from egress.inspect.secrets import stand_in
from egress.rules.accounts import Account
from egress.rules.hosts import RuleIndex, parse_rule
from pinfold import places
from pinfold.accounts.agents import sign_in as documents
from pinfold.accounts.agents.sign_in import (
    USUAL_LIFETIME,
    RenewalOutcome,
    SignIn,
    SignInDocument,
    SignInLocation,
    Tokens,
)
from pinfold.accounts.agents.stores import LARGEST_SIGN_IN, Keychain
from pinfold.accounts.supply import LaunchFacts, claims
from pinfold.errors import PinfoldError
from pinfold.home.agents.folders import AgentFolders
from pinfold.log.record import Record
from pinfold.policy.settings import SignInLayout

if TYPE_CHECKING:
    from pinfold.accounts.posting import TokenRequest

# No `scope`: with it, the tree could change what the user's sign-in is good for.
RENEWAL_FIELDS = ("grant_type", "client_id", "client_secret")
# Of a provider's answer these go to the tree as they are. They name the account, and hold no credential.
SHOWN_FIELDS = ("account", "organization")


def read_form(body: str) -> dict[str, str | int]:
    """Agents send JSON or a form."""
    form = documents.parse(body.encode(errors="replace")) or dict(parse_qsl(body))
    return {name: value for name, value in form.items() if type(value) in (str, int)}


def for_tree(tokens: Tokens) -> SignInDocument:
    answer: SignInDocument = {
        "token_type": "Bearer",
        "access_token": tokens.access,
        "refresh_token": tokens.refresh,
        "id_token": tokens.identity,
        "expires_in": int(tokens.expires - time.time()) if tokens.expires else USUAL_LIFETIME,
        "scope": tokens.scope,
    }
    return {name: value for name, value in answer.items() if value}


def refusal(answer: SignInDocument) -> SignInDocument:
    """Only the error's code, which tells a lost sign-in from an outage. Its text may quote a token."""
    error = answer.get("error")
    code = error.get("code") or error.get("type") if isinstance(error, dict) else error
    code = code if isinstance(code, str) and code.replace("_", "").isalpha() and code.islower() else "refused"
    return {"error": {"code": code} if isinstance(error, dict) else code}


class Issuer:
    """Answers the tree's requests to one token endpoint, with stand-ins for the tokens.

    `own` is the sign-in that was made inside, which only this workspace has.
    """

    def __init__(self, url: str, folder: str, launch: LaunchFacts) -> None:
        assert launch.supervisor
        parts, self._supervisor = urlsplit(url), launch.supervisor
        self._url, self._launch, self._host = url, launch, parts.hostname or ""
        self._port = parts.port or 443
        hosts = (parse_rule(f"{self._host}:{self._port}", "allow", url),)
        self.account = Account(self._host, hosts, paths=(parts.path,), issues=True)
        path = os.path.join(os.path.realpath(folder), f"sign-in-{self._host}.json")
        layout = SignInLayout(url, path, "access", "refresh", "identity", "expires", "scope")
        self._sign_ins: list[SignIn] = []
        self.own = self._take_on(f"own {url}", self._place(layout, path))
        if self.own.document().get("v", documents.VERSION) != documents.VERSION:
            raise PinfoldError(
                f"{path} is from another version of pinfold. Use that one, or remove the file."
            )
        self._takes_any = RuleIndex(launch.settings.proxy.agents.allow_any).allows(self._host, self._port)

    def _place(self, layout: SignInLayout, path: str, keychain_user: str = "") -> SignInLocation:
        spare = places.spare_sign_in(self._launch.environ, f"/{path}{keychain_user}")
        return SignInLocation(layout, path, spare, keychain_user=keychain_user)

    def _take_on(self, name: str, place: SignInLocation) -> SignIn:
        self._sign_ins.append(
            added := SignIn(place, stand_in(name, self._launch.salt), self._supervisor.complain)
        )
        added.complete()
        return added

    def add(self, layout: SignInLayout, folders: AgentFolders) -> SignIn:
        """Takes on one of the user's sign-ins, and gives its agent the stand-ins."""
        path = folders.resolve(layout.file)
        place = self._place(layout, path)._replace(may_write=folders.access.allows("write", path or "/"))
        if layout.keychain and path and sys.platform == "darwin":
            user = self._launch.environ.get("USER") or pwd.getpwuid(os.geteuid()).pw_name
            place = self._place(layout, path, user) if Keychain(layout.keychain, user).read() else place
        added = self._take_on(f"{layout.url} {layout.file}", place)
        if inner := folders.inner(layout.file):
            try:
                self._hand_in(added, layout, folders, inner)
            except (OSError, ValueError):
                self._supervisor.complain(f"the sandbox did without the sign-in in {layout.file}.")
        return added

    def _hand_in(self, users: SignIn, layout: SignInLayout, folders: AgentFolders, inner: str) -> None:
        inside = documents.parse(folders.home.read(inner, LARGEST_SIGN_IN) or b"") or {}
        stored, wanted = documents.stored_tokens(inside, layout), users.disguise(users.tokens())
        if stored == wanted or (stored.access.endswith(self.own.stand_in) and self.own.tokens().access):
            return
        table = layout.access.rpartition(".")[0]
        if wanted.access:
            from pinfold.home.agents.documents import masked

            secrets = [key for key in (layout.access, layout.refresh, layout.identity) if key]
            copy = json.loads(masked("json", json.dumps(users.document()).encode(), inner, secrets).content)
            if table:
                documents.put(inside, table, documents.look_up(copy, table))
            else:
                inside = copy
            documents.put_tokens(inside, layout, wanted)
        elif table and stored.access.endswith(users.stand_in):
            inside.pop(table, None)  # The user has signed out.
        else:
            return
        folders.home.write(inner, json.dumps(inside, indent=2).encode())

    def exchange(self, body: str, agent: str) -> tuple[int, str]:
        """The status and the JSON with which to answer a request. `agent` is its User-Agent."""
        from pinfold.accounts import posting

        form, way = read_form(body), self._supervisor.way_to(self._host, self._port)
        request = posting.TokenRequest(self._url, way, form, body.lstrip().startswith("{"), agent)
        presented = str(form.get("refresh_token"))
        sign_in = next((it for it in self._sign_ins if presented.endswith(it.stand_in)), None)

        def send() -> tuple[int, SignInDocument]:
            status, content = posting.post(request)
            answer = documents.parse(content) or {}
            self._keep_from_log(documents.issued_tokens(answer, Tokens()))
            return 502 if status == 200 and not answer.get("access_token") else status, answer

        try:
            if sign_in and form.get("grant_type") == "refresh_token":
                status, answer = self._renew(sign_in, request)
            elif form.get("grant_type") == "authorization_code":
                status, answer = self._sign_in(*send())
            elif self._takes_any:  # No token of the user's is put in, so the answer is the tree's own.
                status, answer = send()
            else:
                raise ValueError(
                    "only a sign-in and the renewal of your own pass. For other credentials, such as a "
                    f'cloud\'s, set accounts.allow_any = ["{self._host}"]'
                )
        except OSError as error:
            raise ValueError(f"the sign-in failed: {error.strerror or type(error).__name__}") from None
        return status, json.dumps(answer if status == 200 else refusal(answer))

    def _keep_from_log(self, tokens: Tokens) -> None:
        for token in tokens[:3]:
            self._supervisor.on_value(token)

    def _renew(self, sign_in: SignIn, request: "TokenRequest") -> tuple[int, SignInDocument]:
        from pinfold.accounts.agents import renewing

        request = request._replace(
            fields={name: it for name, it in request.fields.items() if name in RENEWAL_FIELDS}
        )

        def spend(seen: Tokens) -> RenewalOutcome:
            renewal = renewing.Renewal(sign_in.place, seen, request)
            return renewing.perform_apart(renewal, self._supervisor.import_path)

        if not isinstance(outcome := sign_in.renew(spend), Tokens):
            return outcome
        self._keep_from_log(outcome)
        return (
            (200, for_tree(sign_in.disguise(outcome)))
            if outcome.refresh
            else (400, {"error": "invalid_grant"})
        )

    def _sign_in(self, status: int, answer: SignInDocument) -> tuple[int, SignInDocument]:
        """Any program inside could bring a stranger's code, so a person must say whose account it is."""
        if status != 200:
            return status, answer
        tokens = documents.issued_tokens(answer, Tokens())
        who = claims(tokens.identity).get("email") or documents.look_up(answer, "account.email_address")
        reason = "say yes only if you have just signed in: the sandbox can send anything to this account"
        question = Record("http", self._host, "ask", "sign-in", "built-in", reason, self._port, final=True)
        # An account without a name must not be covered by an earlier answer.
        name = str(who or f"an unnamed account ({os.urandom(2).hex()})")[:200]
        if not self._supervisor.ask(question._replace(operation=f"a sign-in as {name}")):
            return 403, {"error": "access_denied"}
        self.own.replace(tokens)
        shown = {name: answer[name] for name in SHOWN_FIELDS if name in answer}
        return 200, shown | for_tree(self.own.disguise(tokens))
