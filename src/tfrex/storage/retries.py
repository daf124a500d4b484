"""Retries requests that fail transiently, for the stores whose client library does not."""

import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

MAX_ATTEMPTS = 7
FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 300  # The Hugging Face Hub's rate limit applies to windows of this length.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# Compared by name, so that aiohttp, httpx and requests need not be imported.
_TRANSIENT_ERROR_NAMES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "TransportError",
    "ConnectionError",
    "TimeoutError",
}


def call_with_retries(request: Callable[[], Result]) -> Result:
    """Return `request()`. After a transient error, wait as the server asks or with exponential backoff, and retry."""
    for attempt in range(MAX_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            backoff = FIRST_DELAY_SECONDS * 2**attempt * random.uniform(1, 1.5)
            time.sleep(min(max(backoff, _get_requested_delay(error)), _MAX_DELAY_SECONDS))
    return request()


def is_transient(error: BaseException) -> bool:
    if (status := get_status(error)) is not None:
        return status in _TRANSIENT_STATUSES
    return any(base.__name__ in _TRANSIENT_ERROR_NAMES for base in type(error).__mro__)


def get_status(error: BaseException) -> int | None:
    """Return the HTTP status of an aiohttp, httpx or requests error."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _get_requested_delay(error: BaseException) -> int:
    """Return the seconds in the response's `Retry-After` or `RateLimit` header, or 0."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    match = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"\bt=(\d+)", headers.get("RateLimit", "")
    )
    return int(match[1]) if match else 0
