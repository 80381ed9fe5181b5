"""Each library, set up as its documentation shows, on the Responses API at `OPENAI_BASE_URL`.

Each builder imports its library and returns `run(message)`, for the reply, and `stream(message)`, for its pieces.
"""

import json
from functools import partial

MODEL = "gpt-5.4-nano"  # in every price table; pydantic-ai searches tools on the client for it
INSTRUCTIONS = "You are a helpful assistant."


def toolaware(functions, **settings):
    from toolaware import Settings, ToolAwarePipeline, tool
    from toolaware.guards import PermissionGate

    pipeline = ToolAwarePipeline(
        llm=f"openai:{MODEL}",
        tools=[tool(read_only="get_" in function.__name__)(function) for function in functions],
        permissions=PermissionGate(allow=["*"]),
        settings=Settings(**settings),
    )

    def user(message):  # many users, as the default rate limits are for one person
        return f"user-{hash(message) % 10_000}"

    async def run(message):
        return (await pipeline.run(message, user=user(message))).reply

    async def stream(message):
        async for event in pipeline.stream(message, user=user(message)):
            if event.type == "text":
                yield event.delta

    return run, stream


def pydantic_ai(functions, search=False):
    from pydantic_ai import Agent, Tool

    tools = [Tool(function, defer_loading=search) for function in functions]
    agent = Agent(f"openai-responses:{MODEL}", instructions=INSTRUCTIONS, tools=tools)

    async def run(message):
        return (await agent.run(message)).output

    async def stream(message):
        async with agent.run_stream(message) as result:
            # By default pieces are gathered for 0.1 s, which would count against its first word.
            async for piece in result.stream_text(delta=True, debounce_by=None):
                yield piece

    return run, stream


def openai_agents(functions, search=False):
    from agents import Agent, Runner, ToolSearchTool, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    tools = [function_tool(function, defer_loading=search) for function in functions]
    agent = Agent(
        "assistant", instructions=INSTRUCTIONS, model=MODEL, tools=tools + [ToolSearchTool()] * search
    )

    async def run(message):
        return (await Runner.run(agent, message)).final_output

    async def stream(message):
        async for event in Runner.run_streamed(agent, message).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return run, stream


def langchain(functions, search=False):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolSearchMiddleware
    from langchain.tools import tool
    from langchain_openai import ChatOpenAI

    tools = [tool(function, parse_docstring=True) for function in functions]
    agent = create_agent(
        ChatOpenAI(model=MODEL, use_responses_api=True),
        tools,
        system_prompt=INSTRUCTIONS,
        middleware=[ToolSearchMiddleware(searchable_tools=tools)] if search else [],
    )

    async def run(message):
        return (await agent.ainvoke({"messages": [("user", message)]}))["messages"][-1].text

    async def stream(message):
        async for chunk, about in agent.astream({"messages": [("user", message)]}, stream_mode="messages"):
            if about["langgraph_node"] == "model" and chunk.text:
                yield chunk.text

    return run, stream


def bare_sdk(functions):
    """The shortest agent loop on `responses.create`: no validation, retry of tools or record."""
    import docstring_parser
    from openai import AsyncOpenAI
    from pydantic import TypeAdapter

    def describe(function):
        doc, schema = docstring_parser.parse(function.__doc__), TypeAdapter(function).json_schema()
        for parameter in doc.params:
            field = schema["properties"][parameter.arg_name]
            field["description"] = parameter.description
            del field["title"]
        return {"name": function.__name__, "description": doc.short_description, "parameters": schema}

    by_name = {function.__name__: function for function in functions}
    tools = [{"type": "function", **describe(function), "strict": False} for function in functions]
    create = partial(AsyncOpenAI().responses.create, model=MODEL, instructions=INSTRUCTIONS, tools=tools)

    async def results(response):
        items = []
        for call in response.output:
            if call.type == "function_call":
                output = json.dumps(await by_name[call.name](**json.loads(call.arguments)))
                items += call, {"type": "function_call_output", "call_id": call.call_id, "output": output}
        return items

    async def run(message):
        items = [{"role": "user", "content": message}]
        while more := await results(response := await create(input=items)):
            items += more
        return response.output_text

    async def stream(message):
        items, more = [], [{"role": "user", "content": message}]
        while more:
            items += more
            async for event in await create(input=items, stream=True):
                if event.type == "response.output_text.delta":
                    yield event.delta
            more = await results(event.response)

    return run, stream


OURS = {f"toolaware {mode}": partial(toolaware, mode=mode) for mode in ("fast", "full")}
PEERS = {"pydantic-ai": pydantic_ai, "openai-agents": openai_agents, "LangChain": langchain}
LIBRARIES = {**OURS, **PEERS, "bare SDK": bare_sdk}
SEARCHING = {f"{name} + search": partial(build, search=True) for name, build in PEERS.items()}
# What any cheaper way to audit and redact could save at most.
STRIPPED = {"fast, no audit or redaction": partial(toolaware, audit=False, redact=False)}
