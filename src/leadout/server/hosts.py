"""The sites whose pages may call the server, and the names under which one without a key answers.

Any site can point its own name at this machine, and its pages then count as the server's own.
It cannot do so with an address, or with a name that the public DNS does not have.
"""

import ipaddress
import re
import socket
from urllib.parse import urlsplit

from leadout.server.settings import ServerSettings

# Docker's name for its host ends in the second.
_MACHINE_SUFFIXES = (".localhost", ".internal")
_NETWORK_SUFFIXES = (".local", ".lan", ".home.arpa")
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?"


def local_origins(settings: ServerSettings) -> str | None:
    """As in llama-server, the entry `localhost` stands for this machine's pages, on any port."""
    return _LOCAL_ORIGINS if "localhost" in settings.allowed_origins else None


def is_allowed(origin: str | None, settings: ServerSettings) -> bool:
    if origin in settings.allowed_origins or "*" in settings.allowed_origins:
        return True
    return bool(origin and (local := local_origins(settings)) and re.fullmatch(local, origin))


class OwnNames:
    def __init__(self, settings: ServerSettings) -> None:
        machine, bound = socket.gethostname().lower(), settings.host.lower()
        self._names = {"localhost", machine, f"{machine}.local", bound}
        self._names |= {_hostname(origin.partition("//")[2]) for origin in settings.allowed_origins}
        self._names.discard("")
        # A neighbour can claim any name on the local network, but gains nothing by that
        # where it may connect anyway.
        address = _address(bound)
        self._is_on_network = not (address.is_loopback if address else bound == "localhost")

    def __contains__(self, host: str) -> bool:
        """Of a `Host` header."""
        name = _hostname(host)
        if name in self._names or _address(name) or name.endswith(_MACHINE_SUFFIXES):
            return True
        is_local = bool(name) and ("." not in name or name.endswith(_NETWORK_SUFFIXES))
        return is_local and self._is_on_network


def _hostname(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
