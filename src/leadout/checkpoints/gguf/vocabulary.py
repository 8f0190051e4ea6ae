"""The tokenizer and chat template that a GGUF file embeds.

The file has the tokens and merges, but only a name for the rules that first cut text into words.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.container import GgufFile
from leadout.checkpoints.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PREFIX = "tokenizer.ggml."

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _MARKS, _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _MARKS, _SPACES])
_OPENER = r"[^\r\n\p{L}\p{N}]?"
# Combining marks count as letters.
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_OPENER}{_UPPER}*{_LOWER}+|{_OPENER}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_SPACE = "\u2581"
_LONGEST_PIECE = 512  # SentencePiece allows no more
# Every splitting cuts this differently.
_PROBE = "It'S  12345 camelCase():\n\n  a/\r\n/ $3.5 x\u0301y \n"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# By the names in their keys. Older files have the first three.
_INFILL_KEYS = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"} | {
    f"fim_{name}": f"fim_{name}" for name in ("pre", "suf", "mid", "pad", "rep", "sep")
}
# A file has room for few end tokens, so these end a reply too. Converters have given them the
# wrong type often enough that llama.cpp makes them control tokens by their text.
_ENDINGS = {
    "</s>",
    "</assistant>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}


@dataclass(frozen=True)
class Splitting:
    """Each pattern in turn cuts the pieces that the one before it left."""

    patterns: Sequence[str]
    # What matches this is first joined to the text after it.
    leader: str | None = None
    # Whether a piece that is a token stays whole, whatever the merges say.
    whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [(self.leader, "merged_with_next")] if self.leader else []
        cuts += [(pattern, "isolated") for pattern in self.patterns]
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), how) for pattern, how in cuts]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        return pre_tokenizers.Sequence(steps)


# By the value of `tokenizer.ggml.pre`.
SPLITTINGS: Mapping[str, Splitting] = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting([_GPT2]),
        "smollm refact starcoder": Splitting([r"\p{N}", _GPT2]),
        "laguna": Splitting([_QWEN2], leader=r"(?:\r?\n)+(?!\r?\n)"),
        "llama-bpe llama3 llama-v3": Splitting([_LLAMA3], whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": Splitting([_LLAMA3]),
        "qwen2": Splitting([_QWEN2], composes=True),
        "qwen35": Splitting([_QWEN35], composes=True),
        "tekken": Splitting([_TEKKEN], whole_words=True, adds_bos=True),
        "default": Splitting([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    }.items()
    for name in names.split()
}


def read_tokenizer(file: GgufFile) -> Tokenizer:
    keys, (tokens, kinds) = file.keys, _tokens(file)
    keys.expect(f"{PREFIX}model", "gpt2", "llama")
    # The converter pads the list to the embedding's length.
    count = max((i + 1 for i, kind in enumerate(kinds) if kind != TokenType.UNUSED), default=0)
    ids = {token: index for index, token in enumerate(tokens[:count])}
    if len(ids) < count:
        twice = next(token for index, token in enumerate(tokens) if ids[token] != index)
        raise keys.fault(f"the token {twice!r} stands twice in {PREFIX}tokens")
    build = _byte_level if keys.text(f"{PREFIX}model") == "gpt2" else _sentence_piece
    inner, adds_bos = build(keys, ids, kinds)
    inner.add_tokens(
        [
            AddedToken(token, special=kind in _SPECIAL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    bos, eos = (_named(keys, name, count) for name in ("bos", "eos"))
    before = [bos] if bos is not None and keys.flag(f"{PREFIX}add_bos_token", adds_bos) else []
    after = [eos] if eos is not None and keys.flag(f"{PREFIX}add_eos_token", False) else []
    inner.post_processor = processors.TemplateProcessing(
        single=["before", "$A", "after"],
        special_tokens=[
            {"id": name, "ids": added, "tokens": [tokens[index] for index in added]}
            for name, added in (("before", before), ("after", after))
        ],
    )
    roles = {
        role: index
        for name, role in _INFILL_KEYS.items()
        if (index := _named(keys, name, count)) is not None
    }
    return Tokenizer(inner, roles)


def tokenizer_config(file: GgufFile) -> dict[str, Any]:
    """What `tokenizer_config.json` would say."""
    keys, tokens = file.keys, file.keys.items(f"{PREFIX}tokens", str, [])
    config: dict[str, Any] = {"chat_template": _templates(keys)}
    for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if tokens and (index := _named(keys, key, len(tokens))) is not None:
            config[f"{name}_token"] = tokens[index]
    return config


def end_tokens(file: GgufFile) -> list[int]:
    if f"{PREFIX}tokens" not in file.values:
        return []
    tokens, kinds = _tokens(file)
    named = {_named(file.keys, name, len(tokens)) for name in ("eos", "eot", "eom")}
    return [
        index
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if index in named or (token in _ENDINGS and kind == TokenType.CONTROL)
    ]


def splitting_name(tokenizer: Tokenizer) -> str:
    """The name of the rules that cut text as this byte-level tokenizer does."""
    cut = tokenizer.inner.pre_tokenizer
    pieces = cut.pre_tokenize_str(_PROBE) if cut else None
    alike = (
        n for n, s in SPLITTINGS.items() if s.pre_tokenizer().pre_tokenize_str(_PROBE) == pieces
    )
    return next(alike, "default")


def _templates(keys: Config) -> str | list[dict[str, str]]:
    """As in llama.cpp, a template for tools serves every request if there is no other."""
    default = keys.text("tokenizer.chat_template", "")
    if not (tool_use := keys.text("tokenizer.chat_template.tool_use", "")):
        return default
    return [
        {"name": "default", "template": tool_use if default in ("", "chatml") else default},
        {"name": "tool_use", "template": tool_use},
    ]


def _tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    tokens = file.keys.items(f"{PREFIX}tokens", str)
    kinds = file.keys.items(f"{PREFIX}token_type", int, [TokenType.NORMAL.value] * len(tokens))
    if len(kinds) != len(tokens):
        raise file.keys.fault(f"{PREFIX}token_type must have an entry for each token")
    return tokens, [
        TokenType.CONTROL if token in _ENDINGS and _is_mistyped(token, kind) else kind
        for token, kind in zip(tokens, kinds, strict=True)
    ]


def _is_mistyped(ending: str, kind: int) -> bool:
    """`</s>` is also an HTML tag, which a vocabulary may have learnt as an ordinary word."""
    return kind == TokenType.USER_DEFINED or (kind == TokenType.NORMAL and ending != "</s>")


def _named(keys: Config, name: str, count: int) -> int | None:
    """Some files say "none" with an id that is out of range, which llama.cpp ignores too."""
    index = keys.values.get(f"{PREFIX}{name}_token_id")
    return index if type(index) is int and 0 <= index < count else None


def _byte_level(
    keys: Config, ids: dict[str, int], kinds: Sequence[int]
) -> tuple[tokenizers.Tokenizer, bool]:
    name = keys.text(f"{PREFIX}pre", "default")
    if name not in SPLITTINGS:
        raise keys.fault(
            f"the pre-tokenizer {name!r} is not supported, so serve the model's safetensors; "
            f"the supported ones are {', '.join(SPLITTINGS)}"
        )
    if name == "default":
        log.warning("%s names no pre-tokenizer, so text may be cut wrongly.", keys.origin)
    splitting, merges = SPLITTINGS[name], []
    for merge in keys.items(f"{PREFIX}merges", str, []):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise keys.fault(f"the merge {merge!r} does not fit {PREFIX}tokens")
        merges.append((left, right))
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = splitting.pre_tokenizer()
    inner.decoder = decoders.ByteLevel()
    return inner, splitting.adds_bos


def _sentence_piece(
    keys: Config, ids: dict[str, int], kinds: Sequence[int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """It joins whichever neighbours make the token with the best score, which is a BPE too."""
    scores = keys.items(f"{PREFIX}scores", float, [0.0] * len(ids))
    if len(scores) < len(ids):
        raise keys.fault(f"{PREFIX}scores must have an entry for each token")
    words = [token for token, index in ids.items() if kinds[index] == TokenType.NORMAL]
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: -scores[ids[word]])
        for cut in range(1, min(len(word), _LONGEST_PIECE))
        if word[:cut] in ids and word[cut:] in ids
    ]
    unknown = next((token for token, i in ids.items() if kinds[i] == TokenType.UNKNOWN), None)
    inner = tokenizers.Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    spell: list[Any] = [normalizers.Replace(" ", _SPACE)]
    restore: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.flag(f"{PREFIX}add_space_prefix", True):
        spell.insert(0, normalizers.Prepend(_SPACE))
        restore.append(decoders.Strip(" ", left=1))
    inner.normalizer, inner.decoder = normalizers.Sequence(spell), decoders.Sequence(restore)
    return inner, True
