"""The tokens in an LFS server's answer become tickets."""

import json

import pytest

from egress.inspect.mitm.tickets import Tickets, WebOrigin, is_batch

FORGE, TOKEN = WebOrigin(True, "forge.test", 443), "Bearer dummy-token"


def conceal(tickets, href, header, is_users=True, field="actions"):
    answer = {"objects": [{"oid": "a", field: {"upload": {"href": href, "header": header}}}]}
    content, problems = tickets.conceal(json.dumps(answer).encode(), is_users)
    return json.loads(content)["objects"][0], problems


@pytest.mark.parametrize("field", ["actions", "_links"])
def test_a_ticket_is_good_for_one_method_and_url(field):
    tickets, header = Tickets(FORGE.__eq__), {"Authorization": TOKEN, "X-Own": "dummy", "Content-Type": "a/b"}
    shown, problems = conceal(tickets, "https://forge.test/a/1?key=dummy", header, field=field)
    action = shown["actions"]["upload"]
    assert not problems and "dummy" not in str(shown) and action["header"]["Content-Type"] == "a/b"
    ticket = action["header"]["Authorization"]
    issued = {"authorization": TOKEN, "x-own": "dummy"}, "key=dummy"
    assert (
        action["href"] == "https://forge.test/a/1" and tickets.redeem(FORGE, "PUT", "/a/1", ticket) == issued
    )
    for use in (
        (FORGE, "POST", "/a/1", ticket),
        (FORGE, "PUT", "/a/2", ticket),
        (FORGE, "PUT", "/a/1?b", ticket),
        (FORGE._replace(tls=False), "PUT", "/a/1", ticket),
        (FORGE._replace(host="no.test"), "PUT", "/a/1", ticket),
        (FORGE, "PUT", "/a/1", ticket[:-9]),
        (FORGE, "PUT", "/a/1", ticket[:30] + "é"),
    ):
        assert tickets.redeem(*use) is None
    assert Tickets(bool).redeem(FORGE, "PUT", "/a/1", ticket) is None


@pytest.mark.parametrize(
    ("href", "problem"),
    [
        ("https://store.test/1", 'host = "store.test"'),
        ("https://forge.test/objects/../api/1", "ambiguous"),
        ("https://me:dummy@forge.test/1", "ambiguous"),
    ],
)
def test_a_token_that_cannot_be_kept_outside_is_withheld(href, problem):
    shown, problems = conceal(Tickets(FORGE.__eq__), href, {"Authorization": TOKEN})
    assert "dummy" not in str(shown) and problem in shown["error"]["message"] and len(problems) == 1
    assert TOKEN in str(conceal(Tickets(FORGE.__eq__), href, {"Authorization": TOKEN}, is_users=False)[0])


def test_a_signature_for_one_object_elsewhere_stays():
    href, header = (
        "https://store.test/1?sig=a",
        {"Authorization": "AWS4-HMAC-SHA256 a", "x-amz-security-token": "b"},
    )
    shown, problems = conceal(Tickets(FORGE.__eq__), href, header)
    assert shown["actions"]["upload"] == {"href": href, "header": header} and not problems


def test_every_spelling_of_a_batch_counts():
    assert all(
        is_batch("POST", f"/a/{it}") for it in ("objects/batch", "Objects/b%61tch.json", "objects//batch/")
    )


ACTION = {"href": "https://forge.test/1", "header": {"Authorization": TOKEN}}
GOOD = json.dumps({"objects": [{"actions": {"download": ACTION}}]})


@pytest.mark.parametrize(
    "answer",
    [
        GOOD[:-1],
        f"{GOOD} {{}}",
        f"[{GOOD}]",
        GOOD.replace("forge.test", "forge.test:port"),
        json.dumps({"objects": {"a": {"actions": {"download": ACTION}}}}),
        json.dumps({"objects": [[{"actions": {"download": ACTION}}]]}),
        json.dumps({"objects": [{"actions": {"parts": [ACTION]}}]}),
    ],
)
def test_an_answer_that_cannot_be_read_is_withheld(answer):
    assert Tickets(FORGE.__eq__).conceal(answer.encode(), is_users=True)[0] is None
    assert Tickets(FORGE.__eq__).conceal(answer.encode(), is_users=False)[0] == answer.encode()


@pytest.mark.parametrize("name", ["objects", "actions", "header"])
def test_a_field_that_is_not_known_is_dropped(name):
    """Git LFS reads names in any case."""
    answer = GOOD.replace(name, name.title())[:-1] + ', "message": "kept"}'
    content, _ = Tickets(FORGE.__eq__).conceal(answer.encode(), is_users=True)
    assert b"dummy" not in content and json.loads(content)["message"] == "kept"
