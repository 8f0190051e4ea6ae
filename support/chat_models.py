"""Tokenizers and templates that stand in for each family's, and tools to call with them."""

import functools
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from leadout.chat.conversation import Tool
from leadout.checkpoints.tokenizer import Tokenizer

END = "</assistant>"
FORMATS = ["poolside_v1", "granite", "hermes", "qwen3_coder"]

# Laguna's layout: reasoning in every turn, and a prompt that ends inside or after it.
TAGGED = """\
{% set think = enable_thinking | default(true) %}
{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}
{% for m in messages %}
{% if m.role == "assistant" %}
{% generation %}<assistant>{{ "<think>" ~ (m.reasoning or "") if think }}</think>{{ m.content }}\
{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}\
{% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>\
<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}\
</tool_call>{% endfor %}</assistant>{% endgeneration %}
{% else %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endif %}
{% endfor %}
{% if add_generation_prompt %}<assistant>{{ "<think>" if think else "</think>" }}{% endif %}"""

# Qwen's: the model opens its reasoning itself.
HERMES = """\
{% if tools %}Write JSON inside <tool_call> to use {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}\
{% endfor %}
{% if add_generation_prompt %}[assistant]\
{{ "<think>\\n</think>\\n" if enable_thinking is false }}{% endif %}"""

# Granite's: no reasoning, and earlier calls are not printed.
GRANITE = """\
{% if tools %}Write <|tool_call|> and a list to use {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}
{{ "[assistant]" if add_generation_prompt }}"""

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"


def function(name: str, required: tuple[str, ...] = (), **properties: object) -> dict:
    schemas = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return {"name": name, "description": f"The {name} tool.", "parameters": parameters}


FUNCTIONS = [
    function("ls", dir="string", n="integer", all="boolean", xs="array"),
    function("now"),
    function("read", ("path",), path="string"),
    function("write", ("text",), text="string", old="string"),
]
TOOLS = [Tool(definition) for definition in FUNCTIONS]


def call(name: str, **arguments: object) -> str:
    """A call as Laguna writes it."""
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


@functools.cache
def tokenizer() -> Tokenizer:
    """Byte-level, with merges that straddle the argument tags as Laguna's do."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END, "<|tool_call|>"],
        show_progress=False,
    )
    corpus = [call("ls", dir="src", n=3), json.dumps(FUNCTIONS), "<user>Hello there</user>"]
    inner.train_from_iterator(corpus, trainer)
    inner.add_tokens(["<think>", "</think>", "<assistant>", "<tool_call>", "</tool_call>"])
    return Tokenizer(inner)


def write_template(folder: Path, template: str) -> Path:
    (folder / "chat_template.jinja").write_text(template)
    return folder
