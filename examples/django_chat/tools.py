"""Tools and grants that use the ORM."""

from django.db import transaction

from toolaware import ToolContext, tool

from .models import Grant, Note


@tool(name="notes.list", read_only=True)
def list_notes(context: ToolContext) -> list[str]:
    """List the user's notes."""
    return list(Note.objects.filter(owner=context.user.id).order_by("id").values_list("text", flat=True))


@tool(name="notes.add")
@transaction.atomic  # the turn catches a tool's database error, so the view's transaction needs a savepoint
def add_note(text: str, context: ToolContext) -> str:
    """Add a note for the user."""
    Note.objects.create(owner_id=context.user.id, text=text)
    return "The note is saved."


def grants(user, agent, deps):
    return list(Grant.objects.filter(user=user.id).values_list("tools", flat=True))
