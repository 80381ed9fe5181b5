"""Two agents on one pipeline, with tools and grants that use the ORM."""

from django.db import close_old_connections, transaction

from toolaware import Agent, Settings, ToolAwarePipeline, ToolContext, tool
from toolaware.guards import PermissionGate
from toolaware.integrations.data_protection import DataProtectionTools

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


def build(reviewer_llm, vault_llm, key: str) -> ToolAwarePipeline:
    """A user may call what their grants and the agent's tools both allow."""
    return ToolAwarePipeline(
        agents=[
            Agent("reviewer", llm=reviewer_llm, tools=["data.redact", "data.classify"]),
            Agent("vault", llm=vault_llm, tools=["data.protect", "data.unprotect", "notes.*"]),
        ],
        tools=[DataProtectionTools(secret_key=key), list_notes, add_note],
        # No outsider's words are in a token or a confirmation, so saving a token needs no approval.
        permissions=PermissionGate(grants=grants, trust=["data.protect", "notes.add"], cross_check=True),
        settings=Settings(tools_footer=True),
        thread_cleanup=close_old_connections,
    )
