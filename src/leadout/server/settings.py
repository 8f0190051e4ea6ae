"""Start-up options of the server. Importing this loads neither PyTorch nor the web framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from leadout.chat.parser_choice import REASONING_PARSERS, TOOL_CALL_PARSERS
from leadout.chat.prompt import HAND_OVER
from leadout.chat.reasoning import THINK_CLOSE, THINK_OPEN
from leadout.config.replies import LEAST_REPLY_BYTES, REPLY_DISK_BYTES, REPLY_MEMORY_BYTES
from leadout.engine.interface import GuardMode, GuardSettings
from leadout.errors import OptionError, RequestError
from leadout.sampling.params import NEUTRAL, WINDOWED, SamplingParams
from leadout.server.keys import Key, all_keys

# The keys of a generation config that set a default, with the sampling option that each sets.
GENERATION_KEYS: Mapping[str, str] = {
    **{
        name: name
        for name in (*NEUTRAL, *WINDOWED, "presence_penalty", "frequency_penalty", "seed")
    },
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
    # Empty, or a path such as `/llm`, under which the routes are served too.
    root_path: str = ""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    named_keys: tuple[Key, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    # `None` chooses a parser from the checkpoint.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # The text of a template, to use in place of the checkpoint's.
    chat_template: str | None = None
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    loop_guard: GuardMode = "on"
    # Whether a tool result that keeps recurring gets a note to the model.
    loop_nudge: bool = False
    # For requests that set no thinking budget; -1 is none.
    reasoning_budget: int | None = None
    reasoning_budget_message: str = HAND_OVER
    # For requests that do not say whether dropped reasoning is to be put back.
    restore_reasoning: bool = True
    # The engine's option. Replies are stored there too.
    kv_cache_dir: str | None = None
    # `None` is the default for where they are stored, and 0 keeps none.
    reply_store_bytes: int | None = None
    # Whether every stream ends with its usage, asked for or not.
    force_include_usage: bool = False
    log_requests: bool = True
    # Paths that are left out of the access log.
    quiet_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.served_model_names or not all(self.served_model_names):
            raise OptionError("served_model_name must not be empty")
        if not 0 <= self.port <= 65535:
            raise OptionError(f"port must be from 0 to 65535, not {self.port}")
        all_keys(self.api_keys, self.named_keys)
        for kind, name, known in (
            ("tool-call", self.tool_call_parser, TOOL_CALL_PARSERS),
            ("reasoning", self.reasoning_parser, REASONING_PARSERS),
        ):
            if name is not None and name not in known:
                raise OptionError(
                    f"{kind} parser {name!r} is not supported; use one of {', '.join(known)}"
                )
        if self.loop_guard not in get_args(GuardMode):
            raise OptionError(f"loop_guard must be one of {', '.join(get_args(GuardMode))}")
        if self.loop_nudge and self.loop_guard == "off":
            raise OptionError("--loop-nudge needs the loop guard; leave out --loop-guard off")
        if (self.reasoning_budget or 0) < -1:
            raise OptionError("--reasoning-budget must be a number of tokens, or -1 for no limit")
        if any(tag in self.reasoning_budget_message for tag in (THINK_OPEN, THINK_CLOSE)):
            raise OptionError("--reasoning-budget-message must hold no think tag; one is added")
        if self.reply_store_bytes and self.reply_store_bytes < LEAST_REPLY_BYTES:
            raise OptionError("--reply-store-bytes must be at least 1M, or 0 to keep no replies")
        if self.kv_cache_dir is None and self.reply_store_limit > REPLY_MEMORY_BYTES:
            raise OptionError(
                f"--reply-store-bytes above {REPLY_MEMORY_BYTES // 2**20}M needs --kv-cache-dir"
            )
        try:
            SamplingParams(**self.sampling_defaults)
        except RequestError as error:
            raise OptionError(f"override_generation_config: {error}") from None

    @property
    def reply_store_limit(self) -> int:
        default = REPLY_MEMORY_BYTES if self.kv_cache_dir is None else REPLY_DISK_BYTES
        return default if self.reply_store_bytes is None else self.reply_store_bytes

    @property
    def keys(self) -> list[Key]:
        """Empty on an open server."""
        return all_keys(self.api_keys, self.named_keys)

    @property
    def guard(self) -> GuardSettings:
        """For a request that says nothing of the loop guard."""
        return GuardSettings(mode=self.loop_guard, thinking_budget=self.reasoning_budget)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options that lie over the checkpoint's and under a request's."""
        return {
            GENERATION_KEYS[key]: value
            for key, value in self.override_generation_config.items()
            if key in GENERATION_KEYS and value is not None
        }
