"""The parsers under vLLM's names, and choosing them for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from leadout.chat.reasoning import THINK_CLOSE, THINK_OPEN
from leadout.chat.tools.base import CallFormat
from leadout.chat.tools.json_calls import GraniteFormat, HermesFormat
from leadout.chat.tools.poolside import PoolsideFormat
from leadout.chat.tools.qwen_xml import QwenXmlFormat

TOOL_CALL_PARSERS: Mapping[str, CallFormat | None] = {
    "poolside_v1": PoolsideFormat(),
    "granite": GraniteFormat(),
    "hermes": HermesFormat(),
    "qwen3_coder": QwenXmlFormat(),
    "qwen3_xml": QwenXmlFormat(),
    "none": None,
}
# All but `none` read the same tags; where the reasoning starts is taken from the prompt.
REASONING_PARSERS = ("poolside_v1", "qwen3", "deepseek_r1", "none")

# The first group of tags that a template holds gives its format away. Qwen3-Coder's shares Hermes's
# outer tag, and `<function=` with formats that have no parser here.
_TELLTALES = {
    ("<arg_key>",): "poolside_v1",
    ("<|tool_call|>",): "granite",
    ("<tool_call>", "<parameter="): "qwen3_coder",
    ("<function=",): "none",
    ("<tool_call>",): "hermes",
}


def choose_tool_call_parser(generation_config: Mapping[str, Any], template: str) -> str:
    if (named := str(generation_config.get("tool_call_parser"))) in TOOL_CALL_PARSERS:
        return named
    fitting = (name for tags, name in _TELLTALES.items() if all(tag in template for tag in tags))
    return next(fitting, "none")


def choose_reasoning_parser(generation_config: Mapping[str, Any], template: str) -> str:
    if (named := str(generation_config.get("reasoning_parser"))) in REASONING_PARSERS:
        return named
    if THINK_OPEN not in template and THINK_CLOSE not in template:
        return "none"
    return "poolside_v1" if "<arg_key>" in template else "qwen3"
