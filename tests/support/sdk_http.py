"""The HTTP library that the installed OpenAI SDK takes clients of: httpx2, or httpx in its older versions."""

import sys

from openai import DefaultAsyncHttpxClient

httpx = sys.modules[DefaultAsyncHttpxClient.__base__.__module__.partition(".")[0]]
