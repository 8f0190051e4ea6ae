"""From parsed flags to the options of the engine and the server."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from leadout.checkpoints.config import MAX_COUNT
from leadout.cli.flags import keys
from leadout.cli.flags.parser import Arguments
from leadout.cli.flags.translation import translate
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.errors import OptionError
from leadout.sampling.params import NEUTRAL
from leadout.server.settings import GENERATION_KEYS, ServerSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Launch:
    engine: EngineOptions
    server: ServerSettings
    # What was asked for and changes nothing, each once.
    no_effect: tuple[str, ...]
    # What was taken to mean something a little different.
    notes: tuple[str, ...]

    def announce(self) -> None:
        for note in self.notes:
            log.warning("%s", note)
        if self.no_effect:
            log.warning(
                "No effect (meant for another engine, or always so here): %s",
                ", ".join(self.no_effect),
            )

    def describe(self) -> dict[str, Any]:
        """The launch as JSON values, without its secrets."""
        server: dict[str, Any] = asdict(self.server) | {
            "api_keys": ["***" for _ in self.server.api_keys]
        }
        server["named_keys"] = [vars(key) | {"secret": "***"} for key in self.server.named_keys]
        return asdict(self) | {"server": server}


def resolve(arguments: Arguments, environment: Mapping[str, str] | None = None) -> Launch:
    """Check the settings that remain after every override. Raises `OptionError`."""
    given = {name: value for name, value in arguments.settings().items() if value is not None}
    if "model" not in given:
        raise OptionError("no model given; put a Hub id, a folder or a GGUF file before the flags")
    report = Arguments(no_effect=list(arguments.no_effect), notes=list(arguments.notes))
    translate(given, report)
    generation = given.get("override_generation_config", {})
    report.no_effect += [
        f"--override-generation-config.{k}" for k in generation if k not in GENERATION_KEYS
    ]
    return Launch(
        engine=EngineOptions(**_fields_of(EngineOptions, given), speculative=_speculation(given)),
        server=_server(given, environment or {}),
        no_effect=tuple(dict.fromkeys(report.no_effect)),
        notes=tuple(report.notes),
    )


def _speculation(given: Mapping[str, Any]) -> SpeculativeConfig:
    settings = dict(given.get("speculative_config", {}))
    # Written without quotes, a commit such as 72379475 decodes as a number.
    if type(settings.get("revision")) is int:
        settings["revision"] = str(settings["revision"])
    return SpeculativeConfig.parse(settings)


def _api_keys(given: Mapping[str, Any], environment: Mapping[str, str]) -> tuple[str, ...]:
    found = [*given.get("api_key", ()), *given.get("api_key_file", ())]
    named = [key.secret for key in given.get("named_keys", ())]
    if not (found or named):
        found = keys.of_variables(given.get("key_variables", environment))
    keys.refuse_placeholders([*found, *named])
    return tuple(found)


def _server(given: Mapping[str, Any], environment: Mapping[str, str]) -> ServerSettings:
    neutral = {**NEUTRAL, "max_new_tokens": MAX_COUNT}
    generation = neutral if given.get("generation_config") == "vllm" else {}
    overrides = _stated(given.get("override_generation_config", {}))
    generation |= {key: value for key, value in overrides.items() if key in GENERATION_KEYS}
    derived: dict[str, Any] = {
        "served_model_names": tuple(given.get("served_model_name", [given["model"]])),
        "api_keys": _api_keys(given, environment),
        "named_keys": tuple(given.get("named_keys", ())),
        "allowed_origins": tuple(given.get("allowed_origins", ())),
        "override_generation_config": generation,
        "default_chat_template_kwargs": _stated(given.get("default_chat_template_kwargs", {})),
        "log_requests": given.get("enable_log_requests", True)
        and not given.get("disable_log_requests"),
        "quiet_paths": tuple(given.get("disable_access_log_for_endpoints", ())),
    }
    return ServerSettings(**_fields_of(ServerSettings, given) | derived)


def _fields_of(options: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(options) if field.name in given}


def _stated(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A null leaves the checkpoint's value in place."""
    return {key: value for key, value in mapping.items() if value is not None}
