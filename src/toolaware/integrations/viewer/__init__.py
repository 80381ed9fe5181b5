"""A page to chat with a pipeline and inspect its turns. See docs/audit.md."""

from toolaware.errors import needs_extra

with needs_extra("server", "The viewer"):
    from toolaware.integrations.viewer.routes import inspector_router, viewer_app

__all__ = ["inspector_router", "viewer_app"]
