"""API keys, as vLLM and llama-server each take them. No message quotes one."""

import csv
from collections.abc import Iterable, Mapping

from leadout.cli.flags import values
from leadout.errors import OptionError

LLAMA_VARIABLE = "LLAMA_API_KEY"
LLAMA_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"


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


def of_llama_variables(variables: Mapping[str, str]) -> list[str]:
    text, path = variables.get(LLAMA_VARIABLE), variables.get(LLAMA_FILE_VARIABLE)
    keys = split(text, LLAMA_VARIABLE) if text else []
    try:
        return keys + (values.key_file(path) if path else [])
    except ValueError as error:
        raise OptionError(f"{LLAMA_FILE_VARIABLE} {error}") from None


def refuse_commas(keys: Iterable[str]) -> None:
    if any("," in key for key in keys):
        raise OptionError(
            "--api-key holds a comma, which makes two keys in llama-server and one in vLLM; "
            "for several keys write --api-key FIRST SECOND, and for one key with a comma in it "
            "use --api-key-file"
        )
