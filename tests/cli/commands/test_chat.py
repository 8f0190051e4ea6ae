import io
import json

import pytest

from leadout.cli.commands import chat
from leadout.cli.main import main
from leadout.errors import RequestError
from support.scripted import ScriptedEngine


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def engine(tmp_path, monkeypatch):
    engine = ScriptedEngine(tmp_path)
    monkeypatch.setattr(chat, "load_with_progress", lambda _: engine)
    return engine


def test_only_the_answer_goes_to_standard_output(engine, capsys):
    engine.say("[bold]hm</think>Paris [1]", burst=2)
    assert main(["chat", "m", "--prompt", "Capital?", "--system", "Be brief."]) == 0
    printed = capsys.readouterr()
    assert printed.out == "Paris [1]\n"
    assert printed.err.startswith("[bold]hm\n[")
    assert " tok/s" in printed.err and "drafts accepted" in printed.err
    assert "Be brief." in engine.prompt() and "Capital?" in engine.prompt()
    assert not engine.alive


def test_json_holds_the_reply_and_sampling_flags_reach_the_engine(engine, capsys, monkeypatch):
    engine.say("hm</think>" + "on and " * 50)
    monkeypatch.setattr("sys.stdin", io.StringIO("piped question\n"))
    words = "chat m --prompt - --json --temp 0.5 --seed 3 --max-tokens 9"
    assert main(words.split()) == 0
    reply, params = json.loads(capsys.readouterr().out), engine.requests[0].params
    assert (reply["reasoning"], reply["finish_reason"]) == ("hm", "length")
    assert reply["completion_tokens"] == 9
    assert (params.temperature, params.seed, params.top_p) == (0.5, 3, None)
    assert "piped question" in engine.prompt()


def test_turns_build_on_each_other_until_cleared(engine, capsys, monkeypatch):
    for text in ("pondering</think>alpha", "</think>beta", "</think>gamma"):
        engine.say(text)
    monkeypatch.setattr("sys.stdin", io.StringIO("first\n\nsecond\n/clear\nthird\n/exit\nfourth\n"))
    assert main(["chat", "m"]) == 0
    assert capsys.readouterr().out == "alpha\nbeta\ngamma\n"
    assert all(word in engine.prompt(1) for word in ("first", "pondering", "alpha", "second"))
    assert "first" not in engine.prompt(2)


def test_help_names_the_commands_and_does_not_reach_the_model(engine, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("/help\n/helpers/a.py is gone\n"))
    assert main(["chat", "m"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "ok\n" and all(name in printed.err for name in ("/clear", "/exit"))
    assert len(engine.requests) == 1 and "<user>/helpers/a.py" in engine.prompt()


@pytest.mark.parametrize(("stream", "status", "asked"), [(Keyboard, 0, 1), (io.StringIO, 1, 0)])
def test_a_failed_turn_stops_a_script_but_not_a_person(
    engine, capsys, monkeypatch, stream, status, asked
):
    engine.say(refusal=RequestError("the prompt is too long"))
    monkeypatch.setattr("sys.stdin", stream("rambling\nshort\n"))
    assert main(["chat", "m"]) == status
    assert "the prompt is too long" in capsys.readouterr().err
    assert len(engine.requests) == asked
    assert all("rambling" not in engine.prompt(index) for index in range(asked))
