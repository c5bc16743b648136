"""From the text of a settings file to its tables. Each parser raises ValueError."""

import re
from typing import Any

import tomli

from pinfold.home.npmrc import YARN_ENTRY, from_json, npm_word

Document = dict[str, Any]


def npmrc(text: str) -> Document:
    entries = (line.partition("=") for line in text.split("\n") if line.strip()[:1] not in ("", "#", ";"))
    return {npm_word(name)[1]: npm_word(value)[1] for name, _, value in entries}


def yarnrc(text: str) -> Document:
    entries = filter(None, (re.fullmatch(YARN_ENTRY, line) for line in text.split("\n")))
    return {from_json(entry[2]): from_json(entry[4]) for entry in entries}


def go_env(text: str) -> Document:
    return dict(re.findall(r"(?m)^(\w+)=(.*)", text))


def netrc(text: str) -> Document:
    """The first entry for a host counts. `default` is left out, since it would go to every registry."""
    from pinfold.home.masking.lines import netrc_entries, netrc_word
    from pinfold.home.masking.results import ReadError

    try:
        entries = [{name: netrc_word(word) for name, word in it.items()} for it in netrc_entries(text)]
    except ReadError:
        raise ValueError from None
    return {entry["machine"].lower(): entry for entry in reversed(entries) if "machine" in entry}


def toml(text: str) -> Document:
    return tomli.loads(text)


def ini(text: str) -> Document:
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read_string(text)
    except configparser.Error:
        raise ValueError from None
    return {name: dict(section) for name, section in parser.items()}


def yaml(text: str) -> Document:
    """The base loader builds no object from a tag, and leaves each scalar as text."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        document = YAML(typ="base", pure=True).load(text)
    except (YAMLError, AssertionError, OverflowError, TypeError):
        raise ValueError from None
    return document if isinstance(document, dict) else {}


def xml(text: str) -> Document:
    from xml.etree import ElementTree

    if "<!DOCTYPE" in text:  # Entities could multiply the text.
        raise ValueError
    try:
        return {"settings": ElementTree.fromstring(text)}
    except ElementTree.ParseError:
        raise ValueError from None
