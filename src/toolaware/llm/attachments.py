"""A message or a result with its images and PDFs, in each wire format."""

from collections.abc import Callable

from toolaware._support.json_schema import Json
from toolaware.dto import Attachment, Item

Part = Callable[[Attachment], Json]


def parts(item: Item, part: Part, text_type: str = "text") -> list[Json]:
    """The files come first, as providers advise. Blank text is left out, since some refuse it."""
    words = [{"type": text_type, "text": item.text}] if item.text.strip() else []
    return [*map(part, item.attachments), *words]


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
