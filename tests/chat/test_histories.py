"""Any history is rendered, with all of its text."""

import itertools

import pytest

from leadout.chat.conversation import Conversation, Message, Tool, ToolCall
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.sampling.params import SamplingParams
from support.chat_models import GRANITE, HERMES, PLAIN, TAGGED, TOOLS, tokenizer

HI = Message("user", "hi")
REFUSAL = "{{ raise_exception('no') }}"
TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = "{{ m.tool_calls | tojson if m.tool_calls }}"


def template(body):
    return (
        "{% for m in messages %}"
        + body
        + "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )


def unless(condition, instead=""):
    return template(f"{{% if {condition} %}}{instead}{{% else %}}{TURN}{CALLS}{{% endif %}}")


LATER_SYSTEM = "m.role == 'system' and not loop.first"
# What real templates do.
HABITS = {
    "refuses a later system message": unless(LATER_SYSTEM, REFUSAL),
    "skips a later system message": unless(LATER_SYSTEM),
    "refuses any system message": unless("m.role == 'system'", REFUSAL),
    "skips results": unless("m.role == 'tool'"),
    "skips results without calls": unless(
        "m.role == 'tool' and (loop.first or loop.previtem.role != 'tool' "
        "and not loop.previtem.tool_calls)"
    ),
    "skips text beside calls": unless("m.tool_calls", "[assistant]" + CALLS),
    "prints only the first call": template(TURN + "{{ m.tool_calls[0] if m.tool_calls }}"),
    "demands turns": unless("m.role != loop.cycle('user', 'assistant')", REFUSAL),
    "demands reasoning": unless("m.role == 'assistant' and m.reasoning is undefined", REFUSAL),
    "skips calls": GRANITE,
    "prints all": TAGGED,
}


def chat_format(source):
    return ChatFormat(ChatTemplate(source), tokenizer(), {})


def render(source, *messages, **options):
    return chat_format(source).render(Conversation(messages=messages, **options))


def history(shape):
    """A letter for each message: its role's first, `c` for a call, or `p` for two and text."""
    roles = {role[0]: role for role in ("system", "user", "assistant", "tool")}
    for index, letter in enumerate(shape):
        count = {"c": 1, "p": 2}.get(letter, 0)
        calls = [ToolCall(str(n), "ls", {"dir": f"dir{index}{n}"}) for n in range(count)]
        text = "" if letter == "c" else f"text{index}"
        yield Message(roles.get(letter, "assistant"), text, calls=calls)


@pytest.mark.parametrize("habit", HABITS)
def test_no_history_is_refused_and_no_text_is_lost(habit):
    chat = chat_format(HABITS[habit])
    for length in range(1, 5):
        for shape in itertools.product("suatcp", repeat=length):
            messages = list(history(shape))
            text = chat.render(Conversation(messages=messages))
            for message in messages:
                said = [message.content, *(call.arguments["dir"] for call in message.calls)]
                assert all(each in text for each in said), shape


@pytest.mark.parametrize("habit", list(HABITS)[:2])
def test_a_later_system_message_joins_the_neighbouring_turn(habit):
    assert render(HABITS[habit], *history("suasu")) == (
        "[system]text0[user]text1[assistant]text2[user]text3\n\ntext4[assistant]"
    )
    assert render(HABITS[habit], *history("ucts")).endswith("[tool]text2\n\ntext3[assistant]")


def test_a_system_message_goes_before_the_users_turn_that_it_follows():
    assert render(template(TURN), *history("susaus")) == (
        "[system]text0[system]text2[user]text1[assistant]text3[system]text5[user]text4[assistant]"
    )


@pytest.mark.parametrize("habit", [habit for habit in HABITS if habit != "demands reasoning"])
@pytest.mark.parametrize("shape", ["susctsptsausaus", "usaussctau"])
def test_each_prompt_is_a_prefix_of_the_next(habit, shape):
    messages = list(history(shape))
    ends = [index for index, message in enumerate(messages) if message.role == "assistant"]
    prompts = [render(HABITS[habit], *messages[:end]) for end in [*ends, len(messages)]]
    for earlier, later in itertools.pairwise(prompts):
        assert later.startswith(earlier)


def test_a_tool_gets_the_optional_fields_that_a_template_demands():
    source = (
        "{% for t in tools %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
    )
    assert render(source + PLAIN, HI, tools=[Tool.of("now")]).startswith("objectuser: hi")


@pytest.mark.parametrize("source", [TAGGED, HERMES])
@pytest.mark.parametrize(
    ("content", "apart", "ending", "thinking"),
    [
        ("<think>hm</think>4", Message("assistant", "4", "hm"), "reply", None),
        ("\n<think>\nhm\n</think>\n4", Message("assistant", "\n4", "\nhm\n"), "reply", None),
        ("<think>hm</think>4", Message("assistant", "4", "hm"), "continue", "closed"),
        ("<think>Let me", Message("assistant", "", "Let me"), "continue", "open"),
    ],
)
def test_reasoning_in_the_content_gives_the_same_prompt(source, content, apart, ending, thinking):
    chat, prompts = chat_format(source), []
    for turn in (Message("assistant", content), apart):
        messages = [HI, turn, HI] if ending == "reply" else [HI, turn]
        conversation = Conversation(messages=messages, tools=TOOLS, ending=ending)
        prompts.append(chat.prompt(conversation, SamplingParams()))
    assert prompts[0] == prompts[1]
    assert thinking in (None, prompts[0].syntax.thinking)


@pytest.mark.parametrize("opening", ["", "<think>", "<think>\\n"])
@pytest.mark.parametrize("prefill", ["<think>\n", "<think>\nLet me"])
def test_an_open_reasoning_is_continued_after_one_tag(opening, prefill):
    source = template(TURN) + f"{{# </think> #}}{{{{ '{opening}' }}}}"
    text = render(source, HI, Message("assistant", prefill), ending="continue")
    assert text == "[user]hi[assistant]" + prefill


def test_the_tags_are_text_to_a_model_that_does_not_reason():
    chat = chat_format(PLAIN)
    conversation = Conversation(messages=[HI, Message("assistant", "<think>a</think>b"), HI])
    assert "<think>a</think>b" in tokenizer().decode(chat.encode(chat.render(conversation)))


def test_each_of_two_templates_gets_the_history_that_it_prints():
    chat = ChatFormat(ChatTemplate(HABITS["skips results"], tool_use=HERMES), tokenizer(), {})
    assert chat.tool_call_parser == "hermes"
    plain, asked = (Conversation(messages=list(history("uct")), tools=t) for t in ((), TOOLS))
    assert "[user]text2" in chat.render(plain)
    assert "The ls tool." in chat.render(asked) and "[tool]text2" in chat.render(asked)
    assert not chat.prompt(asked, SamplingParams()).without_effect
