"""A page to chat with a pipeline and inspect its turns. It is tested in Chromium only.

**The inspector** shows the redacted audit. Filter it by user, tool, conversation, status or time; a turn
appears once it has paused or ended. To share a view, copy the address: `#turn=CORRELATION_ID`, with `&step=s1`
to open a step, `#chat=CONVERSATION_ID`, or a search such as `#user=ada&status=failed&since=2027-01-31`. To link
every reply to its turn, set `trace_url="https://app.example.com/inspector/#turn={correlation_id}"`.

**The chat** shows no secrets, but personal data. It takes files, and has a card for each approval, question or
sign-in, and an inbox for the user's roles. A turn goes on after a reload. Run one worker, and pass a store and
a key to keep chats over a restart. For a sign-in, give the server
`OAuth("http://127.0.0.1:8765/api/chat/sign-in")`, with the page's own host and port.

**Only a reply is rendered as Markdown**, and raw HTML in it stays text. An address becomes a link only if the
link guard passed it, and an image becomes a link, since the page loads nothing from elsewhere. In what waits
for approval, invisible characters are spelled out. The page's JSON routes may change: in a program, use
`pipeline.records`.

Its Content-Security-Policy allows only the page's own files, and forbids framing. The parser, markdown-it, ships in
the package with its licences.
"""

from toolaware.errors import needs_extra

with needs_extra("server", "The viewer"):
    from toolaware.integrations.viewer.routes import inspector_router, viewer_app

__all__ = ["inspector_router", "viewer_app"]
