"""The guards that every turn runs under."""

from toolaware.guards.permission_gate import PermissionGate
from toolaware.guards.rate_limiter import RateLimiter
from toolaware.guards.redactor import Redactor
from toolaware.guards.screens import Block, Flag, KeywordScreen
from toolaware.guards.step_limiter import StepLimiter
from toolaware.guards.verdicts import Allow, Ask, Deny

__all__ = [
    "Allow",
    "Ask",
    "Block",
    "Deny",
    "Flag",
    "KeywordScreen",
    "PermissionGate",
    "RateLimiter",
    "Redactor",
    "StepLimiter",
]
