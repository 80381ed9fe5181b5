"""Tools and grants that use the ORM."""

from contextlib import contextmanager

from django.db import close_old_connections, connection, transaction

from toolaware import ToolContext, tool

from .models import Grant, Note


@contextmanager
def uses_database():
    """Django closes connections only on a request's own thread. This does the same on a worker thread."""
    try:
        yield
    finally:
        if not connection.in_atomic_block:  # else this is the view's thread, and its transaction
            close_old_connections()


@tool(name="notes.list", read_only=True)
@uses_database()
def list_notes(context: ToolContext) -> list[str]:
    """List the user's notes."""
    return list(Note.objects.filter(owner=context.user.id).order_by("id").values_list("text", flat=True))


@tool(name="notes.add")
@uses_database()
@transaction.atomic  # the turn catches a tool's database error, so the view's transaction needs a savepoint
def add_note(text: str, context: ToolContext) -> str:
    """Add a note for the user."""
    Note.objects.create(owner_id=context.user.id, text=text)
    return "The note is saved."


@uses_database()
def grants(user, agent, deps):
    return list(Grant.objects.filter(user=user.id).values_list("tools", flat=True))
