import pytest

from egress.rules.hosts import Verdict
from pinfold.accounts.pushing import record_of
from pinfold.log.groups import judged
from pinfold.log.record import Record


@pytest.mark.parametrize(
    ("decision", "cause", "forbids", "is_final", "is_final_for_a_push"),
    [
        ("deny", "veto", "", True, True),
        ("deny", "built-in", "", True, True),
        ("deny", "unlisted", "", False, False),
        ("deny", "rule", "other.test", False, False),
        ("deny", "rule", "no.test", True, True),
        ("ask", "built-in", "", False, True),
        ("ask", "unlisted", "", False, False),
        ("allow", "rule", "", False, False),
    ],
)
def test_which_attempts_are_final(decision, cause, forbids, is_final, is_final_for_a_push):
    found = judged(Record("net", "no.test", decision), cause, forbids)
    pushed = record_of("net", "no.test", Verdict(decision, "", "", "", cause, forbids), "")
    assert (found.cause, found.final) == (cause, is_final)
    assert (pushed.cause, pushed.final) == (cause, is_final_for_a_push)
