"""Turns what the gate and the proxy report into log records."""

from typing import TYPE_CHECKING

from egress.rules.hosts import Verdict as HostVerdict
from fsguard.events import Event
from fsguard.rules.verdict import Verdict
from pinfold.log import record
from pinfold.log.record import Record

if TYPE_CHECKING:
    from pinfold.proxy.messages import Tried


def _judged(attempt: Record, verdict: Verdict | HostVerdict) -> Record:
    from pinfold.log.groups import judged

    return judged(attempt, verdict.cause, verdict.forbids)


def from_event(event: Event) -> Record:
    return _judged(record.from_event(event), event.verdict)


def from_attempt(attempt: "Tried") -> Record:
    verdict, caller = attempt.verdict, attempt.client
    tried = Record(
        attempt.kind,
        attempt.host,
        verdict.action,
        verdict.rule,
        verdict.source,
        verdict.reason,
        attempt.port,
        attempt.route,
        operation=f"{attempt.method} {attempt.path}".strip(),
        process=caller.process if caller else (),
        task=caller.task if caller else "",
    )
    return _judged(tried, verdict)
