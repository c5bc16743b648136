"""The pure decision on a request to a forge: what is judged and logged, and whose credential it gets."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from egress.protocols.git import Push
from egress.rules import forges
from egress.rules.accounts import ForgeRequest
from egress.rules.forges import GitService
from egress.rules.github import routes
from egress.rules.github.operations import REPOSITORY
from egress.rules.hosts import STRICTNESS, RuleIndex, Verdict, built_in
from egress.rules.pushes import RefUpdate
from egress.rules.requests import RequestPolicy
from pinfold.accounts import pushing
from pinfold.accounts.forges import GITHUB, GITHUB_API, guards_github
from pinfold.accounts.https import over_http
from pinfold.accounts.remotes import Remotes
from pinfold.log.record import Record
from pinfold.policy.git_urls import GitUrl
from pinfold.policy.settings import Settings

Signer = GitUrl | Literal["gh"]

OWN = Verdict("allow", "this repository", "built-in", "with your own credential")
ANONYMOUS = Verdict("allow", "not this repository", "built-in", "without your credential")
BEYOND = "it is more than reading this repository, or opening or commenting on its pull requests and issues"
QUESTION = Verdict("ask", "not in accounts.allow", "default", BEYOND, "unlisted")
FOREIGN = Verdict("deny", "not one of this repository's remotes", "default", cause="unlisted")


class Ruling(NamedTuple):
    """The decision on a request to a forge.

    The request passes if all of `records` do. mitmproxy's process then takes the `step`. It sends the request
    on as it is, or `signed`; for a `fetch`, signed only if the repository is not public. The other steps are
    to read the body, and to come back. `signer` is the remote whose credential is meant, or `gh` for that
    program's sign-in.
    """

    records: tuple[Record, ...]
    step: Literal["as-is", "signed", "fetch", "push", "batch", "graphql"] = "as-is"
    signer: Signer | None = None
    details: tuple[str, ...] = ()


def github_names(remotes: Remotes) -> tuple[str, ...]:
    """Of the workspace's own remotes. A submodule's pull requests are another repository's."""
    urls = (it for it in remotes.own if it.host.lower() in (GITHUB, f"ssh.{GITHUB}"))
    names = (it.repository.lstrip("/").lower() for it in urls)
    return tuple(dict.fromkeys(name for name in names if re.fullmatch(REPOSITORY, name)))


class Case(NamedTuple):
    """One request, and all that the decision on it rests on. `record` has its method, path and host.

    `uploading` are the remotes to which an upload of LFS objects has been allowed already.
    """

    record: Record
    request: ForgeRequest
    settings: Settings
    remotes: Remotes
    uploading: Collection[str] = ()

    @property
    def method(self) -> str:
        return self.record.operation.partition(" ")[0]

    def judged(self, verdict: Verdict, path: str = "") -> Record:
        record = pushing.record_of("http", self.record.target, verdict, "")
        operation = f"{self.method} {path}" if path else self.record.operation
        return record._replace(operation=operation, port=self.record.port, route=self.record.route)

    def written(self, rules: RequestPolicy, target: str) -> Verdict | None:
        """The verdict of a rule that names this method and path, if there is one."""
        verdict = rules.decide(self.record.target, self.record.port or 0, self.method, target)
        return (
            verdict if any(it.text == verdict.rule for table in rules.tables for it in table.rules) else None
        )

    def unasked(self, target: str, otherwise: Verdict) -> Verdict:
        return self.written(self.settings.unasked, target) or otherwise

    def foreign(self, path: str, operation: str) -> Record:
        port = None if self.record.port in (80, 443) else self.record.port
        url = GitUrl("https" if self.request.tls else "http", "", self.record.target, port, f"{path}.git")
        return pushing.record_of("remote", str(url), FOREIGN, operation)

    def remote(self, path: str) -> GitUrl | None:
        """The remote that this path names. One that is written for HTTP comes first, for its user's name."""
        scheme, host = "https" if self.request.tls else "http", self.record.target
        fold = str.lower if host == GITHUB else str
        for remote in sorted(self.remotes.all, key=lambda it: it.scheme == "ssh"):
            url = over_http(remote)
            place = url.scheme, url.host.lower(), url.port or (443 if self.request.tls else 80)
            own = (forges.plain_path(url.repository) or "?").removesuffix("/")
            if place == (scheme, host, self.record.port) and fold(own) == fold(path):
                return remote
        return None


