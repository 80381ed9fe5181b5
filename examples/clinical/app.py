"""The pipeline with its roles, tiers and emergency screen, and the routes around it."""

from pathlib import Path

from fastapi import FastAPI, Header
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse

from toolaware import ToolAwarePipeline, User
from toolaware.guards import KeywordScreen, PermissionGate, RateLimiter
from toolaware.integrations.fastapi import chat_router

from .phases import AlwaysTools, ConfirmedValuesOnly, Findings
from .quantities import QUANTITIES
from .samples import drug_interaction, lab_range, patient
from .sofa import sofa_score

# Keywords miss emergencies that are put in other words, and also match "no chest pain".
EMERGENCY = KeywordScreen(
    ["chest pain", "chest pains", "not breathing", "can't breathe", "cannot breathe", "cardiac arrest",
     "no pulse", "unresponsive", "anaphylaxis", "overdose", "overdosed", "suicide", "suicidal", "kill myself"],
    reply="This may be an emergency. Call your emergency number or resuscitation team now.",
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


def build(llm) -> ToolAwarePipeline:
    return ToolAwarePipeline(
        llm=llm,
        tools=[sofa_score, drug_interaction, lab_range, patient],
        permissions=PermissionGate(
            allow=["sofa.*", "labs.*", "patients.*"],
            roles={"physician": ["drugs.*"], "nurse": ["drugs.*"]},
            cross_check=True,
        ),
        rate_limiter=RateLimiter(tiers={"free": "5/hour", "pro": "200/hour"}),
        screens=[EMERGENCY],
        router=AlwaysTools(),
        selector=ConfirmedValuesOnly(),
        composer=Findings(),
    )


def create_app(pipeline: ToolAwarePipeline) -> FastAPI:
    app = FastAPI(on_shutdown=[pipeline.aclose], openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(chat_router(pipeline, user=demo_user))
    app.get("/")(lambda: FileResponse(Path(__file__).with_name("page.html")))

    @app.get("/labels")
    def labels() -> dict:
        """What the page calls each tool and each value of a score."""
        tools = {name: {"label": each.title} for name, each in pipeline.registry.snapshot().items()}
        return tools | {name: {"label": each.label, "unit": each.unit} for name, each in QUANTITIES.items()}

    return app
