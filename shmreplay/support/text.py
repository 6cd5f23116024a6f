"""Names and paths in messages. Anybody can choose one, so it must stay text where it is shown."""

import shlex


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return text if text.isprintable() else ascii(text)


def command(*words: str) -> str:
    """A command that a shell would split into these words."""
    return printable(shlex.join(words))
