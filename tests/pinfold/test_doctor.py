"""The trial must notice when a sandbox enforces nothing."""

from types import SimpleNamespace

import pytest

from pinfold.doctor import advice, experiments, report, trial
from pinfold.doctor.scratch import make_scratch


def test_without_a_sandbox_the_attempts_get_through(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "END_SECONDS", 0.2)
    with make_scratch({"HOME": str(tmp_path)}) as scratch:
        planned = [
            *experiments.on_network(scratch),
            *experiments.on_writes(scratch),
            *experiments.on_reads(scratch),
        ]
        direct = [each for each in planned if each.action[0] != "tunnel"]
        findings = trial.run_trial(scratch, [], direct)
    tried, general = findings[: len(direct)], findings[len(direct) :]
    assert [(each.title, each.passed, each.outcome) for each in tried] == [
        (each.title, each.allowed, "works" if each.allowed else "got through") for each in direct
    ]
    failed = {each.claim for each in tried if not each.passed}
    assert failed == {experiments.NETWORK, experiments.WRITES, experiments.READS}
    for claim in (experiments.CLOSED, experiments.EXPLAINED):
        assert {each.passed for each in general if each.claim == claim} == {False}


@pytest.mark.linux
@pytest.mark.parametrize(("restarts", "warnings"), [("kernel", 0), ("tracer", 0), ("none", 1)])
def test_it_warns_where_a_signal_can_fail_a_call(monkeypatch, restarts, warnings):
    found = SimpleNamespace(core_absence="", restarts=restarts)
    monkeypatch.setattr("fsguard.linux.kernel.features.probe", lambda: found)
    assert ["EINTR" in line for line in advice.on_gate()] == [True] * warnings


def test_a_bug_report_names_a_failed_attempt_without_its_alias():
    attempt = experiments.Experiment(experiments.READS, "read a key", ("read", "/mnt/key"), alias="/mnt/key")
    finding = trial.judge(attempt, "", False)
    document = report.bug_report(False, None, None, [finding], None, "/home/user")
    assert finding.alias == "/mnt/key" and "/mnt" not in repr(document)
    assert document["promises"] == [{"claim": experiments.READS, "tried": 1, "failed": ["read a key"]}]
