"""The requests to `coldthread serve`, which has the store. No live or new thread needs one."""

import os
import re
import ssl
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx

from coldthread.errors import ColdthreadError

Action = Literal["recall", "forget", "preserve"]

_CONNECT_TIMEOUT = 3
#: A field that only coldthread's own answer has, unlike a proxy's sign-in page.
_PROOF = {"recall": "epoch", "forget": "generation", "preserve": "removable"}


class Serve:
    """Each request has a connection of its own, so threads, event loops and forked processes share nothing."""

    def __init__(self, url: str | None, token: str | None, timeout: float) -> None:
        address = urlsplit((url or os.environ.get("COLDTHREAD_URL", "")).strip())
        token = (token or os.environ.get("COLDTHREAD_TOKEN", "")).strip()
        # Better now than when the first user comes back.
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc:
            raise ColdthreadError("Set url= or COLDTHREAD_URL, in the form http://127.0.0.1:8420.", "usage")
        if not re.fullmatch(r"[!-~]+", token):
            hint = "Make one with `coldthread token add NAME --role application`."
            raise ColdthreadError(f"Set token= or COLDTHREAD_TOKEN to a token. {hint}", "usage")
        self.timeout = timeout
        self._name = f"`coldthread serve` at {address.netloc}"
        self._options: dict[str, Any] = {
            "base_url": f"{address.scheme}://{address.netloc}{address.path.rstrip('/')}/api/v1/threads/-/",
            "headers": {"Authorization": f"Bearer {token}"},
            "timeout": httpx.Timeout(timeout, connect=_CONNECT_TIMEOUT),
            "verify": ssl.create_default_context(),
            "trust_env": False,
        }

    async def post(self, action: Action, body: dict[str, Any], *, blocking: bool) -> dict[str, Any]:
        try:
            if blocking:
                with httpx.Client(**self._options) as client:
                    response = client.post(action, json=body)
            else:
                async with httpx.AsyncClient(**self._options) as async_client:
                    response = await async_client.post(action, json=body)
        except httpx.ReadTimeout as error:
            message = f"No answer from {self._name} in {self.timeout} s. Try again."
            raise ColdthreadError(message, "unavailable", True) from error
        except httpx.RequestError as error:
            message = f"Cannot reach {self._name}: {error!r}. Start it, or correct url= or COLDTHREAD_URL."
            raise ColdthreadError(message, "unreachable", True) from error
        return self._answer_in(action, response)

    def _answer_in(self, action: Action, response: httpx.Response) -> dict[str, Any]:
        status = response.status_code
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = {}
        if status == 200 and _PROOF[action] in answer:
            return answer
        if {"detail", "code", "retryable"} <= answer.keys():
            raise ColdthreadError(answer["detail"], answer["code"], answer["retryable"])
        code = {502: "unreachable", 503: "unreachable", 504: "unavailable"}.get(status, "failed")
        raise ColdthreadError(f"Something other than {self._name} answered, with {status}.", code, code != "failed")
