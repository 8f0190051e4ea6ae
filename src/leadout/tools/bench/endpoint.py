"""Where a server is, and the secrets that reach it, which are kept apart from its address."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from leadout.errors import OptionError

_CHAT = "/chat/completions"


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    # `/tokenize` and `/metrics` lie under `root`, and OpenAI's routes under `api`.
    root: str
    api: str
    key: str | None = field(default=None, repr=False)
    login: tuple[str, str] | None = field(default=None, repr=False)
    query: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, url: str, key: str | None = None) -> "Endpoint":
        """No message quotes the URL or the key."""
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            address = parts.netloc.rpartition("@")[2]
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            if " " in address or not url.isprintable():
                raise ValueError
            parts.hostname.encode("idna")
        except (ValueError, KeyError):
            raise OptionError("URL must look like http://localhost:8000") from None
        key = key and key.strip()
        if key and not (key.isascii() and key.isprintable()):
            raise OptionError("the API key holds characters that a header cannot carry")
        base = f"{parts.scheme}://{address}{parts.path.rstrip('/')}"
        root = base.removesuffix(_CHAT).removesuffix("/v1")
        api = base.removesuffix(_CHAT) if base.endswith(_CHAT) else f"{root}/v1"
        login = (unquote(parts.username or ""), unquote(parts.password or ""))
        query = tuple(parse_qsl(parts.query))
        return cls(parts.hostname, port, root, api, key, login if any(login) else None, query)

    @property
    def secrets(self) -> list[str]:
        password = self.login and (self.login[1] or self.login[0])
        return list(filter(None, (self.key, password, *(value for _, value in self.query))))

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified
