"""All that one run needs in order to inspect its hosts, made before the sandboxed program starts."""

import os
from collections.abc import Iterable, Mapping

from egress import roots
from egress.authority import make_authority
from egress.policy import RuleIndex
from egress.requests import RequestPolicy
from egress.secrets import Secret

BUNDLE_FILE, EXTRA_FILE = "ca-bundle.pem", "ca-extra.pem"


class Inspection:
    """`environ` is the caller's. Its CA files are read now, so later changes to them do not count.

    Put `files` in a folder that the sandbox can read, and add `variables(folder)` to its environment.
    """

    def __init__(
        self, requests: RequestPolicy, secrets: Iterable[Secret], environ: Mapping[str, str]
    ) -> None:
        self.requests = requests
        self._secrets = [(RuleIndex(secret.hosts), secret) for secret in secrets]
        hosts = [table.host for table in requests.tables]
        hosts += [host for _, secret in self._secrets for host in secret.hosts]
        self._hosts = RuleIndex(hosts)
        self.authority = make_authority(rule.host for rule in hosts)
        self.roots = roots.caller_roots(environ)
        self.files = {
            BUNDLE_FILE: (self.authority.certificate + self.roots).encode(),
            EXTRA_FILE: (self.authority.certificate + roots.caller_extras(environ)).encode(),
        }

    def variables(self, folder: str) -> dict[str, str]:
        """The CA settings and the stand-ins. They replace any variable of the same name."""
        return {
            **dict.fromkeys(roots.BUNDLE_VARIABLES, os.path.join(folder, BUNDLE_FILE)),
            roots.EXTRA_VARIABLE: os.path.join(folder, EXTRA_FILE),
            **{secret.variable: secret.stand_in for _, secret in self._secrets},
        }

    def covers(self, host: str, port: int) -> bool:
        return self._hosts.find(host, port) is not None

    def secrets_for(self, host: str, port: int) -> list[Secret]:
        return [secret for index, secret in self._secrets if index.find(host, port)]
