"""Layer the sources of flags: a recipe lies under the command line, and a --config under either."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from leadout.cli.launch import recipe, yaml_file
from leadout.cli.launch.parser import Arguments, Parser
from leadout.errors import OptionError

# The settings that a recipe's runner lets the command line put in place of a default.
_PLACEHOLDERS = {
    "host": "host",
    "port": "port",
    "tensor_parallel_size": "tensor_parallel",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "max_model_len": "max_model_len",
}


def gather(parser: Parser, words: Sequence[str]) -> Arguments:
    arguments = _with_config(parser, parser.parse(words))
    given = arguments.settings()
    if "recipe" not in given:
        return arguments
    overrides = {
        placeholder: "auto" if given[name] is None else given[name]
        for name, placeholder in _PLACEHOLDERS.items()
        if name in given
    }
    path = recipe.find(given["recipe"])
    fields = yaml_file.read_mapping(path)
    with _reading(path):
        resolved = recipe.resolve(fields, overrides, given.get("nnodes", 1))
        command = _with_config(parser, parser.parse(resolved.arguments))
        _forbid(command, "recipe")
    surroundings = Arguments(no_effect=resolved.no_effect, notes=resolved.notes)
    if resolved.api_key:
        surroundings.assignments.append((("api_key",), [resolved.api_key]))
    return surroundings + command + arguments


def _with_config(parser: Parser, arguments: Arguments) -> Arguments:
    if (path := arguments.settings().get("config")) is None:
        return arguments
    mapping = yaml_file.read_mapping(path)
    with _reading(path):
        if "recipe_version" in mapping:
            raise OptionError("this is a recipe; pass it with --recipe")
        stored = parser.parse_mapping(mapping)
        _forbid(stored, "config")
    return stored + arguments


def _forbid(arguments: Arguments, name: str) -> None:
    if name in arguments.settings():
        raise OptionError(f"a {name} cannot name another --{name}")


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None
