"""Start-up options of the server. Importing this loads neither PyTorch nor the web framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from leadout.chat.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from leadout.errors import OptionError, RequestError
from leadout.sampling.params import NEUTRAL, SamplingParams

# The keys of a generation config that set a default, with the sampling option that each sets.
GENERATION_KEYS: Mapping[str, str] = {
    **{name: name for name in (*NEUTRAL, "presence_penalty", "frequency_penalty", "seed")},
    "max_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Invalid values raise `OptionError`."""

    # Requests may use any of these; replies carry the first.
    served_model_names: tuple[str, ...]
    host: str = "127.0.0.1"
    # 0 takes any free port.
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    # `None` chooses a parser from the checkpoint.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # The text of a template, to use in place of the checkpoint's.
    chat_template: str | None = None
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    log_requests: bool = True
    # Paths that are left out of the access log.
    quiet_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.served_model_names or not all(self.served_model_names):
            raise OptionError("served_model_name must not be empty")
        if not 0 <= self.port <= 65535:
            raise OptionError(f"port must be from 0 to 65535, not {self.port}")
        if not all(key and key == key.strip() for key in self.api_keys):
            raise OptionError("an API key must not be empty, nor begin or end with white space")
        for kind, name, known in (
            ("tool-call", self.tool_call_parser, TOOL_CALL_PARSERS),
            ("reasoning", self.reasoning_parser, REASONING_PARSERS),
        ):
            if name is not None and name not in known:
                raise OptionError(
                    f"{kind} parser {name!r} is not supported; use one of {', '.join(known)}"
                )
        try:
            SamplingParams(**self.sampling_defaults)
        except RequestError as error:
            raise OptionError(f"override_generation_config: {error}") from None

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options that lie over the checkpoint's and under a request's."""
        return {
            GENERATION_KEYS[key]: value
            for key, value in self.override_generation_config.items()
            if key in GENERATION_KEYS and value is not None
        }
