"""Runs one target under atheris. The arguments are its name, a folder for its corpus, and libFuzzer's."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["egress", "fsguard", "pinfold"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) == 1:
    sys.exit(print(*(target.__name__ for target in TARGETS)))
(target,) = (each for each in TARGETS if each.__name__ == sys.argv[1])
(corpus := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(TARGETS[target]):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv[1:], target)
atheris.Fuzz()
