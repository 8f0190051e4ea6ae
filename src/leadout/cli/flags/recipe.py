"""Recipes of spark-vllm-docker (version 1) and sparkrun (version 2), read as data."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadout.cli.flags import keys, shell, values, yaml_file
from leadout.errors import OptionError

_LLAMA_SERVER = ("llama-server",)
_PROGRAMS = (
    ("vllm", "serve"),
    ("leadout", "serve"),
    _LLAMA_SERVER,
    ("python", "-m", "vllm.entrypoints.openai.api_server"),
    ("python3", "-m", "vllm.entrypoints.openai.api_server"),
)
_FIELDS_READ = ("recipe_version", "command", "defaults", "env", "cluster_only", "min_nodes")
_LABELS = (
    *("name", "description", "metadata", "model"),
    *("runtime", "runtime_version", "solo_only", "max_nodes"),
)
# Version 1 doubles literal braces, as `str.format` does. Version 2 leaves them as they are.
_DOUBLED_BRACES = re.compile(r"\{(?P<name>\w+)\}|(?P<doubled>\{\{|\}\})|[{}]")
_SINGLE_BRACES = re.compile(r"\{(?P<name>\w+)\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Recipe:
    # What follows `vllm serve` in the rendered command.
    arguments: list[str]
    runs_llama_server: bool
    # Those of its variables that hold API keys.
    key_variables: dict[str, str]
    no_effect: list[str]
    notes: list[str]


def find(name: str) -> str:
    """The recipe's file. Names hold dots, so suffixes are appended and never replaced."""
    given = values.location(name)
    for stem in (given, f"recipes/{Path(given).name}"):
        for suffix in ("", ".yaml", ".yml"):
            if (path := Path(stem + suffix)).exists() and not path.is_dir():
                return str(path)
    raise OptionError(f"no recipe {name}: tried it with .yaml and .yml, here and in recipes/")


def resolve(fields: Mapping[str, Any], overrides: Mapping[str, object], nodes: int) -> Recipe:
    """Render a recipe's command for so many machines. `overrides` replace its `defaults`."""
    for key in ("recipe_version", "command"):
        if not isinstance(fields.get(key), str):
            raise OptionError(f"a recipe needs `{key}` as text; a file of flags goes to --config")
    _check_nodes(fields, nodes)
    notes = []
    defaults = _mapping(fields, "defaults")
    pattern, placeholders = _DOUBLED_BRACES, dict(defaults)
    if (version := fields["recipe_version"]) == "2":
        pattern, placeholders = _SINGLE_BRACES, {"model": fields.get("model")} | placeholders
    elif version != "1":
        notes.append(f"The recipe's version {version} is unknown, so it is read as version 1.")
    if nodes == 1 and "tensor_parallel" not in overrides:
        if (ranks := placeholders.get("tensor_parallel")) not in (None, "1"):
            notes.append(f"The recipe's tensor_parallel of {ranks} is taken as 1, for one machine.")
        placeholders["tensor_parallel"] = 1
    placeholders |= overrides

    words = shell.split(_render(fields["command"], pattern, placeholders))
    variables = _mapping(fields, "env")
    while words and _ASSIGNMENT.match(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    stated = {
        name: _literal(name, variables.pop(name)) for name in keys.VARIABLES if name in variables
    }
    others = (key for key, value in fields.items() if value and key not in _FIELDS_READ + _LABELS)
    no_effect = [f"the recipe's {key}" for key in others]
    used = {match["name"] for match in pattern.finditer(fields["command"])}
    no_effect += [f"defaults.{name}" for name in defaults if name not in used]
    no_effect += [f"env.{name}" for name in variables]
    program, arguments = _program(words)
    if (place := _template_of_mod(fields, arguments)) is not None:
        notes.append(
            f"{arguments[place + 1]} comes from one of the recipe's mods and is not here, so the "
            "checkpoint's own chat template is used. Leadout fits every history to it."
        )
        del arguments[place : place + 2]
    return Recipe(arguments, program == _LLAMA_SERVER, stated, no_effect, notes)


def _template_of_mod(fields: Mapping[str, Any], arguments: list[str]) -> int | None:
    """The place of `--chat-template`, if it names a file that a mod would put in the container."""
    if "chat-template" not in str(fields.get("mods")) or "--chat-template" not in arguments[:-1]:
        return None
    name = arguments[(place := arguments.index("--chat-template")) + 1]
    return (
        place if re.fullmatch(r"[\w.-]{1,200}\.jinja", name) and not Path(name).exists() else None
    )


def _check_nodes(fields: Mapping[str, Any], nodes: int) -> None:
    remedy = "run it on each machine with --nnodes, --node-rank and --master-addr"
    barred = "cluster_only" if nodes == 1 else "solo_only"
    if yaml_file.as_json(fields.get(barred)) not in (None, False, "false"):
        raise OptionError(f"the recipe is {barred}; {remedy if nodes == 1 else 'drop --nnodes'}")
    least = str(fields.get("min_nodes") or 1)
    if not (least.isdecimal() and len(least) < 9 and int(least) <= nodes):
        raise OptionError(f"the recipe has min_nodes {least}; {remedy}")


def _mapping(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key) or {}
    if not isinstance(value, dict):
        raise OptionError(f"`{key}` must be a mapping, with lines of the form `name: value`")
    return dict(value)


def _render(command: str, pattern: re.Pattern[str], placeholders: Mapping[str, Any]) -> str:
    texts = {
        name: json.dumps(yaml_file.as_json(v)) if isinstance(v, dict | list) else str(v)
        for name, v in placeholders.items()
        if v is not None
    }
    size = len(command)

    def replace(match: re.Match[str]) -> str:
        nonlocal size
        if match.lastgroup == "doubled":
            return match[0][0]
        if (name := match["name"]) not in texts:
            line = command.count("\n", 0, match.start()) + 1
            problem = (
                f"uses {{{name}}}, which has no value; `defaults` gives {', '.join(texts)}"
                if name
                else "has a lone brace; write {name} for a default, and {{ or }} for a brace"
            )
            raise OptionError(f"line {line} of the command {problem}")
        size += len(texts[name])
        if size > values.MAX_FILE_BYTES:
            raise OptionError(f"the command grows to over {values.MAX_FILE_BYTES // 1024} KiB")
        return texts[name]

    return pattern.sub(replace, command)


def _literal(name: str, value: object) -> str:
    if value is not None and (not isinstance(value, str) or keys.may_be_substituted(value)):
        meant = "path" if name == keys.LLAMA_FILE_VARIABLE else "key"
        raise OptionError(
            f"env.{name} must be the {meant} itself, since no substitution is made; "
            "or remove it, and export the variable"
        )
    return value or ""


def _program(words: list[str]) -> tuple[tuple[str, ...], list[str]]:
    """The program that the command runs, and its arguments."""
    if words[:1] == ["exec"]:
        words = words[1:]
    if not words:
        raise OptionError("the recipe's command is empty")
    name = words[0].rpartition("/")[2]
    for program in _PROGRAMS:
        if (name, *words[1 : len(program)]) == program:
            return program, words[len(program) :]
    raise OptionError(f"the command must start with `vllm serve`, but it runs {name!r}")
