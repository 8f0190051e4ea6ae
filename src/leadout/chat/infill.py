"""Prompts that ask for the middle of a file, token for token as llama-server builds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from leadout.chat.parser import ReplySyntax
from leadout.chat.prompt import Prompt
from leadout.chat.quoting import Quoting
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.interface import Request
from leadout.errors import RequestError
from leadout.sampling.params import SamplingParams

# Their spellings in each family, by the names that a GGUF file's keys give to the tokens.
_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim_prefix> <fim-prefix> <|code_prefix|> <|prefix|> "
    "<\uff5cfim\u2581begin\uff5c> <PRE> \u2581<PRE>",
    "fim_suf": "<|fim_suffix|> <fim_suffix> <fim-suffix> <|code_suffix|> <|suffix|> "
    "<\uff5cfim\u2581hole\uff5c> <SUF> \u2581<SUF>",
    "fim_mid": "<|fim_middle|> <fim_middle> <fim-middle> <|code_middle|> <|middle|> "
    "<\uff5cfim\u2581end\uff5c> <MID> \u2581<MID>",
    "fim_pad": "<|fim_pad|> <fim_pad> <fim-pad> <PAD>",
    "fim_rep": "<|fim_repo|> <|repo_name|> <reponame> <fim-repo> <REPO>",
    "fim_sep": "<|file_sep|>",
}
# These end a middle, though a chat model's config may name only the end of its turn.
_ENDINGS = "<|endoftext|>", "<EOT>", "\u2581<EOT>"
# llama-server's batch, which it gives to the file: three quarters before the gap and one after.
_WINDOW = 2048
# Not the request's own limit: an editor fills the cache under another, and needs the same cut.
_REPLY_TOKENS = 256
# Far more than a token has on average, so text beyond so many for each need not be tokenised.
_TOKEN_CHARACTERS = 32


class Snippet(NamedTuple):
    filename: str
    text: str


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    # The start of the line that is being typed. It follows `prefix`, and is never cut.
    typed: str = ""
    snippets: Sequence[Snippet] = ()
    # Whether the file's far ends are left out, so that the prompt is quick and fits.
    may_cut: bool = False


class InfillFormat:
    """Raises `RequestError` for a vocabulary without the tokens."""

    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._ids = {
            role: token
            for role, spellings in _SPELLINGS.items()
            for token in map(tokenizer.token_id, reversed(spellings.split()))
            if token is not None
        } | dict(tokenizer.roles)
        if not {"fim_pre", "fim_suf", "fim_mid"} <= self._ids.keys():
            raise RequestError(
                "this model cannot fill in the middle: its vocabulary has no tokens such as "
                "<fim_prefix>, <fim_suffix> and <fim_middle>. Serve one that has, such as "
                "Qwen3-Coder, or send a prompt without a suffix to /v1/completions"
            )
        endings = (
            *map(self._ids.get, ("fim_pad", "fim_rep", "fim_sep")),
            *map(tokenizer.token_id, _ENDINGS),
        )
        self._endings = [token for token in endings if token is not None]
        self._opening = tokenizer.special_tokens()[0]
        self._quoting = Quoting(tokenizer)
        self._context = max_model_len

    def prompt(self, gap: Gap, params: SamplingParams) -> Prompt:
        window = min(_WINDOW, self._context // 2)
        room = self._context - window - min(_REPLY_TOKENS, window // 2)
        others, typed = (
            self._other_files(gap.snippets, room),
            self._encode(gap.typed, self._context),
        )
        if gap.may_cut:
            reach = window * _TOKEN_CHARACTERS
            prefix = _last(self._encode(gap.prefix[-reach:]), 3 * (window // 4))
            suffix = self._encode(gap.suffix[:reach])[: max(window // 4 - 2 - len(typed), 0)]
        else:
            prefix, suffix = (
                self._encode(text, self._context) for text in (gap.prefix, gap.suffix)
            )
        ids, kept = self._ids, _last(others, room)
        tokens = [*kept, *self._opening, ids["fim_pre"], *prefix, *typed]
        tokens += [ids["fim_suf"], *suffix, ids["fim_mid"]]
        if not params.ignore_eos:
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *self._endings))
        request = Request(prompt=tokens, params=params, branch_points=[len(kept)])
        return Prompt(request=request, syntax=ReplySyntax(), is_truncated=len(others) > room)

    def _other_files(self, snippets: Sequence[Snippet], room: int) -> list[int]:
        """What precedes the file. Only its last `room` tokens are sure to be there."""
        repository, separator = self._ids.get("fim_rep"), self._ids.get("fim_sep")

        def heading(filename: str) -> list[int]:
            if separator is None:
                return self._encode("\n\n--- snippet ---\n\n")
            return [separator, *self._encode(f"{filename}\n", self._context)]

        last_first = [[] if separator is None else heading("filename")]
        length, reach = 0, room * _TOKEN_CHARACTERS
        for filename, text in reversed(snippets):
            last_first.append(heading(filename) + self._encode(text[-reach:]))
            if (length := length + len(last_first[-1])) > room:
                break
        if repository is not None:
            last_first.append([repository, *self._encode("myproject\n")])
        return list(chain.from_iterable(reversed(last_first)))

    def _encode(self, text: str, most: int | None = None) -> list[int]:
        return self._quoting.encode(self._quoting.quote(text), most)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
