"""LangChain's agent. `five_turns.py` says what it reads and prints."""

import json
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def read(path: str, lines: int) -> str:
    """Read a file."""
    return f"{lines} lines of {path}"


options = {"chat": {}, "streamed": {"streaming": True}, "responses": {"use_responses_api": True}}
messages = []
for turn in map(json.loads, sys.stdin):
    model = ChatOpenAI(model="scripted", base_url=turn["url"], api_key="k", **options[sys.argv[1]])
    agent = create_agent(model, [read], system_prompt=turn["system"])
    messages = agent.invoke({"messages": [*messages, ("user", turn["question"])]})["messages"]
    print(json.dumps(messages[-1].text), flush=True)