def on_remote(case: Case, remote: GitUrl, service: GitService) -> Ruling:
    request, policy = case.request, case.settings.pushes
    if service in ("push", "batch") and not request.body:
        return Ruling((), service)
    records = [case.judged(OWN if request.shows != "other" else OWN._replace(reason=""))]
    if request.body == "push":
        items = [it.partition(" ")[::2] for it in request.items]
        updates = tuple(RefUpdate(ref, what == "delete") for what, ref in items if what != "option")
        push = Push(updates, tuple(text for what, text in items if what == "option"), frozenset(), 0)
        records = pushing.records(policy, push, str(remote), case.remotes.defaults) or records
    elif request.body == "upload" or (service == "upload" and str(remote) not in case.uploading):
        records = [pushing.upload_record(policy, str(remote))]
    elif service == "locking":
        records = [case.judged(case.unasked(request.target, QUESTION._replace(reason="")))]
    if request.shows == "other":
        return Ruling(tuple(records))
    step: Literal["fetch", "signed"] = (
        "fetch" if service == "fetch" or request.body == "download" else "signed"
    )
    return Ruling(tuple(records), step, remote, (over_http(remote).path.rstrip("/").replace(" ", "%20"),))


def elsewhere(case: Case, path: str, service: GitService) -> Ruling:
    """Another repository is fetched without the user's credential. Only `[[http]]` opens it to a push."""
    request, record = case.request, case.record
    if service == "batch" and not request.body:
        return Ruling((), service)
    if service in ("fetch", "locks") or request.body == "download":
        return Ruling((case.judged(ANONYMOUS),))
    posting = case._replace(record=record._replace(operation="POST"))
    for spelling in (f"{path}.git", path):
        verdict = posting.written(case.settings.proxy.requests, f"{spelling}/git-receive-pack")
        if verdict and verdict.action != "deny":  # If it asks, the proxy has done so.
            return Ruling((case.judged(verdict._replace(action="allow")),))
    return Ruling((case.foreign(path, "push"),))


def turned_away(case: Case, path: str, service: GitService) -> Ruling:
    """Say in the log why the forge answered 401, unless the client may go on to show a secret."""
    host = case.record.target
    if any(RuleIndex(it.hosts).allows(host, case.record.port or 0) for it in case.settings.proxy.secrets):
        return Ruling(())
    if case.remote(path):
        reason = f"your git has none that {host} takes. Try `git fetch` outside the sandbox"
        return Ruling((case.judged(built_in("no credential", reason)),))
    return Ruling((case.foreign(path, "fetch"),) if service in ("fetch", "batch") else ())


def on_github(case: Case, path: str) -> Ruling:
    request, own = case.request, github_names(case.remotes)
    is_api, is_users = case.record.target == GITHUB_API and request.tls, request.shows == "stand-in"
    signed = Ruling((), "signed", "gh") if is_api and is_users else Ruling(())
    if is_api and (case.method, request.target) == ("POST", "/graphql"):
        if not request.body:
            return Ruling((), "graphql", "gh", own)
        rules, records = forges.operation_rules(case.settings.proxy.requests), []
        for each in request.items:
            verdict = OWN if routes.is_routine(each, own) else case.unasked(each, QUESTION)
            both = verdict, case.written(rules, each) or verdict
            records.append(case.judged(max(both, key=lambda it: STRICTNESS[it.action]), each))
        return signed._replace(records=tuple(records))
    if path.lower().startswith("/graphql"):
        return Ruling((case.judged(built_in("ambiguous request", "GraphQL is a POST to /graphql alone")),))
    handling = routes.handling(case.method, path, own) if is_api else "ask"
    if handling == "signed":
        return signed._replace(records=(case.judged(OWN),))
    verdict = case.unasked(request.target, ANONYMOUS if handling == "anonymous" else QUESTION)
    return (Ruling(()) if verdict == ANONYMOUS else signed)._replace(records=(case.judged(verdict),))


def rule(case: Case) -> Ruling:
    request, method, host = case.request, case.method, case.record.target
    if request.body == "unreadable":
        return Ruling((case.judged(built_in("unreadable request", "".join(request.items))),))
    found = None if host == GITHUB_API else forges.git_service(method, request.target)
    if request.body == "turned away":
        return turned_away(case, *found) if found else Ruling(())
    if found:
        remote = case.remote(found[0])
        return on_remote(case, remote, found[1]) if remote else elsewhere(case, *found)
    if forges.may_push(method, request.target):
        return Ruling((case.judged(built_in("ambiguous request", "a server could take it for a push")),))
    is_guarded = host in (GITHUB, GITHUB_API) and guards_github(case.settings)
    needs_sign_in = host == GITHUB_API and request.shows == "stand-in"
    path = forges.plain_path(request.target)
    if is_guarded and path and (needs_sign_in or method not in ("GET", "HEAD")):
        return on_github(case, path)
    return Ruling((case.judged(ANONYMOUS),))
