"""Signed requests to one server, with their replies as records and their failures as our errors."""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx

from compiler import __version__, records
from compiler.findings import UsageError
from tuneyard.errors import RequestRefused, Unreachable
from tuneyard.schemas import Error

Reply = TypeVar("Reply")

TIMEOUT_SECONDS = 300  # of silence; a server stores a large upload before it answers
GATEWAY_ERRORS = (502, 503, 504)


def is_address(url: str) -> bool:
    try:
        parts = httpx.URL(url)
        return parts.scheme in ("http", "https") and bool(parts.host) and (parts.port is None or 0 < parts.port < 2**16)
    except (httpx.InvalidURL, ValueError):
        return False


class Connection:
    def __init__(self, url: str | None, token: str | None) -> None:
        self.url = (os.environ.get("TUNEYARD_SERVER", "") if url is None else url).rstrip("/")
        if not is_address(self.url):
            raise UsageError("give the server's address, such as http://127.0.0.1:8000, or set TUNEYARD_SERVER to it.")
        self._token_name = "$TUNEYARD_TOKEN" if token is None else "this token"
        self._token = (os.environ.get("TUNEYARD_TOKEN", "") if token is None else token).strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            give = "set TUNEYARD_TOKEN to" if token is None else "give"
            raise UsageError(f"{give} a token from the site, or from `tuneyard token USER`.")
        self._http = httpx.Client(
            base_url=f"{self.url}/api/v1/",
            auth=self._sign,
            headers={"User-Agent": f"tuneyard/{__version__}"},
            timeout=TIMEOUT_SECONDS,
            follow_redirects=False,  # The token goes only to the address that the user gave.
            verify=ssl.create_default_context(),  # The system's authorities, which may include a company's own.
            limits=httpx.Limits(max_keepalive_connections=0),  # Nothing to close, and nothing stale after a restart.
        )

    def _sign(self, request: httpx.Request) -> httpx.Request:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    @contextmanager
    def open(self, method: str, route: str, **request: Any) -> Iterator[httpx.Response]:
        """A successful response whose body is still to be read. Raises Unreachable and RequestRefused."""
        try:
            with self._http.stream(method, route, **request) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            raise Unreachable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None

    def call(self, reply: type[Reply], method: str, route: str, **request: Any) -> Reply:
        with self.open(method, route, **request) as response:
            body = response.read()
        try:
            return records.from_json(reply, json.loads(body))
        except ValueError as error:
            cause = records.explained(error)
            raise UsageError(f"{self.url} does not answer as a Tuneyard server does. ({cause})") from None

    def _refusal(self, response: httpx.Response) -> UsageError:
        status, fields = response.status_code, None
        if status == 401:
            advice = "Make a new token on the site, or with `tuneyard token`."
            message = f"the server does not accept {self._token_name}. {advice}"
        elif location := response.headers.get("Location"):
            message = f"the server redirects to {location}. Give the site's own address."
        else:
            try:
                body = Error.from_json(json.loads(response.read()))
                message, fields = f"the server refused: {body.error}", body.fields
            except ValueError:
                message = f"the server answered {status} {response.reason_phrase}."
        return Unreachable(message) if status in GATEWAY_ERRORS else RequestRefused(message, status, fields)
