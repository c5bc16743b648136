"""The package declares what it imports, and the built files that are committed match their sources."""

import ast
import collections
import importlib.metadata
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from pinfold import imports

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("egress", "fsguard", "pinfold")
SOURCES = [path for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py")]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
# The folder whose imports each extra serves.
EXTRAS = {"otel": "pinfold/reports"}


# These are copied into the sandbox side by side, and import each other there.
PUBLISHED = {path.stem for path in CHECKOUT.glob("pinfold/inside/*.py")}


def distribution(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_dependencies_are_the_libraries_that_the_code_imports():
    providers = importlib.metadata.packages_distributions()
    extras = {folder: PROJECT["optional-dependencies"][name] for name, folder in EXTRAS.items()}
    undeclared, used = set(), set()
    for path in SOURCES:
        allowed = [*PROJECT["dependencies"], *extras.get(str(path.parent.relative_to(CHECKOUT)), ())]
        for module in set(imported_modules(path)) - sys.stdlib_module_names - set(PACKAGES) - PUBLISHED:
            # Several distributions can share one namespace.
            found = set(map(distribution, providers.get(module, ()))) & set(map(distribution, allowed))
            used |= found
            undeclared |= set() if found else {module}
    assert undeclared == set()
    assert used == {distribution(it) for group in (PROJECT["dependencies"], *extras.values()) for it in group}


def test_each_dependency_is_searched_for_once_imports_are_narrowed():
    providers = importlib.metadata.packages_distributions()
    searched = {distribution(it) for name in imports._LIBRARIES for it in providers[name]}
    assert set(map(distribution, PROJECT["dependencies"])) <= searched


def test_no_page_or_message_installs_pinfold_by_name():
    """It is on no index, where the name would find nothing, or a stranger's package."""
    by_name = re.compile(r"""(pip|pipx|tool) install ['"]?pinfold(?!(\[\w+\])? @|-\S+\.whl)""")
    paths = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), *SOURCES]
    assert [path.name for path in paths if by_name.search(path.read_text())] == []


@pytest.mark.linux
def test_the_committed_jar_is_what_its_source_compiles_to(tmp_path, need):
    if not subprocess.check_output([need("javac"), "-version"]).startswith(b"javac 17"):
        pytest.skip("the jar is compiled with JDK 17")
    subprocess.run([CHECKOUT / "scripts/build-java-agent", tmp_path / "fresh.jar"], check=True)

    def contents(path):
        with zipfile.ZipFile(path) as jar:
            files = {name: jar.read(name) for name in jar.namelist()}
        files["META-INF/MANIFEST.MF"] = re.sub(rb"Created-By: .*\n", b"", files["META-INF/MANIFEST.MF"])
        return files

    committed = contents(CHECKOUT / "fsguard/macos/launch/files/proxy-agent.jar")
    assert committed == contents(tmp_path / "fresh.jar"), "run scripts/build-java-agent"


def test_no_two_public_types_share_a_name():
    """Classes and aliases. `egress` and `fsguard` have the same verdicts, as neither imports the other."""
    definition = re.compile(r"(?m)^class ([A-Z]\w*)|^([A-Z]\w*[a-z]\w*)(?:: TypeAlias)? = (?!TypeVar)")
    names = collections.Counter(
        "".join(it) for path in SOURCES for it in definition.findall(path.read_text())
    )
    assert {name: count for name, count in names.items() if count > 1} == {
        "Action": 2,
        "Cause": 2,
        "Verdict": 2,
    }


def test_the_rules_touch_neither_the_disk_nor_the_network():
    """They import no library that could, and use of `os` only what works on the text of a path."""
    pure = {
        "fsdecode",
        "fsencode",
        "path.basename",
        "path.dirname",
        "path.join",
        "path.normpath",
        "path.split",
    }
    acting = {"asyncio", "glob", "io", "pathlib", "shutil", "socket", "subprocess", "tempfile"}
    for path in CHECKOUT.glob("*/rules/**/*.py"):
        calls = (it.func for it in ast.walk(ast.parse(path.read_bytes())) if isinstance(it, ast.Call))
        names = {it for it in map(ast.unparse, calls) if re.fullmatch(r"open|os\.[\w.]+", it)}
        assert {it.removeprefix("os.") for it in names} <= pure, path
        assert acting.isdisjoint(imported_modules(path)), path
