"""opencode's sessions cross in a real run, by way of the process that opens the database inside."""

import pytest

from tests.pinfold.home.agents.test_databases import as_if_killed, messages
from tests.pinfold.home.agents.test_sessions import OPENCODE, SCHEMA, sql


@pytest.mark.unforked
def test_a_session_goes_in_and_what_a_killed_agent_has_added_comes_back(box):
    real, left = box.write(f"~/{OPENCODE}", ""), box.write("left.db", "")
    rows = f"""
        INSERT INTO session VALUES ('ours', 'p', '{left.parent}', NULL, 1, 1);
        INSERT INTO message VALUES ('said-outside', 'ours', '{{}}');
    """
    for database in (real, left):
        sql(database, SCHEMA + rows)
    as_if_killed(left, "INSERT INTO message VALUES ('said-inside', 'ours', '{}');")
    box.configure(presets=["opencode"])
    script = (
        f"grep -q said-outside ~/{OPENCODE} && cp left.db ~/{OPENCODE} && cp left.db-wal ~/{OPENCODE}-wal"
    )
    box.shell(script).ok()
    assert messages(real) == ["said-inside", "said-outside"]
    result = box.shell(f"rm ~/{OPENCODE}-wal && seq 999 >~/{OPENCODE}")
    assert "a database is busy, damaged" in result.stderr and not result.ok()
    assert messages(real) == ["said-inside", "said-outside"]
