import asyncio
import signal
import subprocess
import sys
import uuid

import pytest

from tests.support.servers import Redis
from tests.support.turns import codes, pipeline, scripted
from toolaware import ConfigError, Tool, User
from toolaware._support.threads import MAX_THREADS
from toolaware.guards import RateLimiter, windows

TOOLS = [Tool(name, handler=lambda: 1, read_only=True) for name in ("search.web", "search.news", "clock")]


def limited(*names, **limits):
    return pipeline(scripted(*((name, {}) for name in names)), TOOLS, rate_limiter=RateLimiter(**limits))


async def admitted(chat, count, **who):
    turns = await asyncio.gather(*(chat.run("Hi", **who) for _ in range(count)))
    return sum(turn.status != "blocked" for turn in turns)


async def test_a_turn_over_the_limit_is_blocked_before_any_model_call_and_others_are_not():
    llm = scripted()
    chat = pipeline(llm, rate_limiter=RateLimiter(turns="2/hour"))
    assert await admitted(chat, 20, user="ada") == len(llm.calls) == 2
    turn = await chat.run("Hi", user="ada")
    assert (turn.status, turn.error.code, turn.messages) == ("blocked", "rate_limited", [])
    assert 3500 < turn.error.retry_after <= 3600
    assert await admitted(chat, 1, user="bob") == 1


async def test_tools_count_per_user_and_tool():
    chat = limited("search.web", "search.web", "search.news", "clock", tools={"search.*": "1/minute"})
    turn = await chat.run("Go", user="ada")
    assert codes(turn) == [None, "rate_limited", None, None]
    assert 0 < turn.trace.steps[1].retry_after == turn.error.retry_after <= 60
    assert codes(await chat.run("Go", user="bob"))[0] is None


async def test_the_window_moves_and_a_refusal_is_not_counted(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("toolaware.guards.windows.time", type("Time", (), {"monotonic": lambda: now[0]}))
    chat = limited(turns="2/minute; 3/hour")
    assert await admitted(chat, 5, user="ada") == 2
    now[0] = 61
    assert await admitted(chat, 5, user="ada") == 1
    now[0] = 3601
    assert await admitted(chat, 5, user="ada") == 2


@pytest.mark.parametrize(
    ("tier", "expected"), [(None, 2), ("free", 1), ("pro", 4), ("staff", 9), ("other", 2)]
)
async def test_a_tier_replaces_the_general_limit(tier, expected):
    chat = limited(turns="2/hour", tiers={"free": "1/hour", "pro": {"turns": "4/hour"}, "staff": None})
    assert await admitted(chat, 9, user=User("ada", tier=tier)) == expected


async def test_limits_by_tier_or_agent_and_tool():
    limits = {"tiers": {"free": {"clock": "1/day"}}, "agents": {"bot": {"search.*": "1/day"}}}
    chat = limited("clock", "clock", "search.web", "search.web", **limits)
    assert codes(await chat.run("Go", user=User("a", tier="free"))) == [None, "rate_limited", None, None]
    assert codes(await chat.run("Go", user="b", agent="bot")) == [None, None, None, "rate_limited"]


async def test_by_default_a_user_in_a_loop_is_stopped():
    limiter = RateLimiter()
    waits = [await limiter.admit(User("ada"), None) for _ in range(1201)]
    assert waits.count(None) == 1200


@pytest.mark.parametrize("limits", [{"turns": "often"}, {"tools": "1/hour"}, {"storage": "memcached://x"}])
def test_a_malformed_limit_is_an_error(limits):
    with pytest.raises(ConfigError):
        RateLimiter(**limits)


@pytest.mark.heavy
def test_processes_share_one_limit_exactly_through_redis(redis):
    program = """
import asyncio, sys
from toolaware import ToolAwarePipeline
from toolaware.guards import RateLimiter
from toolaware.testing import FakeLLM
chat = ToolAwarePipeline(llm=FakeLLM(composer="Hi"), rate_limiter=RateLimiter(turns="50/hour", storage=sys.argv[1]))
async def main():
    turns = await asyncio.gather(*(chat.run("Hi", user=sys.argv[2]) for _ in range(40)))
    assert all(turn.error.retry_after > 3000 for turn in turns if turn.error)
    print(sum(turn.status == "completed" for turn in turns))
asyncio.run(main())
"""
    command = [sys.executable, "-c", program, redis.url, str(uuid.uuid4())]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert sum(int(process.communicate()[0]) for process in processes) == 50


@pytest.mark.heavy
async def test_while_redis_is_down_each_process_keeps_the_limit_by_itself(caplog):
    with Redis() as server:
        chat = limited(turns="3/hour", storage=server.url)
        assert await admitted(chat, 1, user="ada") == 1
    assert await admitted(chat, 9, user="ada") == 3
    assert "rate_limit_storage_failed" in caplog.text


@pytest.mark.heavy
async def test_a_redis_that_never_answers_is_waited_for_once_and_used_again_when_it_does(caplog, monkeypatch):
    asked, take = [], windows.RedisWindows._take
    monkeypatch.setattr(windows.RedisWindows, "_take", lambda *args: asked.append(1) or take(*args))
    monkeypatch.setattr(windows, "REDIS_REST_SECONDS", 0.5)
    with Redis() as server:
        chat, other = (limited(turns="100/hour", storage=server.url) for _ in range(2))
        assert await admitted(other, 100, user="bob") == 100
        asked.clear()
        server.signal(signal.SIGSTOP)  # the kernel still accepts for it
        assert await admitted(chat, 110, user="ada") == 100
        assert len(asked) <= MAX_THREADS  # those that were under way
        asked.clear()
        assert (await admitted(chat, 5, user="cy"), asked) == (5, [])
        assert caplog.text.count("rate_limit_storage_failed") == 1
        server.signal(signal.SIGCONT)
        while not asked:
            await admitted(chat, 1, user="cy")
        assert await admitted(chat, 1, user="bob") == 0  # only Redis knows that Bob is at his limit
