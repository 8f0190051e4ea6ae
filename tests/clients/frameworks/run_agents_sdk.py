"""OpenAI's Agents SDK. `five_turns.py` says what it reads and prints."""

import asyncio
import json
import sys

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)


@agents.function_tool
def read(path: str, lines: int) -> str:
    """Read a file."""
    return f"{lines} lines of {path}"


async def main(mode):
    kind = agents.OpenAIChatCompletionsModel if "chat" in mode else agents.OpenAIResponsesModel
    history, state = [], {"auto_previous_response_id": True} if "previous" in mode else {}
    for turn in map(json.loads, sys.stdin):
        async with AsyncOpenAI(base_url=turn["url"], api_key="k") as client:
            model = kind("scripted", client)
            agent = agents.Agent("agent", instructions=turn["system"], model=model, tools=[read])
            asked = [*history, {"role": "user", "content": turn["question"]}]
            if "streamed" in mode:
                result = agents.Runner.run_streamed(agent, asked, **state)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, asked, **state)
        if state:
            state = {"previous_response_id": result.last_response_id}
        else:
            history = result.to_input_list()
        print(json.dumps(result.final_output), flush=True)


asyncio.run(main(sys.argv[1]))
