import os

from django.contrib.auth.decorators import login_required
from django.db import close_old_connections
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from toolaware import ToolAwarePipeline
from toolaware.guards import PermissionGate

from .tools import add_note, grants, list_notes

pipeline = ToolAwarePipeline(
    llm=os.environ.get("TOOL_AWARE_MODEL") or "local",
    tools=[list_notes, add_note],
    permissions=PermissionGate(grants=grants),
    thread_cleanup=close_old_connections,
)


@require_POST
@login_required
async def chat(request):
    """Under ASGI, no thread waits for the model. Each tool commits by itself."""
    user, conversation = await request.auser(), request.POST.get("conversation_id")
    turn = await pipeline.run(request.POST.get("message", ""), user=user.pk, conversation_id=conversation)
    return JsonResponse(turn.public())
