"""The API keys, and what the server knows of each one's holder."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from leadout.errors import OptionError

# The key of the ASGI scope that holds the `Key` which matched, or `ANYONE` on an open server.
CALLER = "leadout.caller"

# It goes into log lines, labels and queries as it is.
_NAME = re.compile(r"\w[\w.@-]{0,63}")


@dataclass(frozen=True)
class Key:
    name: str
    secret: str = field(repr=False)
    # Whether it sees and steers the requests of every key.
    admin: bool = False

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise OptionError("a key's name needs 1 to 64 letters, digits or the characters _.@-")

    def sees(self, other: "Key") -> bool:
        return self.admin or other == self


# The caller of a server without keys.
ANYONE = Key("anyone", "")


def all_keys(secrets: Sequence[str], named: Sequence[Key]) -> list[Key]:
    """Keys without a name are numbered in the order given."""
    known = {key.secret for key in named}
    others = dict.fromkeys(secret for secret in secrets if secret not in known)
    keys = [*named, *(Key(f"key{number}", each) for number, each in enumerate(others, 1))]
    if not all(key.secret and key.secret == key.secret.strip() for key in keys):
        raise OptionError("an API key must not be empty, nor begin or end with white space")
    names, uses = Counter(key.name for key in keys), Counter(key.secret for key in keys)
    if twins := [key.name for key in keys if names[key.name] > 1 or uses[key.secret] > 1]:
        raise OptionError(f"each key needs its own name and secret, unlike {' and '.join(twins)}")
    return keys
