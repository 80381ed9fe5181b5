"""Each user's own calendar server and tools, and mail that waits for approval."""

import sys
from dataclasses import dataclass, field
from email.message import EmailMessage
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Header
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from pydantic import Field
from tzlocal import get_localzone_name

from toolaware import ToolAwarePipeline, ToolContext, ToolError, User, tool
from toolaware.guards import PermissionGate
from toolaware.integrations.fastapi import chat_router
from toolaware.tools import MCPServer

from .stand_ins import MailService, write_calendar

TOOLS = {"ada": ["ada_calendar.*", "mail.send"], "bob": ["bob_calendar.listEvents", "mail.send"]}


@dataclass
class Deps:
    """Reaches tools, and never a model or a record. A paused turn gets it anew with the approval."""

    mail: MailService
    mail_token: str = field(repr=False)


@tool(name="mail.send")
def send_mail(
    email: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+-]+@[A-Za-z0-9.-]+$", max_length=254)],
    subject: Annotated[str, Field(pattern=r"^[^\r\n]*$", max_length=200)],
    body: str,
    context: ToolContext,
) -> str:
    """Send a mail to an email address."""
    context.hide(context.deps.mail_token)  # services do repeat a credential in their errors
    if "=?" in subject:  # the mail library would decode it, into other text than was approved
        raise ToolError("A subject cannot hold =?. Reword it.")
    message = EmailMessage()
    message["To"], message["Subject"] = email, subject
    message.set_content(body)
    try:
        context.deps.mail.send(message, token=context.deps.mail_token)
    except PermissionError as error:
        raise ToolError(f"The mail was not sent. {error}") from None
    return f"The mail to {email} was sent."


def build(llm, folder: Path) -> ToolAwarePipeline:
    # A server over stdio cannot tell users apart, so each has their own. Over HTTP, one server does for
    # all: MCPServer("calendar", url=..., headers=lambda ctx: {"Authorization": ctx.deps.calendar_token}).
    calendars = [
        MCPServer(
            f"{name}_calendar",
            command=[sys.executable, "-m", "toolaware.demo.calendar_server", write_calendar(folder, name)],
            read_only=["list*"],
            connect_timeout=60,
        )
        for name in TOOLS
    ]
    return ToolAwarePipeline(
        llm=llm,
        tools=[*calendars, send_mail],
        permissions=PermissionGate(users=TOOLS, confirm=["mail.send"], cross_check=True),
    )


def demo_user(x_demo_user: str = Header("")) -> User | None:
    """A STAND-IN for your own auth: it believes whatever the client says."""
    return User(x_demo_user, timezone=get_localzone_name()) if x_demo_user in TOOLS else None


def create_app(pipeline: ToolAwarePipeline, mail: MailService) -> FastAPI:
    tokens = {name: mail.issue_token(f"{name}@example.com") for name in TOOLS}  # stands for your OAuth table

    def deps(user: Annotated[User | None, Depends(demo_user)]) -> Deps | None:
        return user and Deps(mail, tokens[user.id])

    app = FastAPI(on_shutdown=[pipeline.aclose], openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(chat_router(pipeline, user=demo_user, deps=deps))
    return app
