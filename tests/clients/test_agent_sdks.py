"""SmolLM3-3B on its real weights, as an agent in each SDK and through each protocol.

Each SDK asks for one call in a turn. Otherwise this model writes the file before it has read it.
"""

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.agents import HERE, KEY, endpoint, run
from tests.tiny import SMOLLM3

INSTRUCTIONS = "You edit files. Call one tool at a time, and wait for its result. /no_think"
TASK = "Read menu.txt. Then write it back, with herring replaced by salmon."
OLD, NEW = "Friday: herring with 3 potatoes", "Friday: salmon with 3 potatoes"
PROTOCOLS = ["chat", "responses", "messages"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {"model": SMOLLM3, "max_model_len": 4096, "kv_cache_tokens": 8192}
    with endpoint(tmp_path_factory.mktemp("server"), options) as server:
        yield server


@pytest.fixture
def tools(server, tmp_path):
    """Checks afterwards that the task was done. Only by reading can the model know the text."""
    (menu := tmp_path / "menu.txt").write_text(OLD)

    def read_file(path: str) -> str:
        """Returns a file's text."""
        return {menu.name: menu}[path].read_text()

    def write_file(path: str, text: str) -> str:
        """Replaces a file's text."""
        {menu.name: menu}[path].write_text(text)
        return "Written."

    with server.task():
        yield [read_file, write_file]
        assert menu.read_text().strip() == NEW


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_vercels_ai_sdk(server, tools, tmp_path, protocol):
    arguments = [protocol, f"{server.url}/v1", SMOLLM3, INSTRUCTIONS, TASK]
    finished = run(["node", HERE / "ai_sdk.js", *arguments], tmp_path, seconds=800)
    assert finished.returncode == 0, finished.stderr[-3000:]


@pytest.mark.parametrize("is_chained", [False, True])
def test_openai_agents(server, tools, is_chained):
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    agent = agents.Agent(
        name="editor",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel(SMOLLM3, client),
        model_settings=agents.ModelSettings(temperature=0, parallel_tool_calls=False),
        tools=list(map(agents.function_tool, tools)),
    )
    assert agents.Runner.run_sync(agent, TASK, auto_previous_response_id=is_chained).final_output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pydantic_ai(server, tools, protocol):
    if protocol == "messages":
        model = AnthropicModel(
            SMOLLM3, provider=AnthropicProvider(base_url=server.url, api_key=KEY)
        )
    else:
        kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
        model = kind(SMOLLM3, provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY))
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=tools)
    # With Anthropic's later versions, it leaves the temperature out.
    version = {"anthropic-version": "2023-06-01"}
    settings = {"temperature": 0, "parallel_tool_calls": False, "extra_headers": version}
    assert agent.run_sync(TASK, model_settings=settings).output


def test_it_reasons_and_calls_a_tool_alike_through_all_three_protocols(server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Gives a city's weather now."}
    asked = [{"role": "user", "content": "What is the weather in the capital of Norway?"}]
    request = {"model": SMOLLM3, "extra_body": {"temperature": 0}}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    claude = anthropic.Anthropic(base_url=server.url, api_key=KEY)

    tools = [{"type": "function", "function": function | {"parameters": schema}}]
    message = (
        client.chat.completions.create(**request, messages=asked, tools=tools).choices[0].message
    )
    [call] = message.tool_calls
    assert "Oslo" in message.reasoning
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Oslo"}')

    tools = [{"type": "function", "parameters": schema, **function}]
    with client.responses.stream(**request, input=asked, tools=tools) as stream:
        thought, *_, item = stream.get_final_response().output
    assert (thought.content[0].text, item.arguments) == (message.reasoning, call.function.arguments)

    tools = [function | {"input_schema": schema}]
    with claude.messages.stream(**request, messages=asked, tools=tools, max_tokens=2000) as stream:
        thought, *_, used = stream.get_final_message().content
    assert (thought.thinking, used.input) == (message.reasoning, {"city": "Oslo"})
