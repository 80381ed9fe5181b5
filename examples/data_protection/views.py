import uuid

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import Http404, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from toolaware import UnknownTurn

from .assistant import build

pipeline = build(settings.MODEL, settings.VAULT_MODEL, settings.PROTECTION_KEY)


@login_required
def page(request):
    return render(request, "page.html", {"user": request.user, "chat": uuid.uuid4()})


@require_POST
@login_required
async def chat(request):
    """Start a turn and answer at once, so that no request waits for a model."""
    user, agent = await request.auser(), request.POST.get("agent", "reviewer")
    # Each agent has its own conversation, so what the vault was told never reaches the reviewer's model.
    conversation = f"{user.pk}/{agent}/{request.POST.get('chat', '')}"
    turn_id = await pipeline.submit(
        request.POST.get("message", ""), user=user.pk, agent=agent, conversation_id=conversation
    )
    return JsonResponse({"correlation_id": turn_id}, status=202)


@login_required
async def poll(request, turn_id):
    try:
        turn = await pipeline.poll(turn_id, user=(await request.auser()).pk)
    except UnknownTurn:  # somebody else's turn looks the same
        raise Http404 from None
    return JsonResponse(turn.public())


@require_POST
@login_required
@transaction.atomic
def atomic_chat(request):
    """The other way to call it: from a sync view, with all of the turn's writes or none."""
    message = request.POST.get("message", "")
    turn = pipeline.run_sync(message, user=request.user.pk, agent="vault", inline_tools=True)
    if turn.status != "completed":
        transaction.set_rollback(True)  # the turn's own reply may tell of a write, so it is not shown
        return JsonResponse({"status": turn.status, "reply": "That did not work. Nothing was changed."})
    return JsonResponse(turn.public())
