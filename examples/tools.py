"""Tool calls and structured answers from a gateway, with OpenAI's client and with LangChain.

experts gateway --model ibm-granite/granite-3.1-1b-a400m-instruct --local
pip install openai langchain-openai
python examples/tools.py
"""

import argparse
import json

import openai
import pydantic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

WEATHER = {"role": "user", "content": "What is the weather in Oslo?"}
CAPITAL = {"role": "user", "content": "Name the capital of Norway and its country, as JSON."}
SETTINGS = {"model": "any", "temperature": 0, "max_tokens": 100}
TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class City(pydantic.BaseModel):
    name: str
    country: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"17 degrees and sunny in {city}"


def with_openai(client: openai.OpenAI, stream: bool) -> str:
    def ask(messages):
        request = {"messages": messages, "tools": [{"type": "function", "function": TOOL}], **SETTINGS}
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as chunks:
            return chunks.get_final_completion().choices[0].message

    messages = [WEATHER, calling := ask([WEATHER])]
    for call in calling.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ask(messages).content


def with_langchain(model: ChatOpenAI) -> str:
    agent = model.bind_tools([weather := tool(get_weather)])
    calling = agent.invoke([WEATHER])
    return agent.invoke([WEATHER, calling, *map(weather.invoke, calling.tool_calls)]).content


def main(url: str) -> None:
    with openai.OpenAI(base_url=url, api_key="none") as client:
        print("openai, tools:", with_openai(client, stream=False))
        print("openai, tools, streamed:", with_openai(client, stream=True))
        answer = client.chat.completions.parse(messages=[CAPITAL], response_format=City, **SETTINGS)
        print("openai, parse:", answer.choices[0].message.parsed)
    with openai.DefaultHttpxClient() as connections:
        model = ChatOpenAI(base_url=url, api_key="none", http_client=connections, **SETTINGS)
        print("LangChain, bind_tools:", with_langchain(model))
        print("LangChain, with_structured_output:", model.with_structured_output(City).invoke([CAPITAL]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="http://localhost:8000/v1")
    main(parser.parse_args().url)
