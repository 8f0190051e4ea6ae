"""A checkpoint's chat template, rendered in Jinja's sandbox."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from leadout.chat.template_check import impostor
from leadout.checkpoints.files import read_json
from leadout.checkpoints.gguf.container import read_gguf
from leadout.checkpoints.gguf.vocabulary import tokenizer_config
from leadout.errors import CheckpointError, OptionError, RequestError

if TYPE_CHECKING:  # it brings in torch, which a dry run should not wait for
    from leadout.checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_INCLUDE = re.compile(r"\s*\{%-?\s*include\s[^%]*%\}\s*")
_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    """Raises `jinja2.TemplateSyntaxError` for a bad source; `load` words that for the user."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str] | None = None, tool_use: str = ""
    ) -> None:
        """`tool_use` is a second template, for the conversations that have tools."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        trees = [environment.parse(text) for text in (source, tool_use) if text]
        # Empty for a checkpoint that has no template.
        self.source = source
        # Both templates, to look for the tags that the model writes.
        self.all_source = source + tool_use
        # The names that the template reads. An argument under another name changes nothing.
        self.variables = frozenset(
            name.name for tree in trees for name in tree.find_all(nodes.Name) if name.ctx == "load"
        )
        self._templates = [environment.from_string(tree) for tree in trees]
        self._special_tokens = dict(special_tokens or {})

    @classmethod
    def load(cls, folder: Path, override: str | None = None) -> "ChatTemplate":
        """`folder` may be a GGUF file. `override` is a template's text, to use in its place."""
        if folder.is_file():
            config, token_map = tokenizer_config(read_gguf(folder)), {}
        else:
            config = read_json(folder / "tokenizer_config.json", optional=True)
            token_map = read_json(folder / "special_tokens_map.json", optional=True)
        return cls._from_configs(folder, config, token_map, override)

    @classmethod
    def of(cls, source: "Checkpoint") -> "ChatTemplate":
        """Unlike `load`, it does not need a GGUF file to have been downloaded."""
        if source.folder.is_dir():
            return cls.load(source.folder)
        return cls._from_configs(source.folder, source.tokenizer_config(), {}, None)

    @classmethod
    def check(cls, override: str) -> None:
        """Raises what `load` would, before there is a checkpoint."""
        cls._from_configs(Path(), {}, {}, override)

    @classmethod
    def _from_configs(
        cls, folder: Path, config: dict[str, Any], token_map: dict[str, Any], override: str | None
    ) -> "ChatTemplate":
        source = _stored_source(folder, config) if override is None else override
        tool_use = _stored_tool_use(folder, config) if override is None else ""
        if not (problem := _fault(source) or _fault(tool_use)):
            return cls(source, _special_tokens(token_map) | _special_tokens(config), tool_use)
        if override is not None:
            raise OptionError(f"the given chat template {problem}")
        raise CheckpointError(
            f"the chat template in {folder} {problem}; pass another with --chat-template"
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        if not self.source:
            raise RequestError(
                "this model has no chat template; send a plain prompt, "
                "or start with --chat-template"
            )
        template_kwargs = template_kwargs or {}
        for name in _RESERVED:
            if name in template_kwargs:
                raise RequestError(f"chat_template_kwargs may not set {name!r}")
        variables = {
            "documents": None,
            **self._special_tokens,
            **template_kwargs,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._templates[-1 if tools else 0].render(variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(f"the chat template rejects this conversation: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _fault(source: str) -> str | None:
    """As a phrase to follow the template's name."""
    try:
        return impostor(source, ChatTemplate(source).variables)
    except jinja2.TemplateSyntaxError as error:
        return impostor(source) or f"is not valid Jinja: line {error.lineno}: {error.message}"


def _stored_source(folder: Path, config: Mapping[str, Any]) -> str:
    # The file comes first: beside it, the config may hold only an include of that file.
    path = folder / "chat_template.jinja"
    if path.is_file():
        return _read(path)
    stored = config.get("chat_template")
    if stored is None:
        stored = read_json(folder / "chat_template.json", optional=True).get("chat_template", "")
    if isinstance(stored, list):
        stored = _named(stored, "default")
    if not isinstance(stored, str):
        raise CheckpointError(
            f"chat_template in {folder} must be text, or a list with a template named 'default'"
        )
    if _INCLUDE.fullmatch(stored):
        log.warning(
            "The chat template in %s only names a file that is not there. "
            "Pass the model's chat_template.jinja with --chat-template.",
            folder,
        )
        return ""
    return stored


def _stored_tool_use(folder: Path, config: Mapping[str, Any]) -> str:
    """As in transformers, files take the place of all the templates in the config."""
    if (path := folder / "additional_chat_templates" / "tool_use.jinja").is_file():
        return _read(path)
    stored = config.get("chat_template")
    if not isinstance(stored, list) or (folder / "chat_template.jinja").is_file():
        return ""
    if not isinstance(source := _named(stored, "tool_use") or "", str):
        raise CheckpointError(f"the chat template named 'tool_use' in {folder} must be text")
    return source


def _named(templates: Sequence[object], name: str) -> object:
    entries = (entry for entry in templates if isinstance(entry, dict))
    return next((entry.get("template") for entry in entries if entry.get("name") == name), None)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models are trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
