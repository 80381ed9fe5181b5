"""The reply as it is written, from any phase: each piece is checked, kept, and sent as a `text` event."""

import re

from toolaware.dto import Message
from toolaware.dto.base import valid_text
from toolaware.guards.links import LinkGuard, addresses
from toolaware.turn.state import TurnState


class Reply:
    _addresses = staticmethod(addresses)

    def __init__(self, state: TurnState) -> None:
        self._state = state
        self._guard: LinkGuard | None = None
        self._pieces = [state.journal.reply] if state.journal.reply else []
        self._held = ""
        self._gap = bool(self._pieces)

    def write(self, text: str) -> None:
        """Add text that a model or a tool wrote. Only links that were seen survive."""
        if self._guard is None:
            settings = self._state.runtime.settings
            self._guard = LinkGuard(self.known_links, settings.image_hosts, settings.link_hosts)
        self._send(self._guard.feed(valid_text(text)))

    def append(self, paragraph: str) -> None:
        """Add a paragraph that code wrote. Nothing that a model left open can hide or change it."""
        self.end_paragraph()
        self._send(valid_text(paragraph))
        self.end_paragraph()

    def end_paragraph(self) -> str:
        """Send all that is held back, and return the reply so far."""
        if self._guard:
            self._send(self._guard.finish())
        self._send("", last=True)
        self._guard, self._gap = None, bool(self._pieces)
        self._state.journal.reply = "".join(self._pieces)
        return self._state.journal.reply

    def known_links(self) -> set[str]:
        journal, inputs = self._state.journal, self._state.inputs
        seen = self._addresses(
            [
                inputs.message,
                [_vouched_for(message) for message in inputs.history],
                [inputs.agent.instructions, dict(inputs.agent.prefs)] if inputs.agent else None,
                [[document.url, document.text] for document in journal.documents],
            ]
        )
        results = [(step.outcome(), bool(step.exposure)) for step in journal.steps]
        for result, is_exposed in (*results, *((result, True) for result in inputs.recalled.results)):
            # A tool that echoes its arguments does not vouch for an address that a misled planner put there.
            echoed = self._addresses(result.args) if is_exposed else set()
            seen |= self._addresses([result.result, [cited.url for cited in result.citations]]) - echoed
        return seen

    def _send(self, text: str, last: bool = False) -> None:
        # A known secret is never split between events, so that `event.public()` can remove it.
        text = self._held + text
        ready = len(text) if last or not self._state.sink else len(text) - self._state.vault.unfinished(text)
        text, self._held = text[:ready], text[ready:]
        if text and self._gap:  # a paragraph starts outside any code fence that the last one left open
            fence = _open_fence("".join(self._pieces))
            text, self._gap = f"\n{fence}\n\n{text}" if fence else f"\n\n{text}", False
        if text:
            self._pieces.append(text)
            self._state.emit("text", delta=text)


def _vouched_for(message: Message) -> str:
    """The text whose addresses count as seen. No guard judged those in a summary, or in a reply's code."""
    if not message.untrusted or message.role in ("user", "tool"):
        return message.content
    return re.sub(r"(?:```|~~~)(?s:.*)|`.*`", " ", message.content) if message.role == "assistant" else ""


def _open_fence(text: str) -> str:
    fence = ""
    for line in text.split("\n") if "```" in text or "~~~" in text else ():
        mark = line.lstrip(" ")
        run = mark[: len(mark) - len(mark.lstrip(mark[:1]))] if mark[:3] in ("```", "~~~") else ""
        if run and not fence and not (run[0] == "`" and "`" in mark[len(run) :]):
            fence = run
        elif run and run.startswith(fence) and mark.rstrip() == run:
            fence = ""
    return fence
