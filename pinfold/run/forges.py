"""Carries out the ruling on each request to a forge: asks, records, and names the credential to be used."""

import functools
from collections.abc import Callable, Iterator
from typing import Protocol

from egress.rules.accounts import SIGNER, ForgeRequest
from pinfold.accounts import https, pushing, remotes
from pinfold.accounts.outside import Outside
from pinfold.accounts.supply import Cached
from pinfold.accounts.vouching import Case, Ruling, Signer, rule
from pinfold.log.groups import subject
from pinfold.log.hints import allow_line
from pinfold.log.record import Answer, Record
from pinfold.policy.settings import Settings, is_open
from pinfold.run.outlet import Outlet

# Is given the words of the next step, or else why the request is refused.
OnRuling = Callable[[tuple[str, ...], str], None]


class ForgeOwner(Protocol):
    """What `Forges` needs of the run's services. `settings` are those of the last reload."""

    settings: Settings

    def record(self, record: Record) -> None: ...

    def ask(self, record: Record, done: Callable[[Answer], None]) -> None: ...

    def report_problem(self, problem: str) -> None: ...


def explain(record: Record) -> str:
    if record.kind == "push":
        return pushing.reason(record)
    notes = "; ".join(filter(None, (record.rule, record.reason, "not approved" if record.answer else "")))
    text = f"Blocked by pinfold: {subject(record)} ({notes})."
    line = allow_line(record)
    return f"{text} To allow it, the user can run, outside the sandbox: {line}" if line else text


class Forges:
    """Carries out the ruling on each request to a forge: asks, records, and names the credential to be used.

    Made at the first such request. No method waits for an answer.
    """

    def __init__(self, owner: ForgeOwner, outlet: Outlet) -> None:
        self._owner, self._outlet = owner, outlet
        self._remotes: dict[tuple[str, ...], remotes.Remotes] = {}
        self._numbers: dict[Signer, int] = {}
        self._uploading: set[str] = set()

    def vouch(self, record: Record, request: ForgeRequest, reply: OnRuling) -> None:
        settings = self._owner.settings
        ruling = rule(Case(record, request, settings, self._remotes_of(settings), self._uploading))
        records = [it._replace(process=record.process, task=record.task) for it in ruling.records]
        # Nobody is asked about a part of what is refused anyway, and nothing is allowed until all is.
        records.sort(key=lambda it: it.decision != "deny")
        self._settle(iter(records), [], ruling, reply)

    def _outside(self) -> Outside:
        """A new one each time, since a reload may have opened more to the tree."""
        settings, outlet = self._owner.settings, self._outlet
        opens = functools.partial(is_open, settings)
        return Outside(settings.workspace, outlet.environ, opens).at(outlet.repository)

    def _remotes_of(self, settings: Settings) -> remotes.Remotes:
        if settings.remotes not in self._remotes:
            try:
                found = remotes.read(self._outside(), settings.remotes)
            except ValueError as error:
                self._owner.report_problem(f"your credentials for git and gh could not be used: {error}")
                found = remotes.Remotes((), (), frozenset())
            self._remotes[settings.remotes] = found
        return self._remotes[settings.remotes]

    def _settle(
        self, waiting: Iterator[Record], passed: list[Record], ruling: Ruling, reply: OnRuling
    ) -> None:
        def heard(record: Record, answer: Answer) -> None:
            answered = record._replace(decision="allow" if answer.allowed else "deny", answer=answer)
            self._settle(iter([answered, *waiting]), passed, ruling, reply)

        for record in waiting:
            if record.decision == "ask":
                return self._owner.ask(record, functools.partial(heard, record))
            if record.decision == "deny":
                self._owner.record(record)
                return reply((), explain(record))
            passed.append(record)
        for record in passed:
            self._owner.record(record)
            if record.target == pushing.LFS_OBJECTS:
                self._uploading.add(record.arguments[0])
        signer = (str(self._number(ruling.signer)),) if ruling.signer else ()
        return reply((ruling.step, *signer, *ruling.details), "")

    def _number(self, signer: Signer) -> int:
        if signer not in self._numbers:
            cached = Cached(functools.partial(self._header, signer))
            # If the user had none, they may have signed in since.
            self._numbers[signer] = self._outlet.enlist(
                SIGNER, lambda refused: cached(refused) or cached(True)
            )
        return self._numbers[signer]

    def _header(self, signer: Signer) -> str:
        if refusal := self._owner.settings.forbidden.get("gh" if signer == "gh" else "git-https"):
            raise ValueError(refusal)
        if signer == "gh":
            return https.gh_header(self._outside())
        return https.git_header(self._outside(), https.over_http(signer))
