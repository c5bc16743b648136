from fsguard.linux.wall import NamespaceWall
from fsguard.policy import Policy
from fsguard.wall import Description, Wall


def describe(policy: Policy, accepted: frozenset[str]) -> Description:
    return Description("namespaces")


def open_wall(policy: Policy, terminal: str | None, accepted: frozenset[str]) -> Wall:
    return NamespaceWall(policy, terminal)
