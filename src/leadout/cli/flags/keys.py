"""API keys, as vLLM and llama-server each take them. No message quotes one."""

import csv
import re
import tomllib
from collections.abc import Iterable, Mapping

from leadout.cli.flags import values
from leadout.errors import OptionError
from leadout.server.keys import Key

VLLM_VARIABLE = "VLLM_API_KEY"
LLAMA_VARIABLE = "LLAMA_API_KEY"
LLAMA_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"
VARIABLES = (VLLM_VARIABLE, LLAMA_VARIABLE, LLAMA_FILE_VARIABLE)

# As shells, Compose, Kubernetes, cmd.exe and template engines spell a variable.
_PLACEHOLDER = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{.*\}|\$\(.*\)|%[A-Z_][A-Z0-9_]*%|\{\{.*\}\}")


def split(text: str, source: str) -> list[str]:
    """llama-server's list: commas divide the keys, except within double quotes."""
    try:
        items = next(csv.reader([text.strip()], skipinitialspace=True, strict=True))
    except csv.Error:
        items = []
    # An empty list would leave the server open.
    if keys := [item.strip() for item in items if item.strip()]:
        return keys
    raise OptionError(f"{source} must hold one or more keys, with commas between")


def named_file(path: str) -> list[Key]:
    """A TOML table for each name, with its `key` and perhaps `admin = true`."""
    try:
        tables = tomllib.loads(values.file_text(path))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line \d+", str(error))
        raise ValueError(f"{path} is not valid TOML{f' in {place[0]}' if place else ''}") from None
    keys = []
    for number, (name, table) in enumerate(tables.items(), 1):
        match {"admin": False} | table if isinstance(table, dict) else None:
            case {"key": str(secret), "admin": bool(admin), **others} if not others:
                keys.append(Key(name, secret, admin))
            case _:
                raise ValueError(
                    f'entry {number} of {path} must be a table [NAME] with key = "...", '
                    "and at most admin = true besides"
                )
    if not keys:
        raise ValueError(f"{path} holds no key")
    return keys


def of_variables(variables: Mapping[str, str]) -> list[str]:
    """One that is set but blank was meant to hold a key, unless another does."""
    key, text, path = (variables.get(name, "") for name in VARIABLES)
    keys = [key] if key.strip() else []
    keys += split(text, LLAMA_VARIABLE) if text.strip() else []
    try:
        keys += values.key_file(path) if path.strip() else []
    except ValueError as error:
        raise OptionError(f"{LLAMA_FILE_VARIABLE} {error}") from None
    if not keys and (blank := [name for name in VARIABLES if name in variables]):
        raise OptionError(
            f"{blank[0]} is set but blank; give it a value, or unset it to serve without a key"
        )
    return keys


def may_be_substituted(text: str) -> bool:
    """Of a value in a file. Taken literally, "$KEY" would be a key that anyone can guess."""
    return "$" in text or "`" in text


def refuse_placeholders(keys: Iterable[str]) -> None:
    if any(map(_PLACEHOLDER.fullmatch, keys)):
        raise OptionError(
            "an API key is only the name of a variable, which nothing has substituted; "
            "give the key itself"
        )


def refuse_commas(keys: Iterable[str]) -> None:
    if any("," in key for key in keys):
        raise OptionError(
            "--api-key holds a comma, which makes two keys in llama-server and one in vLLM; "
            "for several keys write --api-key FIRST SECOND, and for one key with a comma in it "
            "use --api-key-file"
        )
