"""The tokens of log-probabilities join to the reply's text, and their offsets point into it."""

import pytest
import tokenizers

from leadout.backends.scores import Logprobs
from leadout.checkpoints.locate import locate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.detokenizer import Detokenizer
from leadout.engine.interface import Request, Update
from leadout.engine.job import Job
from support import ggufs
from support.chat_models import PLAIN, tokenizer
from support.scripted import ScriptedEngine, serving

SCORE = Logprobs(-1.0, 1, [])


class Reciting(ScriptedEngine):
    """Says the tokens of `reply` through a real job, and so its detokeniser and stop strings."""

    reply = ()

    def submit(self, request: Request, listener):
        job = Job(
            request,
            listener,
            tokenizer=self.info.tokenizer,
            end_tokens=(),
            max_model_len=len(request.prompt) + len(self.reply),
            constraint=None,
        )
        tokens = [job.commit(token, "target", SCORE) for token in self.reply]
        listener(Update(tokens, job.finish, 0, [SCORE] * (len(request.prompt) - 1)))
        return lambda: None


@pytest.fixture(scope="module", params=["sentence piece", "byte level"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "sentence piece":
        path = ggufs.write(folder / "v.gguf", "llama", ggufs.sentence_piece())
        vocabulary = locate(str(path)).tokenizer()
    else:
        vocabulary = Tokenizer(tokenizers.Tokenizer.from_str(tokenizer().inner.to_str()))
        vocabulary.inner.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    engine = Reciting(folder, PLAIN, tokenizer=vocabulary)
    with serving(engine) as http:
        yield engine, http


def continuation(vocabulary, text):
    """The tokens of a text that follows another."""
    head, whole = (vocabulary.encode(t, add_special_tokens=False) for t in ("1", "1" + text))
    return whole[len(head) :]


@pytest.mark.parametrize("text", [" the the", " 世界 then\n é"])
def test_the_bytes_of_a_chat_reply_join_to_its_text(served, text):
    engine, http = served
    engine.reply = continuation(engine.info.tokenizer, text)
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True}
    [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text
    assert choice["message"]["content"] == text
    assert "".join(entry["token"] for entry in entries).startswith(" the the" * text.isascii())


@pytest.mark.parametrize("stop", [[], ["the never", "界!"]])
@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("prompt", ["a 世界 b", " the  the", "the 世"])
def test_each_offset_is_where_its_token_begins(served, prompt, as_ids, stop):
    engine, http = served
    vocabulary, reply = engine.info.tokenizer, " the 世界 then"
    skipped = min(vocabulary.special_ids)
    engine.reply = [skipped, *continuation(vocabulary, reply)]
    given = vocabulary.encode(prompt, add_special_tokens=False) if as_ids else prompt
    body = {"prompt": given, "echo": True, "logprobs": 0, "stop": stop, "max_tokens": 99}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == prompt + reply
    # A token for each byte of a wide character, all with its offset.
    columns, place, parts = choice["logprobs"], 0, 0
    for token, offset in zip(columns["tokens"], columns["text_offset"], strict=True):
        assert offset == place
        if token == "\ufffd":
            parts += 1
            place += parts % 3 == 0
        elif vocabulary.token_id(token) not in vocabulary.special_ids:
            assert choice["text"].startswith(token, offset)
            place += len(token)
    assert place == len(choice["text"])


def test_a_space_after_a_character_of_bytes_is_kept(served):
    vocabulary = served[0].info.tokenizer
    detokenizer = Detokenizer(vocabulary, continuation(vocabulary, "世"), skip_special=True)
    assert "".join(map(detokenizer.add, continuation(vocabulary, " the"))) == " the"


def test_the_pieces_of_tokenize_keep_their_spaces(served):
    body = {"content": "1 the the", "with_pieces": True}
    pieces = served[1].post("/tokenize", json=body).json()["tokens"]
    assert "".join(each["piece"] for each in pieces).endswith("1 the the")
