"""A user's message with its images and PDFs, in each wire format. The files come first, as providers advise."""

from collections.abc import Callable

from toolaware._support.json_schema import Json
from toolaware.dto import Attachment
from toolaware.llm.port import LLMRequest

Part = Callable[[Attachment], Json]


def content(request: LLMRequest, index: int, part: Part, text_type: str = "text") -> str | list[Json]:
    """The content of `messages[index]`: its text alone, or a list of parts."""
    text = request.messages[index].content
    if not (attached := request.attachments_of(index)):
        return text
    return [*map(part, attached), *([{"type": text_type, "text": text}] if text.strip() else [])]


def is_pdf(attachment: Attachment) -> bool:
    return attachment.media_type == "application/pdf"


def for_responses(attachment: Attachment) -> Json:
    if is_pdf(attachment):
        return {"type": "input_file", **_file(attachment)}
    return {"type": "input_image", "image_url": _url(attachment), "detail": "auto"}


def for_chat(attachment: Attachment) -> Json:
    return {"type": "file", "file": _file(attachment)} if is_pdf(attachment) else for_gemini(attachment)


def for_gemini(attachment: Attachment) -> Json:
    """Google's Chat Completions has no `file` part, and takes any media type in this one."""
    return {"type": "image_url", "image_url": {"url": _url(attachment)}}


def for_messages(attachment: Attachment) -> Json:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64()}
    return {"type": "document" if is_pdf(attachment) else "image", "source": source}


def _url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{attachment.base64()}"


def _file(attachment: Attachment) -> Json:
    # Not its own name: the prompt has that, masked if need be, beside this start of its digest.
    return {"filename": f"{attachment.sha256[:8]}.pdf", "file_data": _url(attachment)}
