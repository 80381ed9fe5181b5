import asyncio
import json
import sys
from contextlib import contextmanager

import pytest
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.turns import pipeline, scripted
from tests.support.wire import Answer, Wire
from toolaware import ConfigError, Settings, Tool, ToolAwarePipeline, ToolContext, tool
from toolaware.integrations.otel import OpenTelemetryTracer
from toolaware.llm import FallbackLLM, LLMReply

SECRET = "sk-" + "ant-" + "Zq8Lm2Xv9Rt4Wn6Yb1Kc"
EMAIL = "ada@example.com"
LOOK = ("look", {"query": "rain"})


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.host = self.provider.get_tracer("host").start_as_current_span

    def pipeline(self, llm, tools=(), content=False, **keywords):
        return pipeline(llm, tools, tracer=OpenTelemetryTracer(self.provider, content), **keywords)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return {path(span) for span in self.spans}

    def errors(self):
        failed = [span for span in self.spans if span.status.status_code == StatusCode.ERROR]
        return {span.name: span.attributes["error.type"] for span in failed}

    def text(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def traces():
    return Traces()


@tool(read_only=True)
def look(query: str):
    return {"found": query}


@pytest.mark.parametrize("way", ["run", "stream", "run_sync", "inline", "submit"])
async def test_spans_nest_under_the_hosts_and_a_tools_own_under_its_span(traces, way):
    def blocking():
        with traces.host("query"):
            return 1

    async def waiting():
        with traces.host("fetch"):
            return 2

    app = traces.pipeline(scripted(("blocking", {}), ("waiting", {})), [blocking, waiting])
    with traces.host("request"):
        if way == "run":
            await app.run("Hi")
        elif way == "stream":
            async for event in app.stream("Hi"):
                if event.type == "text":
                    with traces.host("send"):
                        pass
        elif way == "submit":
            await app.submit("Hi")
        else:
            app.run_sync("Hi", inline_tools=way == "inline")
    await app.aclose()
    turn = "request > invoke_agent"
    with_model = [f"{turn} > phase {name}" for name in ("router", "selector")]
    assert traces.paths() == {
        *("request", turn),
        *(f"{turn} > phase {name}" for name in ("broker", "runner", "summarizer", "composer")),
        *with_model,
        *(f"{phase} > chat scripted" for phase in with_model),
        f"{turn} > phase runner > execute_tool blocking",
        f"{turn} > phase runner > execute_tool blocking > query",
        f"{turn} > phase runner > execute_tool waiting",
        f"{turn} > phase runner > execute_tool waiting > fetch",
        *(["request > send"] if way == "stream" else []),
    }
    assert traces.errors() == {}


async def test_concurrent_turns_never_cross(traces):
    together = asyncio.Barrier(20)

    @tool(read_only=True)
    async def meet():
        await together.wait()

    app = traces.pipeline(scripted(("meet", {})), [meet])

    async def request(number):
        with traces.host("request", attributes={"toolaware.correlation_id": f"turn-{number}"}):
            assert (await app.run("Hi", user=number, correlation_id=f"turn-{number}")).status == "completed"

    await asyncio.gather(*map(request, range(20)))
    pairs = {(span.context.trace_id, span.attributes["toolaware.correlation_id"]) for span in traces.spans}
    assert len(pairs) == len(dict(pairs)) == len(traces.named("execute_tool meet")) == 20


@pytest.mark.heavy  # it needs the newest conventions
async def test_names_and_operations_are_those_of_the_conventions(traces):
    done = LLMReply("Done.", cached_tokens=5, reasoning_tokens=1)
    app = traces.pipeline(scripted(LOOK, composer=done), [look], content=True)
    await app.run("Hi", user="ada", agent="helper", conversation_id="c1")
    known = {value for name, value in vars(conventions).items() if name.startswith("GEN_AI_")}
    used = {key for span in traces.spans for key in span.attributes if not key.startswith("toolaware.")}
    assert used <= known
    assert len(used) == 18
    operations = {span.attributes.get(conventions.GEN_AI_OPERATION_NAME) for span in traces.spans} - {None}
    names = conventions.GenAiOperationNameValues
    assert operations == {names.INVOKE_AGENT.value, names.CHAT.value, names.EXECUTE_TOOL.value}
    [turn], [call] = traces.named("invoke_agent helper"), traces.named("execute_tool look")
    assert turn.attributes["gen_ai.conversation.id"] == "c1"
    assert json.loads(turn.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Done."}], "finish_reason": "stop"}
    ]
    assert call.attributes["gen_ai.tool.call.id"] == "s1"
    assert json.loads(call.attributes["gen_ai.tool.call.result"]) == {"found": "rain"}


async def test_a_hosted_models_span_has_its_provider_and_usage(traces):
    with Wire("Hello.") as wire:
        llm = wire.llm("anthropic", price=(1, 5))
        await traces.pipeline(llm, enabled=False).run("Hi")
        await llm.aclose()
    [span] = traces.named("chat scripted-model")
    assert span.kind == SpanKind.CLIENT
    assert span.attributes["gen_ai.provider.name"] == "anthropic"
    assert span.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert [span.attributes[f"gen_ai.usage.{side}_tokens"] for side in ("input", "output")] == [100, 20]
    assert span.attributes["toolaware.cost_usd"] == pytest.approx(0.0002)


async def test_after_a_fallback_the_span_has_the_provider_and_model_that_answered(traces):
    usage = {"input_tokens": 5, "output_tokens": 2, "cache_creation_input_tokens": 5000}
    body = {"model": "spare-2027", "content": [{"type": "text", "text": "Hello."}], "usage": usage}
    with Wire([Answer(status=500), Answer(raw=body), Answer(status=500)]) as wire:
        for spare in (wire.llm("anthropic", "spare"), scripted(model="own")):
            llm = FallbackLLM(wire.llm("openai"), spare)
            await traces.pipeline(llm, enabled=False).run("Hi")
    hosted, own = (span.attributes for span in traces.named("chat scripted-model"))
    assert (hosted["gen_ai.provider.name"], hosted["gen_ai.response.model"]) == ("anthropic", "spare-2027")
    assert hosted["gen_ai.usage.cache_creation.input_tokens"] == 5000
    assert (own.get("gen_ai.provider.name"), own["gen_ai.response.model"]) == (None, "own")


async def test_cached_and_reasoning_tokens_are_there_only_if_reported(traces):
    llm = scripted(composer=[LLMReply("Hi.", cached_tokens=7, reasoning_tokens=3), "Hi."])
    for _ in range(2):
        await traces.pipeline(llm).run("Hi")
    names = "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.reasoning.output_tokens"
    counts = [list(map(span.attributes.get, names)) for span in traces.named("chat scripted")]
    assert counts == [[7, 3], [None, None]]


@pytest.mark.parametrize("limit", [64_000, 2000])
async def test_long_content_stays_json_of_its_shape_and_says_where_it_was_cut(monkeypatch, limit):
    if limit < 64_000:
        monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", str(limit))
    traces, text = Traces(), 'a "b"\n\x01' * (limit // 8)
    rows = Tool("rows", handler=lambda text: {"rows": [{"n": "x" * 90}] * (limit // 50)}, read_only=True)
    history = [{"role": role, "content": "word " * 9} for role in ("user", "assistant")] * 30
    app = traces.pipeline(scripted(("rows", {"text": text}), composer=text), [rows], content=True)
    await app.run("The last", history=history)
    content = [
        (key.removeprefix("gen_ai."), value)
        for span in traces.spans
        for key, value in span.attributes.items()
        if key.endswith(("messages", "instructions", "arguments", "result"))
    ]
    assert max(len(value) for _, value in content) <= limit
    read = {key: json.loads(value) for key, value in content}  # the turn's own span ends last
    assert read["tool.call.result"]["rows"][-1] == "[cut: more items follow]"
    assert "[cut: " in read["tool.call.arguments"]["text"]
    [answer] = read["output.messages"]
    assert (answer["finish_reason"], answer["parts"][0]["content"].endswith("shown]")) == ("stop", True)
    for messages in (json.loads(value) for key, value in content if key == "input.messages"):
        assert all(message.keys() == {"role", "parts"} for message in messages)


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_absent_or_redacted_and_exception_text_is_never_there(traces, content):
    planted = f"walrus {SECRET} {EMAIL}"

    class Broken(Exception):
        code = "narwhal"

    @tool(read_only=True)
    def crash():
        raise Broken(f"narwhal {planted}")

    steps = ("look", {"query": planted}), ("crash", {})
    llm = scripted(*steps, summarizer=Broken(f"narwhal {planted}"), composer=planted)
    turn = await traces.pipeline(llm, [look, crash], content, mode="full").run(
        planted, user=EMAIL, history=[{"role": "user", "content": planted}], metadata={"note": planted}
    )
    assert turn.status == "degraded"
    assert not [word for word in (SECRET, EMAIL, "narwhal") if word in traces.text()]
    assert ("walrus" in traces.text()) == ("walrus [SECRET_1] [EMAIL_1]" in traces.text()) == content
    assert not any(span.events or span.status.description for span in traces.spans)
    assert traces.errors() == {
        "execute_tool crash": "tool_error",
        "chat scripted": "Broken",
        "phase summarizer": "summarizer_failed",
    }


async def test_a_pause_is_no_error_and_its_resume_is_a_span_of_the_same_turn(traces):
    app = traces.pipeline(scripted(LOOK), [look], gate={"confirm": ["look"]})
    paused = await app.run("Hi", user="ada")
    assert traces.named("execute_tool look") == []
    await app.resume(paused.correlation_id, user="ada", approve=["s1"])
    assert [s.attributes["toolaware.status"] for s in traces.named("invoke_agent")] == [
        "needs_approval",
        "completed",
    ]
    assert {span.attributes["toolaware.correlation_id"] for span in traces.spans} == {paused.correlation_id}
    assert traces.errors() == {}


async def test_a_failed_turn_is_an_error_and_a_refused_one_is_not(traces):
    app = traces.pipeline(scripted(composer=RuntimeError("down")))
    await app.run(" ")
    assert (traces.errors(), traces.spans[0].attributes["toolaware.error_code"]) == ({}, "empty_message")
    turn = await app.run("Hi")
    assert traces.errors()["invoke_agent"] == turn.error.code


async def test_a_cancelled_turn_ends_every_span(traces):
    asked = asyncio.Event()

    async def hang(call):
        asked.set()
        await asyncio.Event().wait()

    running = asyncio.create_task(traces.pipeline(scripted(composer=hang)).run("Hi"))
    await asked.wait()
    running.cancel()
    await asyncio.wait([running])
    assert "invoke_agent > phase composer > chat scripted" in traces.paths()
    assert traces.named("chat scripted")[-1].attributes["toolaware.cancelled"]
    assert traces.errors() == {}


@pytest.mark.parametrize("broken", ["should_sample", "on_start", "on_end", "export"])
async def test_a_broken_sampler_processor_or_exporter_does_not_break_the_turn(
    traces, monkeypatch, caplog, broken
):
    def fail(*args, **keywords):
        raise RuntimeError("collector down")

    traces.provider.add_span_processor(processor := SpanProcessor())
    part = {"should_sample": traces.provider.sampler, "export": traces.exporter}.get(broken, processor)
    monkeypatch.setattr(part, broken, fail)
    turn = await traces.pipeline(scripted(LOOK), [look]).run("Hi")
    assert (turn.status, turn.reply, turn.trace.steps[0].result) == ("completed", "Done.", {"found": "rain"})
    assert "tracer_failed" in caplog.text or "collector down" in caplog.text  # by the SDK's version


async def test_a_stream_that_a_phase_abandons_disturbs_no_other_span(traces, caplog):
    class FirstWord:
        async def compose(self, turn, context, summary):
            self.pieces = turn.stream_text("Say hello.")
            yield await anext(self.pieces)

    app = traces.pipeline(scripted(composer="Hello there."), composer=(composer := FirstWord()))
    assert [event async for event in app.stream("Hi")][-1].result.reply == "Hello"
    await asyncio.create_task(composer.pieces.aclose())
    assert "invoke_agent > phase composer > chat scripted" in traces.paths()
    assert "Failed to detach" not in caplog.text


async def test_a_span_that_fails_to_end_does_not_break_the_turn(traces, monkeypatch, caplog):
    monkeypatch.setattr(Span, "end", lambda self: 1 / 0)
    assert (await traces.pipeline(scripted(LOOK), [look]).run("Hi")).status == "completed"
    assert "tracer_failed" in caplog.text


async def test_a_tracer_cannot_swallow_a_turns_exception():
    class Swallowing:
        content = False

        @contextmanager
        def span(self, kind, name, facts):
            try:
                yield
            except Exception:
                return

    with pytest.raises(ConfigError, match="No model"):
        await ToolAwarePipeline(tracer=Swallowing(), settings=Settings(enabled=False)).run("Hi")


def test_a_wrong_argument_or_a_missing_extra_names_the_remedy(monkeypatch):
    with pytest.raises(ConfigError, match="True or False"):
        OpenTelemetryTracer(content="false")
    with pytest.raises(ConfigError, match="TracerProvider"):
        OpenTelemetryTracer(True)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ConfigError, match=r"toolaware\[otel\]"):
        OpenTelemetryTracer()


async def test_a_value_that_is_hidden_late_leaves_the_earlier_spans_which_keep_their_times(traces):
    def set_alarm(code: str, ctx: ToolContext):
        ctx.hide(code)

    app = traces.pipeline(scripted(("set_alarm", {"code": "Zq7-rivet-4410"})), [set_alarm], content=True)
    await app.run("Set it to Zq7-rivet-4410")
    first, [call] = traces.named("chat scripted")[0], traces.named("execute_tool set_alarm")
    assert "Set it to [SECRET_1]" in first.attributes["gen_ai.input.messages"]
    assert "rivet" not in traces.text()
    assert first.end_time <= call.start_time
