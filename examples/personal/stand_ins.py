"""What stands in for a mail provider and for the users' calendars. Nothing leaves this machine."""

import secrets
import uuid
from datetime import date, timedelta
from email.message import EmailMessage
from pathlib import Path

EVENTS = {  # days from today, hour, title
    "ada": [(0, 15, "Design review"), (1, 10, "Budget meeting"), (1, 14, "Dentist")],
    "bob": [(0, 12, "Lunch with Priya"), (1, 18, "Choir practice")],
}


class MailService:
    """Takes a token, as a provider does, and writes each mail to a file in `outbox`."""

    def __init__(self, outbox: Path) -> None:
        self.outbox = outbox
        self.senders: dict[str, str] = {}
        outbox.mkdir(exist_ok=True)

    def issue_token(self, address: str) -> str:
        token = secrets.token_hex(8)
        self.senders[token] = address
        return token

    def send(self, message: EmailMessage, token: str) -> None:
        if token not in self.senders:
            raise PermissionError(f"The service does not know {token}.")
        message["From"] = self.senders[token]
        (self.outbox / f"{uuid.uuid4()}.eml").write_bytes(bytes(message))


def write_calendar(folder: Path, name: str) -> Path:
    lines = ["BEGIN:VCALENDAR", "VERSION:2.0", "PRODID:-//toolaware//example//EN"]
    for days, hour, title in EVENTS[name]:
        start = f"{date.today() + timedelta(days):%Y%m%d}T{hour:02}0000"
        lines += ["BEGIN:VEVENT", f"UID:{uuid.uuid4()}", f"SUMMARY:{title}"]
        lines += [f"DTSTART:{start}", "DURATION:PT1H", "END:VEVENT"]
    path = folder / f"{name}.ics"
    path.write_text("\n".join([*lines, "END:VCALENDAR", ""]), encoding="utf-8")
    return path
