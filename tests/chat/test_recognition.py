"""Which replies get their reasoning back, in the histories that agents make."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.chat.conversation import Conversation, Message, ToolCall
from leadout.chat.parts import Part
from leadout.chat.recognition import Recognition
from leadout.server.settings import ServerSettings
from leadout.server.store.shelf import Record, Shelf, Store

LONG = "A sentence that nobody writes twice by chance. " * 5


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def result(text):
    return Message("tool", text)


class Server:
    def __init__(self):
        self.store = Store(ServerSettings(served_model_names=("m",)))
        self.shelf = Shelf(self.store, b"", b"salt")
        self._calls = 0

    def reply(self, history, reasoning, content="", path=None):
        """The reply as a client that drops reasoning holds it."""
        parts, calls = [Part("reasoning", reasoning), Part("content", content)], []
        if path:
            self._calls += 1
            parts += [Part("call", "read"), Part("arguments", f'{{"path": "{path}", "n": 1.0}}')]
            calls = [ToolCall(f"call_{self._calls}", "read", {"path": path, "n": 1.0})]
        found = self._recognition(history).memento(parts, [call.id for call in calls])
        self.shelf.write([Record(found.name, {found.name: found.value}, found.marks)])
        return Message("assistant", content, None, calls)

    def restored(self, history, most=10**6, **options):
        messages = self._recognition(history, **options).restored(most).conversation.messages
        return [message for message in messages if message.role == "assistant"]

    def thoughts(self, history, **options):
        return [message.reasoning for message in self.restored(history, **options)]

    def _recognition(self, history, **options):
        return Recognition(Conversation(messages=history, **options), self.shelf)


@pytest.fixture
def server():
    server = Server()
    yield server
    server.store.close()


def with_call(reply, **changes):
    return replace(reply, calls=[replace(reply.calls[0], **changes)])


@pytest.mark.parametrize("reasoning", [None, " ", "hm"])
def test_a_reply_comes_back_as_it_was_written_with_the_clients_ids(server, reasoning):
    written = server.reply([user("go")], " hm\n", "\nLooking.\n", "a")
    sent = with_call(written, id="0", arguments={"n": 1, "path": "a"})
    sent = replace(sent, content="Looking.", reasoning=reasoning)
    [reply] = server.restored([user(" go\n"), sent, result("x")])
    assert repr(reply) == repr(with_call(replace(written, reasoning=" hm\n"), id="0"))


@pytest.mark.parametrize(
    ("arguments", "thought"),
    [({"path": "a", "n": 1, "limit": 10}, "hm"), ({}, "hm"), ({"path": "b", "n": 1}, None)],
)
def test_a_call_with_its_id_may_gain_or_lose_arguments_but_not_change_them(
    server, arguments, thought
):
    sent = with_call(server.reply([user("go")], "hm", path="a"), arguments=arguments)
    assert server.restored([user("go"), sent]) == [replace(sent, reasoning=thought)]


def test_what_the_client_wrote_stays(server):
    reply = server.reply([user("go")], "hm", "Yes.")
    for own in (
        replace(reply, reasoning="mine"),
        replace(reply, content="<think>mine</think>Yes."),
        replace(reply, content="Yes!"),
    ):
        assert server.restored([user("go"), own, user("on")]) == [own]
    assert server.restored([user("go"), reply], ending="continue") == [reply]


@pytest.mark.parametrize(
    "other",
    [
        [system("Mail 1"), user("Ham?")],
        [system("Mail 2"), user("Spam?")],
        [user("Spam?")],
        [system("Mail 1"), user("Spam?"), user("Spam?")],
    ],
)
def test_a_short_reply_after_another_history_is_another_reply(server, other):
    reply = server.reply([system("Mail 1"), user("Spam?")], "about 1", "Yes.")
    assert server.thoughts([*other, reply]) == [None]


def test_a_short_reply_after_another_result_is_another_reply(server):
    history = [user("go"), server.reply([user("go")], "hm", LONG, "a")]
    reply = server.reply([*history, result("passed")], "it passed", "Done.")
    assert server.thoughts([*history, result("failed"), reply]) == ["hm", None]


def test_replies_that_differ_only_in_reasoning_are_told_apart_by_id_or_not_at_all(server):
    asked = [user("go")]
    first, second = (server.reply(asked, thought, path="a") for thought in "12")
    for reply, thought in ((first, "1"), (second, "2"), (with_call(first, id="0"), None)):
        assert server.thoughts([*asked, reply]) == [thought]
    for thought, expected in (("1", "1"), ("1", "1"), ("", None), ("1", None)):
        assert server.thoughts([*asked, server.reply(asked, thought, LONG)]) == [expected]


def test_a_conversation_keeps_its_start_when_another_begins_alike(server):
    history = [user("hi"), server.reply([user("hi")], "mine", "Hello."), user("Add 2 and 2.")]
    history.append(server.reply(history, "sum", "4"))
    server.reply([user("hi")], "theirs", "Hello.")
    assert server.thoughts(history) == ["mine", "sum"]


def test_a_clock_in_the_system_prompt_changes_nothing(server):
    reply = server.reply([system("It is 2027-01-02 9:59:58 AM."), user("hi")], "hm", "Hello.")
    assert server.thoughts([system("It is 2027-01-03 10:00:03 PM."), user("hi"), reply]) == ["hm"]


def new_system_prompt(history):
    return [system(f"Notes: {len(history)}"), *history[1:]]


def pruned(history):
    return [result("cleared") if m.role == "tool" else m for m in history[:-4]] + history[-4:]


def compacted(history):
    return history if len(history) < 9 else [user(f"Summary {len(history)}"), *history[-6:]]


def renamed(history):
    return [with_call(message, id="0") if message.calls else message for message in history]


@pytest.mark.parametrize(
    "changes",
    [
        [new_system_prompt],
        [pruned],
        [compacted],
        [new_system_prompt, pruned, compacted],
        [renamed],
        [renamed, new_system_prompt, pruned],
    ],
)
def test_an_agent_that_rewrites_its_history_loses_no_reasoning(server, changes):
    history, thoughts = [system("Work.")], []

    def step(history, **reply):
        sent = history
        for change in changes:
            sent = change(sent)
        found = server.thoughts(sent)
        assert found == thoughts[len(thoughts) - len(found) :]
        thoughts.append(f"thought {len(thoughts)}")
        return [*history, server.reply(sent, thoughts[-1], **reply)]

    for turn in range(6):
        history = step([*history, user("Go on.")], path=f"{'folder/' * 12}{turn}")
        history = step([*history, result(f"text {turn}")], content="Done.")


def test_a_long_answer_is_known_without_the_calls_that_led_to_it(server):
    asked = [user("go"), server.reply([user("go")], "first", path="a"), result("x")]
    answer = server.reply(asked, "second", LONG)
    assert server.thoughts([user("go"), answer]) == ["second"]
    assert server.thoughts([user("stop"), answer]) == [None]


def test_a_history_cannot_multiply_what_is_stored(server):
    first, second = (server.reply([user(text)], text * 10, path="a") for text in "12")
    assert server.thoughts([user("go"), first, first, first]) == [None, None, "1" * 10]
    assert server.thoughts([user("go"), first, second], most=15) == [None, "2" * 10]


STEPS = st.tuples(
    st.integers(0, 30),
    st.sampled_from([user("a"), user("b"), result("a"), system("1:00"), system("2:00")]),
    st.sampled_from([("ok", None), (LONG, None), ("", "a"), (LONG, "a")]),
    st.sampled_from([list, renamed]),
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=4, max_size=14))
def test_branches_and_retries_of_few_words_never_get_anothers_reasoning(steps):
    server, branches = Server(), [([], [])]
    for number, (origin, message, reply, change) in enumerate(steps):
        history, thoughts = branches[origin % len(branches)]
        history = change([*history, message])
        history.append(server.reply(history, str(number), *reply))
        branches.append((history, [*thoughts, str(number)]))
        for history, thoughts in branches[1:]:
            for found, true in zip(server.thoughts(history), thoughts, strict=True):
                assert found in (None, true)
    server.store.close()
