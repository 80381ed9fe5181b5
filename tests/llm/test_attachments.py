"""Images and PDFs in each wire format, judged by the SDKs' own types. None is ever dropped in silence."""

import base64
import json

import pytest
from anthropic.types import DocumentBlockParam, ImageBlockParam, TextBlockParam
from openai.types.chat import ChatCompletionContentPartParam
from openai.types.responses import ResponseInputContentParam
from pydantic import ConfigDict, TypeAdapter

from tests.support.model_calls import ask
from tests.support.wire import Answer, Wire
from toolaware import Attachment, Settings, ToolAwarePipeline
from toolaware.llm import FallbackLLM, LLMReply, LLMRequest, ModelError, PromptMessage

PHOTO = Attachment(data=b"\x89PNG not decoded", media_type="image/png")
SCAN = Attachment(data=b"\xff\xd8 nor this", media_type="image/jpeg")
PDF = Attachment(data=b"%PDF-1.7", media_type="application/pdf", name="ada@example.com.pdf")
CHAT = tuple(map(PromptMessage, ("user", "assistant", "user"), ("See this.", "Seen.", "And these?")))
BLOCK = ImageBlockParam | DocumentBlockParam | TextBlockParam


def encoded(attachment):
    return base64.b64encode(attachment.data).decode()


async def send(llm, *attachments, attached_to=(), messages=CHAT):
    request = LLMRequest("composer", "", messages, attachments=attachments, attached_to=attached_to)
    return [item async for item in llm.generate(request)][-1]


@pytest.mark.parametrize(
    ("provider", "model", "part", "types"),
    [
        ("openai", "m", ResponseInputContentParam, ["input_image", "input_file", "input_text"]),
        ("azure", "m", ResponseInputContentParam, ["input_image", "input_file", "input_text"]),
        ("compatible", "m", ChatCompletionContentPartParam, ["image_url", "file", "text"]),
        ("gemini", "m", ChatCompletionContentPartParam, ["image_url", "image_url", "text"]),
        ("vertex", "gemini", ChatCompletionContentPartParam, ["image_url", "image_url", "text"]),
        ("anthropic", "m", BLOCK, ["image", "document", "text"]),
        ("bedrock", "m", BLOCK, ["image", "document", "text"]),
        ("vertex", "claude", BLOCK, ["image", "document", "text"]),
    ],
)
async def test_each_attachment_goes_with_its_own_message(connect, provider, model, part, types):
    with Wire("Two files.") as wire:
        await send(connect(wire, provider, model), PHOTO, SCAN, PDF, attached_to=(0, 2, 2))
    body = wire.requests[0].body
    first, _, last = (message["content"] for message in body.get("input") or body["messages"])
    assert [each["type"] for each in last] == types
    assert (first[1]["text"], last[2]["text"]) == ("See this.", "And these?")
    for sent, attachment in zip((first[0], *last), (PHOTO, SCAN, PDF), strict=False):
        assert encoded(attachment) in json.dumps(sent) and attachment.media_type in json.dumps(sent)
    known = TypeAdapter(list[part], config=ConfigDict(arbitrary_types_allowed=True))
    assert known.validate_python([*first, *last]) == [*first, *last]  # which leaves out unknown keys
    assert "ada@" not in json.dumps(body), "a name reaches a model only in the prompt, where it can be masked"


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible"])
async def test_an_attachment_needs_no_words(provider):
    with Wire("A photo.") as wire:
        await send(wire.llm(provider), PHOTO, messages=(PromptMessage("user", " "),))
    body = wire.requests[0].body
    [[part]] = [message["content"] for message in body.get("input") or body["messages"]]
    assert encoded(PHOTO) in json.dumps(part)


async def test_ollama_gets_images_for_a_model_with_vision_and_nothing_that_it_would_drop(connect):
    with Wire("A photo.") as wire:
        wire.card, llm = {"capabilities": ["completion", "vision"]}, connect(wire, "ollama")
        await send(llm, PHOTO, SCAN, attached_to=(0, 2))
        for card, attachment in ((wire.card, PDF), ({"capabilities": ["completion"]}, PHOTO)):
            wire.card = card
            with pytest.raises(ModelError) as caught:
                await send(llm, attachment)
            assert (caught.value.code, caught.value.retryable) == ("attachments_unsupported", False)
    [sent] = wire.requests
    assert [m.get("images") for m in sent.body["messages"]] == [[encoded(PHOTO)], None, [encoded(SCAN)]]


@pytest.mark.parametrize(
    ("status", "words", "code"),
    [
        (
            400,
            "Invalid content type. image_url is only supported by certain models.",
            "attachments_unsupported",
        ),
        (400, "qwen3-32b is not a multimodal model", "attachments_unsupported"),
        (400, "messages[0].content must be a string", "attachments_unsupported"),
        (400, "unsupported content[].type", "attachments_unsupported"),
        (404, "No endpoints found that support image input", "attachments_unsupported"),
        (413, "Request exceeds the maximum allowed number of bytes.", "attachments_unsupported"),
        (
            500,
            "image input is not supported - hint: you may need to provide the mmproj",
            "attachments_unsupported",
        ),
        (500, "The image service had an error", "model_unavailable"),
        (400, "The prompt with its image exceeds the context length", "context_length"),
        (429, "Too many images per minute", "model_rate_limited"),
        (400, "temperature is out of range. See the documentation.", "model_error"),
        (404, "The model llama-vision does not exist", "model_error"),
    ],
)
async def test_a_servers_refusal_of_an_attachment_is_told_from_its_other_errors(status, words, code):
    with Wire(Answer(status=status, error={"message": words})) as wire:
        llm = wire.llm("compatible")
        with pytest.raises(ModelError) as caught:
            await send(llm, PHOTO)
        with pytest.raises(ModelError) as without:
            await ask(llm)
    assert caught.value.code == code and words in str(caught.value)
    assert caught.value.retryable == (code in ("model_unavailable", "model_rate_limited"))
    assert without.value.code != "attachments_unsupported"


async def test_a_pdf_that_llama_cpp_accepts_and_drops_is_an_error():
    with (
        Wire(Answer("What file?", headers={"server": "llama.cpp"})) as wire,
        pytest.raises(ModelError) as caught,
    ):
        await send(wire.llm("anthropic"), PDF)
    assert caught.value.code == "attachments_unsupported"


class TextOnly:
    async def generate(self, request):
        yield LLMReply("I saw nothing.")


async def test_a_fallback_passes_over_a_model_that_would_not_see_them():
    with Wire(["A photo.", Answer(status=400, error={"message": "image input is not supported"})]) as wire:
        llm = FallbackLLM(TextOnly(), wire.llm("openai"))
        assert (await send(llm, PHOTO)).text == "A photo."
        assert (await send(llm)).text == "I saw nothing."
        with pytest.raises(ModelError) as caught:
            await send(llm, PHOTO)
    assert caught.value.code == "attachments_unsupported"
    assert llm.reads_attachments and not FallbackLLM(TextOnly()).reads_attachments


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible", "ollama"])
async def test_a_turn_shows_the_model_its_image(connect, provider):
    with Wire("A photo.") as wire:
        pipeline = ToolAwarePipeline(llm=connect(wire, provider), settings=Settings(mode="fast"))
        turn = await pipeline.run("What is this?", attachments=[PHOTO])
    assert turn.reply == "A photo." and encoded(PHOTO) in json.dumps(wire.requests[-1].body)
