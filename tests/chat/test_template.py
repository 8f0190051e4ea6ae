import json
from pathlib import Path

import pytest

from leadout.chat.template import ChatTemplate
from leadout.errors import CheckpointError, OptionError, RequestError
from support.chat_models import FUNCTIONS, tokenizer, write_template

# A template that never reads the messages is refused.
READS = "{% if messages %}{% endif %}"
HI = [{"role": "user", "content": "hi"}]


def write_config(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_real_laguna_prompts_are_reproduced(laguna_data):
    template = ChatTemplate.load(laguna_data / "S-2.1")
    cases = json.loads((laguna_data / "S-2.1-NVFP4/samples/chat_ref.json").read_text())
    assert len(cases) == 7
    for case in cases:
        options = case["kw"]
        rendered = template.render(
            options.pop("messages"),
            tools=options.pop("tools", None),
            add_generation_prompt=options.pop("add_generation_prompt", False),
            template_kwargs=options,
        )
        assert rendered == case["rendered"], case["name"]


@pytest.mark.real_model
@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_templates_render_as_in_transformers(model):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download(model, allow_patterns=["*.json"])
    messages = [{"role": "system", "content": "é <b>"}, *HI]
    tools = [{"type": "function", "function": definition} for definition in FUNCTIONS]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert ChatTemplate.load(Path(folder)).render(messages, tools=tools) == expected


def test_sources_in_order_of_precedence(tmp_path):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "list" + READS}]
    write_config(tmp_path, chat_template=named)
    assert ChatTemplate.load(tmp_path).render(HI) == "list"
    write_config(tmp_path, chat_template="config" + READS)
    assert ChatTemplate.load(tmp_path).render(HI) == "config"
    assert ChatTemplate.load(write_template(tmp_path, "file" + READS)).render(HI) == "file"
    assert ChatTemplate.load(tmp_path, "given" + READS).render(HI) == "given"


def test_what_templates_expect_of_their_environment(tmp_path):
    write_config(tmp_path, bos_token={"content": "<s>"}, eos_token="</s>", add_bos_token=True)
    source = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m.content }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ {'b': '<é>', 'a': 1} | tojson }}"
        "{{ strftime_now('%%') }}{{ eos_token }}"
    )
    assert ChatTemplate.load(tmp_path, source).render(HI * 2) == '<s>\nhi{"b": "<é>", "a": 1}%</s>'


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        (None, {}, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{% include 'other' %}", {}, "no loader"),
        ("x", {"messages": []}, "may not set 'messages'"),
    ],
)
def test_failures_to_render_are_request_errors(tmp_path, source, kwargs, message):
    template = ChatTemplate.load(tmp_path, source and source + READS)
    with pytest.raises(RequestError, match=message):
        template.render(HI, template_kwargs=kwargs)


def test_a_broken_template_is_blamed_on_its_origin(tmp_path):
    with pytest.raises(OptionError, match="line 2"):
        ChatTemplate.load(tmp_path, "\n{% if %}")
    with pytest.raises(CheckpointError, match="--chat-template"):
        ChatTemplate.load(write_template(tmp_path, "{{ x | no_such_filter }}"))


def test_the_template_for_tools_is_chosen_as_in_transformers(tmp_path):
    from transformers import PreTrainedTokenizerFast

    def rendered(*override):
        template = ChatTemplate.load(tmp_path, *override)
        return template.render(HI), template.render(HI, tools=FUNCTIONS)

    def saying(word):
        return f"{{% if messages %}}{word}{{% endif %}}"

    templates = {"default": saying("plain"), "tool_use": saying("listed")}
    write_config(tmp_path, chat_template=[{"name": k, "template": v} for k, v in templates.items()])
    assert rendered() == ("plain", "listed")
    judge = PreTrainedTokenizerFast(tokenizer_object=tokenizer().inner)
    judge.chat_template = templates | {"tool_use": saying("filed")}
    judge.save_pretrained(tmp_path)
    assert rendered() == ("plain", "filed")
    assert rendered(saying("given")) == ("given", "given")
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("Entry not found")
    with pytest.raises(CheckpointError, match="never reads the messages"):
        rendered()
