"""Turns what the gate and the proxy report into log records."""

from fsguard.events import Event
from pinfold.log import record
from pinfold.log.groups import judged
from pinfold.log.record import Record
from pinfold.proxy.messages import Tried


def from_event(event: Event) -> Record:
    return judged(record.from_event(event), event.verdict.cause, event.verdict.forbids)


def from_attempt(attempt: Tried) -> Record:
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
    return judged(tried, verdict.cause, verdict.forbids)
