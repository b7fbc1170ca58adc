"""Keeping the credentials in an address out of messages, and out of what a tracker is told."""

import re

# The second form is an address that a message has cut short, in the middle of its password.
_USER = re.compile(r"(?<=://)(\S*@|[^\s/:\[]*:(?!\d+\b)[^\s/]+)")
_AFTER_PATH = re.compile(r"(://[^\s?#]*[?#])[^\s'\"]+")


def without_credentials(text: str) -> str:
    """Hide the user, the password, the query and the fragment of each address. A link's token is in its fragment."""
    return _AFTER_PATH.sub(r"\1...", _USER.sub("...@", text))
