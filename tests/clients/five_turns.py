"""Five turns of a client against a real engine, with a restart after the third.

In each, the model thinks and calls a tool, and then thinks and answers. A client is a function from
a turn (`url`, `system` and `question`) to the answer. The programs in `frameworks/` read a turn as
a line of JSON, and print the answer as one.
"""

from contextlib import closing

from support.chat_models import call, tokenizer
from support.forced import ForcedEngine
from support.scripted import serving

SYSTEM = "".join(f"Rule {number} is to work with care. " for number in range(90))


def turn_of(number):
    """What the model writes, and the messages of a client that keeps all of it."""
    arguments = {"path": f"f{number}.py", "lines": number}
    first, second = (
        f"\nTurn {number} needs a file. " * 4,
        f"File {number} is as it should be.\n" * 4,
    )
    function = {"name": "read", "arguments": arguments}
    return [f"{first}</think>{call('read', **arguments)}", f"{second}</think>Done."], [
        {"role": "user", "content": f"Check file {number}."},
        {"role": "assistant", "reasoning": first, "tool_calls": [{"function": function}]},
        {"role": "tool", "content": f"{number} lines of f{number}.py"},
        {"role": "assistant", "reasoning": second, "content": "Done."},
    ]


def run(client, model, folder, **settings):
    """Returns the cached share of each prompt but the first."""
    kept, shares, heads = [{"role": "system", "content": SYSTEM}], [], set()
    for numbers in ((1, 2, 3), (4, 5)):
        with (
            closing(ForcedEngine(model, kv_cache_dir=str(folder))) as engine,
            serving(engine, kv_cache_dir=str(folder), **settings) as http,
        ):
            for number in numbers:
                texts, messages = turn_of(number)
                for text in texts:
                    engine.say(text)
                url, question = str(http.base_url.join("/v1")), messages[0]["content"]
                assert client({"url": url, "system": SYSTEM, "question": question}) == "Done."
                for prompt, new in zip(engine.prompts[-2:], (1, 3), strict=True):
                    body = {"messages": kept + messages[:new], "restore_reasoning": False}
                    expected = http.post("/tokenize", json=body).json()["tokens"]
                    # Each client has its own way to describe the tool.
                    head, _, turns = tokenizer().decode(prompt).partition("<user>")
                    assert turns == tokenizer().decode(expected).partition("<user>")[2]
                    heads.add(head)
                kept += messages
            shares += [n / len(p) for n, p in zip(engine.cached, engine.prompts, strict=True)]
    assert len(heads) == 1 and len(shares) == 10
    return shares[1:]
