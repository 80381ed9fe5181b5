"""The pipeline with its guards and two swapped phases, and the routes around it."""

from pathlib import Path

from fastapi import FastAPI, Header
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse

from toolaware import RouterDecision, ToolAwarePipeline, User
from toolaware.guards import KeywordScreen, PermissionGate, RateLimiter
from toolaware.integrations.fastapi import chat_router

from .samples import drug_interaction, lab_range, patient
from .sofa import labels, sofa_score

# Keywords miss emergencies that are put in other words, and also match "no chest pain".
EMERGENCY = KeywordScreen(
    ["chest pain", "chest pains", "not breathing", "can't breathe", "cannot breathe", "cardiac arrest",
     "no pulse", "unresponsive", "anaphylaxis", "overdose", "overdosed", "suicide", "suicidal", "kill myself"],
    reply="This may be an emergency. Call your emergency number or resuscitation team now. "
    "Nothing in this message was kept, so give any values in it again.",
    code="emergency",
)  # fmt: skip

DEMO_USERS = {
    "physician": User("dana", roles=["physician"], tier="pro"),
    "nurse": User("noor", roles=["nurse"], tier="pro"),
    "student": User("sam", roles=["student"], tier="free"),
}


def demo_user(x_demo_user: str = Header("")) -> User | None:
    """A STAND-IN for your own auth: it believes whatever the page says."""
    return DEMO_USERS.get(x_demo_user)


class AlwaysTools:
    """No question is answered from the model's memory."""

    async def decide(self, turn, context):
        return RouterDecision(needs_tools=True, high_level_goal="Answer with a tool.")


class Findings:
    """The reply is each tool's own sentence, so no model can give a score or turn "not listed" into "safe"."""

    async def compose(self, turn, context, summary):
        for step in turn.trace.steps:
            if step.success:
                yield f"{step.result['finding']}\n"
            elif step.error_code in ("tool_error", "invalid_args"):
                yield f"{step.error}\n"
        if not any(step.success for step in turn.trace.steps):
            yield "Nothing was checked. "
        yield "Not for clinical use."


def build(llm) -> ToolAwarePipeline:
    return ToolAwarePipeline(
        llm=llm,
        tools=[sofa_score, drug_interaction, lab_range, patient],
        permissions=PermissionGate(
            allow=["sofa.*", "labs.*", "patients.*"],
            roles={"physician": ["drugs.*"], "nurse": ["drugs.*"]},
            confirm=["sofa.*"],
        ),
        rate_limiter=RateLimiter(tiers={"free": "5/hour", "pro": "200/hour"}),
        screens=[EMERGENCY],
        router=AlwaysTools(),
        composer=Findings(),
    )


def create_app(pipeline: ToolAwarePipeline) -> FastAPI:
    app = FastAPI(on_shutdown=[pipeline.aclose], openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(chat_router(pipeline, user=demo_user))
    app.get("/")(lambda: FileResponse(Path(__file__).with_name("page.html")))
    app.get("/fields")(lambda: {"labels": labels(), "required": sofa_score.parameters["required"]})
    return app
