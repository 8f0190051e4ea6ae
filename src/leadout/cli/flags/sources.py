"""Layer the sources of flags: a recipe lies under the command line, and a --config under either."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from leadout.cli.flags import keys, recipe, yaml_file
from leadout.cli.flags.parser import Arguments, Parser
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
    return _with_recipe(parser, _with_config(parser, _parse(parser, words)))


def _parse(parser: Parser, words: Sequence[str], *, as_llama_server: bool = False) -> Arguments:
    arguments = parser.parse(words)
    given = [key for path, value in arguments.assignments if path == ("api_key",) for key in value]
    if not as_llama_server:
        keys.refuse_commas(given)
    elif given:  # there, a repeated flag adds to the list
        listed = [key for text in given for key in keys.split(text, "--api-key")]
        arguments.assignments.append((("api_key",), listed))
    return arguments


def _with_recipe(parser: Parser, arguments: Arguments) -> Arguments:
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
        command = _parse(parser, resolved.arguments, as_llama_server=resolved.runs_llama_server)
        command = _with_config(parser, command)
        _forbid(command, "recipe")
    surroundings = Arguments(no_effect=resolved.no_effect, notes=resolved.notes)
    if resolved.key_variables:
        surroundings.assignments.append((("key_variables",), resolved.key_variables))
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
        given = stored.settings().get("api_key", ())
        if any(map(keys.may_be_substituted, given)):
            raise OptionError(
                "api-key must be the key itself, since no substitution is made; remove it and "
                f"export {keys.VLLM_VARIABLE}, or use api-key-file for a key with $ or ` in it"
            )
        keys.refuse_commas(given)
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
