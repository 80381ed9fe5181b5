"""One turn's audit as a file."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from toolaware._support.json_schema import location
from toolaware.dto import AuditEvent
from toolaware.dto.records import AUDIT_VERSION
from toolaware.errors import ConfigError, NotReplayable

FORMAT, VERSION = "toolaware-recording", 1
MAX_BYTES = 50_000_000

_AGAIN = "Export the turn again, with `toolaware audit export` or Recording.from_audit(events).save(path)."


@dataclass(frozen=True)
class Recording:
    """The events of one turn, in order. It is as redacted as the audit that it came from.

    Its file is one JSON object, with `"format": "toolaware-recording"`, `"version": 1` and `"events"`, of up to
    50 MB. Later releases open it.
    """

    events: list[AuditEvent]

    @classmethod
    def from_audit(cls, events: Iterable[AuditEvent]) -> "Recording":
        """From `await pipeline.audit(correlation_id)`. Raises `NotReplayable` if that is empty."""
        found = list(events) if isinstance(events, Iterable) else [events]
        if not all(isinstance(event, AuditEvent) for event in found):
            raise ConfigError("These are not audit events. Pass `await pipeline.audit(correlation_id)`.")
        if not found:
            raise NotReplayable("It has no audit: the id is unknown, the audit is off, or it was pruned.")
        if len({event.correlation_id for event in found}) > 1:
            raise ConfigError("These events belong to several turns. Pass those of one correlation_id.")
        if any(event.version > AUDIT_VERSION for event in found):
            raise ConfigError("These events were written by a newer toolaware. Upgrade this one.")
        return cls(sorted(found, key=lambda event: event.seq))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recording":
        """Raises `ConfigError` for a file that is missing, damaged, too large, newer, or something else."""
        try:
            with open(path, "rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
        if len(raw) > MAX_BYTES:
            raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Pass one turn's recording.")
        try:
            content = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON ({error}). {_AGAIN}") from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ConfigError(f'{path} is not a recording: it lacks "format": "{FORMAT}". {_AGAIN}')
        version = content.get("version")
        if type(version) is not int or version < 1:
            raise ConfigError(f"{path} is damaged: it states no valid version. {_AGAIN}")
        if version > VERSION:
            raise ConfigError(
                f"{path} has version {version}, and this toolaware reads up to {VERSION}. Upgrade toolaware."
            )
        try:
            events = TypeAdapter(list[AuditEvent]).validate_python(content.get("events") or None)
        except ValidationError as error:
            first = error.errors()[0]
            place = location(("events", *first["loc"]))
            raise ConfigError(f"{path} is damaged at {place}: {first['msg']}. {_AGAIN}") from None
        return cls.from_audit(events)

    def to_json(self) -> str:
        events = [event.model_dump(mode="json") for event in self.events]
        content = {"format": FORMAT, "version": VERSION, "events": events}
        text = json.dumps(content, ensure_ascii=False, indent=1) + "\n"
        return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_bytes(self.to_json().encode())
        except OSError as error:
            raise ConfigError(f"{path} cannot be written ({error.strerror}). Check its folder.") from None
