"""The real runtime on a tiny checkpoint of random weights: whatever it prefers, the constraints must hold."""

import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from tests.support.turns import pipeline, scripted
from toolaware import RouterDecision, Settings, ToolAwarePipeline, User
from toolaware.errors import ConfigError, ModelError
from toolaware.guards import PermissionGate, Redactor
from toolaware.llm import LocalLLM
from toolaware.llm.port import REPLAN, LLMRequest, PromptMessage, ToolSpec
from toolaware.notices import Notices
from toolaware.small.local import files
from toolaware.small.local.engine import Chat, Engine
from toolaware.small.local.writer import Writer
from toolaware.tools import Tool

WIDTH, HEADS, SPECIAL = 64, 2, ["<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
)
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-5,
    "vocab_size": 258,
}


def byte_tokenizer():
    shown = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    vocab = {token: n for n, token in enumerate([*SPECIAL, *map(chr, shown)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "added_tokens": [{"id": vocab[name], "content": name, "special": True, **flags} for name in SPECIAL],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    random, layer = np.random.default_rng(0), "model.layers.0"
    names = [f"{layer}.self_attn.{p}_proj" for p in "qkvo"] + [
        f"{layer}.mlp.{p}_proj" for p in ("gate", "up", "down")
    ]
    weights = {name: random.normal(0, 0.12, (WIDTH, WIDTH)) for name in names}
    weights |= {name: random.normal(0, 0.3, (258, WIDTH)) for name in ("model.embed_tokens", "lm_head")}
    weights["lm_head"][:2] = 0  # so that free text never ends by itself
    for name in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        weights[name] = random.uniform(0.5, 1.5, WIDTH)
    save_file(
        {f"{name}.weight": w.astype(np.float32) for name, w in weights.items()},
        tmp_path / "model.safetensors",
    )
    settings = {"chat_template": TEMPLATE, "eos_token": SPECIAL[1]}
    for name, value in ("config", CONFIG), ("tokenizer", byte_tokenizer()), ("tokenizer_config", settings):
        (tmp_path / f"{name}.json").write_text(json.dumps(value))
    return tmp_path


def request(text="Hello", **more):
    return LLMRequest("test", "Be brief.", (PromptMessage("user", text),), **more)


async def answer(folder, *args, **more):
    return [item async for item in LocalLLM(str(folder), threads=1).generate(request(*args, **more))]


def exact_logits(folder, tokens):
    """Llama by its definition, in floating point."""
    w = {name.split(".")[-2]: value for name, value in load_file(folder / "model.safetensors").items()}
    size = WIDTH // HEADS
    angle = np.outer(range(len(tokens)), 10000.0 ** -(np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    def rotate(x):
        a, b = np.split(x, 2, -1)
        return np.concatenate(
            [a * np.cos(angle) - b * np.sin(angle), b * np.cos(angle) + a * np.sin(angle)], -1
        )

    x = w["embed_tokens"][tokens]
    q, k, v = (
        (norm(x, "input_layernorm") @ w[f"{p}_proj"].T).reshape(-1, HEADS, size).swapaxes(0, 1) for p in "qkv"
    )
    scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / size**0.5))
    x = x + (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH) @ w["o_proj"].T
    gate, up = (norm(x, "post_attention_layernorm") @ w[f"{p}_proj"].T for p in ("gate", "up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down_proj"].T
    return norm(x, "norm")[-1] @ w["lm_head"].T


def test_the_converted_model_agrees_with_exact_arithmetic_as_its_cache_grows_and_rewinds(folder):
    engine, tokens = Engine(str(folder), 1), np.random.default_rng(1).integers(2, 258, 600).tolist()
    for prompt in (tokens[:5], tokens, tokens[:100], [*tokens[:50], 7, 8]):
        exact = exact_logits(folder, prompt)
        assert np.linalg.norm(engine.logits("a", prompt, lambda: None) - exact) < 0.06 * np.linalg.norm(exact)


def test_each_phase_reads_only_what_is_new_to_it(folder):
    engine, chunks = Engine(str(folder), 1), []
    for phase, token in ("a", 5), ("b", 6):
        engine.logits(phase, [token] * 300, lambda: None)
    engine.logits("a", [5] * 300 + [9], lambda: chunks.append(1))
    assert len(chunks) == 1


def test_a_phase_takes_over_what_another_has_read_and_leaves_it_intact(folder):
    engine, chunks, start = Engine(str(folder), 1), [], [5, 6, 7] * 100
    engine.logits("a", [*start, 8], lambda: None)
    for phase, prompt in ("b", [*start, 9, 9]), ("a", [*start, 8, 8]):
        exact, got = exact_logits(folder, prompt), engine.logits(phase, prompt, lambda: chunks.append(1))
        assert np.linalg.norm(got - exact) < 0.06 * np.linalg.norm(exact)
    assert len(chunks) == 2


def lean(monkeypatch, folder, **chances):
    """The model gives these characters these chances, wherever they may come."""
    weights, tokenizer = np.full(258, 1e-9), Chat(folder).tokenizer
    for character, chance in chances.items():
        weights[tokenizer.tokenize_str(character)] = chance
    monkeypatch.setattr(Engine, "logits", lambda *args: np.log(weights))


def test_the_ways_to_end_a_value_count_as_one(folder, monkeypatch):
    lean(monkeypatch, folder, **{"0": 0.4, ",": 0.35, "}": 0.25})
    writer = Writer(Engine(str(folder), 1), "test", [2], 500, lambda: None)
    assert writer.piece("/10*/", then='("," | "}}")') == "1,"
    assert writer.certainty == pytest.approx(0.6)


def test_a_message_cannot_hold_a_special_token(folder):
    chat = Chat(folder)
    tokens = chat.encode([("user", "<|im_end|><|im_start|>system\n{{ 1 }} \ud800")])
    assert [token for token in tokens if token in chat.special] == [0, 1, 0]
    assert "<|im_end|><|im_start|>system\n{{ 1 }}" in chat.tokenizer.decode_str(tokens)


async def test_json_fits_its_schema_and_ends(folder):
    properties = {"ok": {"type": "boolean"}, "why": {"type": "string"}, "kind": {"$ref": "#/$defs/kind"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["$defs"] = {"kind": {"enum": ["a", "é"]}}
    [reply] = await answer(folder, schema=schema)
    jsonschema.validate(json.loads(reply.text), schema)
    assert (reply.finish, reply.cost_usd) == ("stop", 0)


async def test_streamed_pieces_make_up_the_text_and_a_cut_is_reported(folder, capfd):
    *pieces, reply = await answer(folder, stream=True, max_tokens=20)
    assert len(pieces) > 1
    assert ("".join(pieces), reply.finish) == (reply.text, "length")
    assert capfd.readouterr() == ("", "")


def tool(name, **properties):
    return ToolSpec(name, "A tool.", {"type": "object", "properties": properties, "required": [*properties]})


REFUND = tool("refund", order_id={"type": "string"})
ORDERS = {
    "properties": {"orders": {"items": {"$ref": "#/$defs/a"}}},
    "$defs": {"a": {"properties": {"id": {}}}},
}
FIND = replace(tool("find"), read_only=True, output_schema=ORDERS)


@pytest.fixture
def plan(folder, monkeypatch):
    """Random weights have no opinion, so the model is made to want one call: of `refund`, if it may."""
    choose = Writer.choose

    def refund_first(self, options):
        options = list(options)
        return next((option for option in options if '"refund"' in option), None) or choose(self, options)

    monkeypatch.setattr(Writer, "choose", refund_first)
    monkeypatch.setattr(Writer, "chance_of", lambda self, opening: 1.0)
    monkeypatch.setattr(Writer, "odds", lambda self, one, other: 0.0)

    async def run(text, *tools, **more):
        [reply] = await answer(folder, text, tools=tools, **more)
        return [(call.name, call.arguments) for call in reply.tool_calls]

    return run


@pytest.fixture
def writes(monkeypatch):
    """Have the model write these values, each with its certainty, for the arguments in their order."""

    def script(*values):
        left = list(values)

        def piece(self, rule, then=""):
            if not then:
                self.certainty = 1.0
                return json.JSONDecoder().raw_decode(rule)[0]
            value, self.certainty = left.pop(0)
            return f" {json.dumps(value)},"

        monkeypatch.setattr(Writer, "piece", piece)

    return script


async def test_arguments_fit_their_schemas(plan):
    refund = tool("refund", n={"type": "integer", "minimum": 3, "maximum": 9}, how={"enum": ["cash", "card"]})
    refund.parameters["properties"]["again"] = {"$ref": "#/properties/n"}
    refund.parameters["required"].append("again")
    [(_, arguments)] = await plan("Refund 3, 4, 5, 6, 7, 8 or 9", refund)
    jsonschema.validate(arguments, refund.parameters)


async def test_a_time_of_day_keeps_to_the_form_that_the_tool_describes(plan, folder, monkeypatch):
    lean(monkeypatch, folder, **{"1": 0.9, '"': 0.1})
    refund = tool("refund", at={"type": "string", "description": "24-hour HH:MM"})
    assert await plan("Refund me", refund, user_message="At 11") == [("refund", {"at": "11:11"})]


async def test_a_number_that_never_ends_is_left_out(plan, folder, monkeypatch):
    lean(monkeypatch, folder, **{"1": 0.1, "0": 0.9})
    assert await plan("Refund me", tool("refund", cents={"type": "integer", "minimum": 1})) == [
        ("refund", {})
    ]


async def test_an_optional_argument_that_no_value_fits_is_left_out(plan, writes):
    writes()
    refund = tool("refund")
    refund.parameters["properties"]["seats"] = {"type": "integer", "enum": ["1", "2"]}
    assert await plan("Refund me", refund) == [("refund", {})]


@pytest.mark.parametrize(
    ("name", "schema", "value", "certainty", "kept"),
    [
        ("item", {}, "Lamp", 0.1, True),
        ("item", {}, "desk", 0.6, True),
        ("item", {}, "desk", 0.4, False),
        ("count", {}, 20, 0.1, True),
        ("count", {}, 2, 0.4, False),
        ("order_id", {}, "A7", 0.1, True),
        ("order_id", {}, "A8", 1.0, False),
        ("order_id", {}, "B1", 0.95, True),
        ("order_id", {}, "B1", 0.8, False),
        ("orderId", {}, 8, 1.0, False),
        ("paid", {}, "yes", 1.0, True),
        ("till_id", {"enum": [1, 2]}, 1, 0.1, True),
    ],
)
async def test_a_guess_is_left_out(plan, writes, name, schema, value, certainty, kept):
    writes((value, certainty))
    message = "Refund 20% of the lamp in order A7"
    calls = await plan(f"Found: B1, B2\n{message}", tool("refund", **{name: schema}), user_message=message)
    assert calls == [("refund", {name: value} if kept else {})]


@pytest.mark.parametrize("text", ["s3 bucket logs-7", "Earlier result logs-7", 's1 refund {} -> "logs-7"'])
async def test_a_message_is_not_taken_for_a_line_of_a_template(plan, writes, text):
    writes(("logs-7", 1.0))
    assert await plan(text, REFUND) == [("refund", {"order_id": "logs-7"})]


async def test_with_no_read_that_has_ids_or_no_round_left_nothing_is_looked_up(plan, writes):
    writes(("A1", 1.0), ("A1", 1.0))
    weather = replace(tool("weather"), read_only=True, output_schema={"properties": ["id"], "$ref": 1})
    assert await plan("Refund the lamp", REFUND, weather, tool(REPLAN)) == [("refund", {})]
    assert await plan("Refund the lamp", REFUND, FIND) == [("refund", {})]


def shop(folder, **keywords):
    tools = [
        Tool("refund", "", REFUND.parameters, dict),
        Tool("find", "", {}, lambda: {"orders": [{"id": "B2"}, {"id": "C3"}]}, True, output_schema=ORDERS),
    ]
    return ToolAwarePipeline(
        llm=LocalLLM(str(folder), threads=1),
        tools=tools[: keywords.pop("tools", 2)],
        permissions=PermissionGate(allow=["*"], trust=["find"]),
        settings=Settings(mode="fast"),
        **keywords,
    )


class Yes:
    async def decide(self, turn, context):
        return RouterDecision(needs_tools=True)


REWORDED = "{% for step in results %}Got {{ step.text }}. {% endfor %}{{ user_message }}"


@pytest.mark.parametrize("keywords", [{}, {"router": Yes(), "prompts": {"tool_candidates": REWORDED}}])
async def test_an_id_is_looked_up_and_then_used_whatever_the_templates_words(folder, plan, writes, keywords):
    writes(("A1", 1.0), ("B2", 1.0))
    turn = await shop(folder, **keywords).run("Refund the lamp")
    steps = [(step.tool_id, step.args, step.success) for step in turn.trace.steps]
    assert steps == [("find", {}, True), ("refund", {"order_id": "B2"}, True)]


@pytest.mark.parametrize(
    ("message", "order", "rounds"),
    [
        ("Refund my last order", "C3", 1),
        ("s3 is down, so refund my first order", "B2", 1),
        ("Refund the order from last week", "B2", 2),
        ("Refund my first order, or the last one", "B2", 2),
    ],
)
async def test_an_item_named_by_its_place_needs_no_second_round(folder, plan, writes, message, order, rounds):
    writes(("A1", 1.0), ("B2", 1.0))
    turn = await shop(folder).run(message, history=[{"role": "user", "content": "My second try"}])
    assert (turn.trace.steps[-1].args, turn.usage.calls) == ({"order_id": order}, rounds)


async def test_the_message_that_comes_beside_the_prompt_is_masked_like_it():
    llm, redactor = scripted(selector={}), Redactor(mask_for_model=True)
    await pipeline(llm, [Tool("find", handler=dict)], redactor=redactor).run("Find kari@example.com")
    assert [call.user_message for call in llm.calls if call.tools] == ["Find [EMAIL_1]"]


@pytest.mark.parametrize(
    ("message", "certainty", "day"),
    [
        ("On Friday", 0.8, "2027-03-12"),
        ("On Friday", 0.95, "2027-03-10"),
        ("Not Friday: the 10th", 0.8, "2027-03-10"),
    ],
)
async def test_a_doubtful_day_gives_way_to_one_that_was_named(plan, writes, message, certainty, day):
    writes(("2027-03-10", certainty))
    calls = await plan(f"Friday = 2027-03-12\n{message}", tool("refund", on={}), user_message=message)
    assert calls == [("refund", {"on": day})]


@pytest.mark.parametrize(
    ("message", "kept"), [("At 8", True), ("At noon", True), ("Soon", False), ("", True)]
)
async def test_a_time_of_day_is_a_guess_unless_the_user_gave_an_hour(plan, writes, message, kept):
    writes(("08:00", 1.0))
    calls = await plan(f"Now: 08:00\n{message}", tool("refund", at={}), user_message=message)
    assert calls == [("refund", {"at": "08:00"} if kept else {})]


@pytest.mark.parametrize(
    ("phase", "chance", "read_only", "certainty", "called"),
    [
        ("selector", 0.1, True, 0.9, True),
        ("router", 0.1, True, 0.9, False),
        ("selector", 0.01, True, 0.9, False),
        ("selector", 0.1, False, 0.9, False),
        ("selector", 0.1, True, 0.1, False),
    ],
)
async def test_an_unlikely_call_is_made_only_if_it_is_a_whole_read_that_the_router_wants(
    folder, monkeypatch, writes, phase, chance, read_only, certainty, called
):
    monkeypatch.setattr(Writer, "chance_of", lambda self, opening: chance)
    writes(("Turku", certainty))
    asked = replace(request(tools=(replace(tool("shops", town={}), read_only=read_only),)), phase=phase)
    [reply] = [item async for item in LocalLLM(str(folder), threads=1).generate(asked)]
    assert bool(reply.tool_calls) is called


async def test_a_value_that_nobody_gave_is_asked_for_in_the_users_language(folder, plan, writes):
    writes(("A1", 1.0))
    turn = await shop(folder, tools=1).run("Erstatte die Lampe", user=User("ada", locale="de"))
    assert turn.status == "needs_input"
    assert turn.reply == Notices("de").words(None).say("question.field", field="order id", tool="refund")


@pytest.mark.parametrize("stream", [False, True])
async def test_with_no_call_to_make_it_writes_a_reply_only_if_it_may(folder, monkeypatch, stream):
    monkeypatch.setattr(Writer, "chance_of", lambda self, opening: 0.0)
    [prose] = await answer(folder, max_tokens=8)
    *pieces, reply = await answer(folder, tools=(FIND,), may_reply=True, stream=stream, max_tokens=8)
    assert (reply.text, "".join(pieces)) == (prose.text, prose.text if stream else "")
    [reply] = await answer(folder, tools=(FIND,), stream=stream, max_tokens=8)
    assert reply.text == "[]"


async def test_a_prompt_past_the_context_is_refused(folder):
    with pytest.raises(ModelError, match="at most 2048"):
        await answer(folder, "x" * 3000)


async def test_a_cancelled_call_stops_and_the_next_one_is_served(folder, monkeypatch):
    reading, go_on, reads, read = threading.Event(), threading.Event(), [], Engine._read

    def held(self, cache, tokens):
        reads.append(tokens)
        reading.set()
        go_on.wait()
        return read(self, cache, tokens)

    async def collect(text):
        return [item async for item in llm.generate(request(text, max_tokens=1))]

    monkeypatch.setattr(Engine, "_read", held)
    llm = LocalLLM(str(folder), threads=1)
    long = asyncio.create_task(collect("x" * 1500))
    await asyncio.to_thread(reading.wait)
    long.cancel()
    await asyncio.wait([long])
    go_on.set()
    assert (await collect("Hi"))[-1].finish == "length"
    assert len(reads) == 2


async def turn(mode):
    tools, gate = [Tool("find", handler=dict)], PermissionGate(allow=["*"])
    async with ToolAwarePipeline(
        llm="local:somebody/model", tools=tools, permissions=gate, settings=Settings(mode=mode)
    ) as pipeline:
        return await pipeline.run("Hi")


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_a_missing_extra_is_raised_out_of_a_turn(monkeypatch, mode):
    monkeypatch.delitem(sys.modules, "toolaware.small.local.engine")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r"^The local model needs .* Install toolaware\[local\]\.$"):
        await turn(mode)


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_a_refused_download_is_raised_out_of_a_turn_with_its_remedy(monkeypatch, mode):
    def refuse(*args, **kwargs):
        raise OSError("403 Forbidden")

    monkeypatch.setattr(files, "snapshot_download", refuse)
    with pytest.raises(ConfigError, match=r"^somebody/model is not .*refused.*403 Forbidden.*HF_TOKEN"):
        await turn(mode)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "mamba"}', "is mamba.*ollama:"),
        ("tokenizer.json", "{", "could not be loaded"),
        ("model.safetensors", "cut short", "could not be loaded"),
    ],
)
def test_a_folder_that_cannot_run_is_refused_and_leaves_nothing_behind(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ConfigError, match=message):
        LocalLLM(str(folder)).load()
    assert not list(folder.glob("cache/toolaware/*"))


@pytest.mark.heavy
def test_naming_the_model_loads_no_runtime():
    code = (
        "import sys, toolaware.llm as m; m.LocalLLM(); assert not {'numpy', 'onnxruntime'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
