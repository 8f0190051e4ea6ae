"""The parts of which tests and the soak build small and heavy requests."""

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SMALL = {"prompt": "hi", "max_tokens": 4}
HI = {"messages": [{"role": "user", "content": "hi"}]}


def properties(count, *, required):
    names = [f"p{index}" for index in range(count)]
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    return schema | {"required": names * required}
