"""What agents send, through the templates of Qwen3.5, 3.6 and 3.8."""

from dataclasses import replace

import pytest

from leadout.chat.conversation import Conversation, Message, Tool, ToolCall
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import RequestError
from leadout.sampling.params import SamplingParams

VERSIONS = ["3.5", "3.6", "3.8"]
TOOLS = [Tool.of("read", "Reads.", {"type": "object", "properties": {"path": {"type": "string"}}})]
CALL = ToolCall("call_1", "read", {"path": "a.py"})
TURN = [
    Message("system", "Be brief."),
    Message("user", "Hello."),
    Message("assistant", "Hi.", "A greeting."),
    Message("user", "Fix it."),
    Message("assistant", "", "First a look.", [CALL]),
    Message("tool", "pass", answers=CALL.id, name=CALL.name),
]


@pytest.fixture(scope="module")
def chat(qwen_data, tiny_model):
    def of(version, **options):
        source = (qwen_data / "templates" / f"qwen{version}.jinja").read_text()
        return ChatFormat(ChatTemplate(source), Tokenizer.load(tiny_model()), {}, **options)

    return of


@pytest.mark.parametrize("version", VERSIONS)
def test_its_calls_and_reasoning_are_detected(chat, version):
    own = chat(version)
    assert (own.tool_call_parser, own.reasoning_parser) == ("qwen3_coder", "qwen3")
    prompt = own.prompt(Conversation(messages=TURN, tools=TOOLS), SamplingParams())
    assert prompt.syntax.thinking == "open" and prompt.turns_without_reasoning == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_late_system_messages_and_no_user_at_all_are_taken(chat, version):
    late = [*TURN, Message("system", "Mind the tests.")]
    text = chat(version).render(Conversation(messages=late, tools=TOOLS))
    assert "Mind the tests." in text and "First a look." in text and "<function=read>" in text
    assert "Be brief." in chat(version).render(Conversation(messages=TURN[:1]))


@pytest.mark.parametrize(
    ("effort", "taken"), [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("low", "low")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(chat, effort, taken):
    arguments, plain = {"reasoning_effort": effort}, Conversation(messages=TURN)
    asked = chat("3.8").render(replace(plain, template_kwargs=arguments))
    assert f"effort is set to {taken}." in asked
    assert chat("3.8", template_kwargs=arguments).render(plain) == asked
    with pytest.raises(RequestError, match="Unexpected reasoning effort"):
        chat("3.8").render(replace(plain, template_kwargs={"reasoning_effort": "zealous"}))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "arguments", [{}, {"preserve_thinking": True}, {"preserve_thinking": False}]
)
def test_it_knows_which_reasoning_is_printed(chat, version, arguments):
    own, history = chat(version), Conversation(messages=TURN, template_kwargs=arguments)
    assert own.first_with_reasoning(history) == (None if "A greeting" in own.render(history) else 3)


@pytest.mark.parametrize("version", ["3.5", "3.6"])
def test_a_branch_point_stands_where_the_next_user_will_part_the_prompt(chat, version):
    def request(messages):
        conversation = Conversation(messages=messages, tools=TOOLS)
        return chat(version).prompt(conversation, SamplingParams()).request

    now = request(TURN)
    later = request([*TURN, Message("assistant", "Done.", "So."), Message("user", "More.")])
    shared = next(i for i, token in enumerate(now.prompt) if token != later.prompt[i])
    assert 0 < shared - now.branch_points[-2] < 48  # here a tag is a token for each letter


def test_a_template_for_tools_is_judged_by_what_it_prints(tiny_model):
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    template = ChatTemplate(plain, tool_use=plain.replace("m.content", "m.reasoning ~ m.content"))
    own = ChatFormat(template, Tokenizer.load(tiny_model()), {})
    assert own.first_with_reasoning(Conversation(messages=TURN)) == len(TURN)
    assert own.first_with_reasoning(Conversation(messages=TURN, tools=TOOLS)) is None
