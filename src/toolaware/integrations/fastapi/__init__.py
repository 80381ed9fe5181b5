"""Chat routes for a FastAPI app: JSON, server-sent events, a WebSocket, AG-UI and `useChat`. See docs/http.md."""

from toolaware.errors import needs_extra

with needs_extra("server", "The HTTP router"):
    from toolaware.integrations.fastapi.router import chat_router

__all__ = ["chat_router"]
