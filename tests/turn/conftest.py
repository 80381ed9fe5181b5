from functools import partial

import pytest

from tests.support.chats import Chat


@pytest.fixture(params=["fast", "full"])
def chat_in_each_mode(request):
    return partial(Chat, mode=request.param)


@pytest.fixture(params=["stored", "own"])
def any_chat(request, chat_in_each_mode):
    return partial(chat_in_each_mode, past=request.param)
