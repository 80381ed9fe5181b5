"""The same pipeline from a sync view, inside its transaction."""

from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from .views import pipeline


@require_POST
@login_required
@transaction.atomic
def atomic_chat(request):
    """All of the turn's writes, or none."""
    turn = pipeline.run_sync(request.POST.get("message", ""), user=request.user.pk, inline_tools=True)
    if turn.status != "completed":
        transaction.set_rollback(True)  # the turn's own reply may tell of a write, so it is not shown
        return JsonResponse({"status": turn.status, "reply": "That did not work. Nothing was changed."})
    return JsonResponse(turn.public())
