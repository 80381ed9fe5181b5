import json
from pathlib import Path

import pytest

from toolaware import ConfigError
from toolaware.errors import NotReplayable
from toolaware.testing import Recording, replay

# Written by the first release, from a scripted model. Never write it again: users have files like it.
VERSION_1 = Path(__file__).with_name("test_recording_version_1.json")
RAW = VERSION_1.read_bytes()


def changed(**fields):
    return json.dumps({**json.loads(RAW), **fields}).encode()


async def test_a_file_of_version_1_opens_and_replays():
    replayed = await replay(VERSION_1)
    assert replayed.same, replayed
    assert replayed.result.reply == "I wrote to [EMAIL_1].\n\nTools used: `people.find`, `mail.send`"


def test_saving_what_was_loaded_changes_no_byte(tmp_path):
    Recording.load(VERSION_1).save(tmp_path / "turn.json")
    assert (tmp_path / "turn.json").read_bytes() == RAW


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + RAW,
        RAW.replace(b"\n", b"\r\n"),
        b"\n" + RAW + b"\n\n",
        RAW.decode().encode("utf-16"),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "UTF-16"],
)
def test_a_file_loads_the_same_however_it_was_saved(content, tmp_path):
    (path := tmp_path / "turn.json").write_bytes(content)
    assert Recording.load(path) == Recording.load(VERSION_1)


BAD = {
    "not valid JSON.*Export": RAW[:-40],
    "not valid JSON": b"\xff\xfe\xfa",
    "is not": b"[" * 100_000,
    "not a recording.*Export": b'{"mcpServers": {}}',
    "not a recording": b"[]",
    "version 2.*Upgrade": changed(version=2, events="of another form"),
    "no valid version": changed(version="1"),
    "damaged at events:": changed(events=[]),
    "damaged at events.0.correlation_id": changed(events=[{"seq": 1}]),
    "several turns": RAW.replace(b"mail-bob", b"other", 1),
    "newer toolaware": RAW.replace(b'   "version": 1', b'   "version": 2', 1),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_names_its_cause_and_remedy(message, tmp_path):
    (path := tmp_path / "turn.json").write_bytes(BAD[message])
    with pytest.raises(ConfigError, match=message):
        Recording.load(path)


def test_a_file_that_is_too_large_or_out_of_reach_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="cannot be read"):
        Recording.load(tmp_path / "none.json")
    with pytest.raises(ConfigError, match="cannot be written"):
        Recording.load(VERSION_1).save(tmp_path / "none" / "turn.json")
    monkeypatch.setattr("toolaware.testing.recording.MAX_BYTES", len(RAW) - 1)
    with pytest.raises(ConfigError, match="over the limit"):
        Recording.load(VERSION_1)


async def test_what_is_not_a_turn_is_refused():
    with pytest.raises(ConfigError, match="not audit events"):
        await replay([{"kind": "turn_started"}])
    with pytest.raises(ConfigError, match="Pass your ToolAwarePipeline"):
        await replay(VERSION_1, pipeline=dict)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("turn_started", "now"),
        ("turn_started", "documents"),
        ("tools_offered", "traits"),
        ("model_response", "input_tokens"),
        ("tool_finished", "untrusted"),
        ("turn_paused", "pending"),
        ("turn_resumed", "approved"),
    ],
)
async def test_an_event_that_lost_a_field_is_not_replayed(kind, name):
    recording = Recording.load(VERSION_1)
    del next(event for event in recording.events if event.kind == kind).data[name]
    with pytest.raises(NotReplayable, match=f"damaged.*{name}"):
        await replay(recording)
