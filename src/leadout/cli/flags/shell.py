"""Split one simple shell command into words, without a shell.

`shlex` drops the quotes before one can tell `'$x'` from `$x`, and knows no line continuations.
"""

import re

from leadout.errors import OptionError

_PIECE = re.compile(
    r"""
      (?P<continuation> \\ [^\S\n]* (?: \n (?: [^\S\n]* (?: \#[^\n]* )? \n )* | \Z ) )
    | (?P<newline> \n )
    | (?P<space> [^\S\n]+ )
    | ' (?P<single> [^']* ) '
    | " (?P<double> (?: [^"\\] | \\. )*+ ) "
    | \\ (?P<escaped> . )
    | (?P<plain> [^\s'"\\|&;<>()$`]+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(r"""\\([$`"\\])|\\\n|([$`])""")
_CONSTRUCTS = {
    "|": "a pipe",
    "&": "a list or a background job",
    ";": "a list",
    "<": "a redirection",
    ">": "a redirection",
    "(": "a subshell",
    ")": "a subshell",
    "$": "a substitution",
    "`": "a substitution",
}


def split(command: str) -> list[str]:
    """The words of `command`. Anything that only a shell could carry out raises `OptionError`.

    Blank lines and comments may interrupt a continued line, as when a flag is commented out.
    """
    words: list[list[str]] = []
    in_word = ended = False
    position = 0
    while position < len(command):
        if command[position] == "#" and not in_word:
            position = command.find("\n", position) % (len(command) + 1)
            continue
        piece = _PIECE.match(command, position)
        if piece is None:
            raise _refusal(command[position], command, position)
        kind = piece.lastgroup
        if kind in ("newline", "space"):
            in_word = False
            ended |= kind == "newline" and bool(words)
        elif kind and kind != "continuation":
            if ended:
                raise OptionError(
                    f"line {_line(command, position)} of the command starts a second command; "
                    "if it continues the first, end the line before it with a backslash"
                )
            if not in_word:
                words.append([])
            in_word = True
            words[-1].append(_unescape(piece) if kind == "double" else piece[kind])
        position = piece.end()
    return ["".join(word) for word in words]


def _unescape(piece: re.Match[str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[2]:
            raise _refusal(match[2], piece.string, piece.start())
        return match[1] or ""

    return _IN_DOUBLE_QUOTES.sub(replace, piece["double"])


def _refusal(character: str, command: str, position: int) -> OptionError:
    where = f"line {_line(command, position)} of the command"
    if character not in _CONSTRUCTS:
        return OptionError(f"{where} opens a quote ({character}) that is never closed")
    return OptionError(
        f"{where} has {_CONSTRUCTS[character]} ({character}), but recipes are never run by a "
        "shell; remove it, or put it in single quotes if it is plain text"
    )


def _line(command: str, position: int) -> int:
    return command.count("\n", 0, position) + 1
