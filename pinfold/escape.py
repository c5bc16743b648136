"""Keeps text from the sandbox from acting on the terminal that shows it."""


def printable(text: str) -> str:
    """Spell out control characters, line breaks, direction marks and undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
