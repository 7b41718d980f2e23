"""The part of GitHub's REST API that comments need.

It is a small client of our own so that the token only ever goes to the API's host, and so that a
POST without an answer is never sent twice.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx

from steplab import __version__
from steplab.core import secrets
from steplab.core.errors import InputError
from steplab.ui.layout import printable

DEFAULT_API = "https://api.github.com"
MOST_CHARACTERS = 65_536
"""GitHub's limit for a comment's body."""

LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_TIMEOUT_S = 30
_MOST_WAITS = 6
_MOST_REDIRECTS = 5
_MOST_PAGES = 200
_RATE_LIMIT_WAIT_S = 60
_TRANSIENT_STATUSES = (500, 502, 503, 504)


class GitHubUnavailable(Exception):
    """GitHub could not be reached, or asked for too long a wait. A later call may work."""


class GitHubUnanswered(Exception):
    """A request failed in a way that leaves open whether it took effect."""


class GitHubRefused(Exception):
    """GitHub answered with an error that a retry would not fix."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"GitHub answered {status}: {message}")
        self.status, self.message = status, message


def api_address(text: str) -> httpx.URL:
    """Raises InputError. Its message never quotes the URL, which may hold a password."""
    try:
        url = httpx.URL(text.strip().rstrip("/") + "/")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise InputError("--api-url must look like https://HOST/api/v3, without a password")
    if url.scheme == "http" and not LOOPBACK.fullmatch(url.host):
        raise InputError(f"http would send the token to {url.host} in the clear; use https")
    return url


class GitHub:
    def __init__(
        self, api: httpx.URL, token: str, max_wait_s: float, notice: Callable[[str], None]
    ) -> None:
        self._api, self._token, self._notice = api, token, notice
        self._wait_left_s, self._waits = max_wait_s, 0
        self._client = httpx.Client(
            headers={
                "Accept": "application/vnd.github+json",
                "Authorization": f"Bearer {token}",
                "User-Agent": f"steplab/{__version__}",
            },
            timeout=_TIMEOUT_S,
            follow_redirects=False,
            trust_env=api.scheme == "https",  # a proxy could read plain http
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """A POST that gets no answer is not retried, because it may have taken effect."""
        return self._document(self._send(method, self._api.join(path), body), dict)

    def items(self, path: str) -> Iterator[dict[str, Any]]:
        """The items of a paginated list."""
        url = self._api.join(f"{path}?per_page=100")
        for _ in range(_MOST_PAGES):
            response = self._send("GET", url, None)
            yield from (each for each in self._document(response, list) if isinstance(each, dict))
            if "next" not in response.links:
                return
            url = self._same_origin_url(response, response.links["next"]["url"], "the next page")
        raise GitHubUnavailable(f"the list of comments did not end after {_MOST_PAGES} pages")

    def wait(self, why: str, seconds: float | None = None) -> None:
        """Sleeps for `seconds`, by default with exponential backoff.

        Raises GitHubUnavailable when the allowed time or number of waits is used up.
        """
        seconds = 2.0**self._waits if seconds is None else seconds
        if self._waits >= _MOST_WAITS:
            raise GitHubUnavailable(f"{why}, even after {self._waits} waits; try again later")
        if seconds > self._wait_left_s:
            raise GitHubUnavailable(f"{why}; try again in {seconds:,.0f} s, or raise --max-wait")
        self._notice(f"{why}; waiting {seconds:,.0f} s")
        self._waits += 1
        self._wait_left_s -= seconds
        time.sleep(seconds)

    def _send(self, method: str, url: httpx.URL, body: object) -> httpx.Response:
        while True:
            try:
                response = self._follow(method, url, body)
            except GitHubUnanswered as failure:
                if method == "POST":
                    raise
                self.wait(str(failure))
                continue
            if response.is_success:
                return response
            message = self._message(response)
            if not _is_rate_limit(response, message):
                raise GitHubRefused(response.status_code, message)
            asked = _asked_wait_s(response.headers)
            usual = _RATE_LIMIT_WAIT_S * 2**self._waits
            self.wait("GitHub's rate limit is reached", usual if asked is None else asked)

    def _follow(self, method: str, url: httpx.URL, body: object) -> httpx.Response:
        """Follows redirects, as after a repository is renamed. httpx would turn POST into GET."""
        for _ in range(_MOST_REDIRECTS):
            try:
                response = self._client.request(method, url, json=body)
            except (httpx.RequestError, httpx.InvalidURL) as error:
                cause = self._clean(str(error) or type(error).__name__)
                raise GitHubUnanswered(f"no answer from {self._api.host}: {cause}") from None
            if response.status_code in _TRANSIENT_STATUSES:
                raise GitHubUnanswered(f"GitHub answered {response.status_code}")
            if not response.has_redirect_location:
                return response
            url = self._same_origin_url(response, response.headers["location"], "a redirect")
        raise GitHubUnavailable(f"{self._api.host} redirected {_MOST_REDIRECTS} times in a row")

    def _same_origin_url(self, response: httpx.Response, address: str, what: str) -> httpx.URL:
        with suppress(httpx.InvalidURL, ValueError):
            url = response.url.join(address)
            if _origin(url) == _origin(self._api):
                return url
        raise InputError(
            f"{what} leads away from {self._api.host}, and the token goes to no other host; "
            "check --api-url"
        )

    def _document(self, response: httpx.Response, kind: type) -> Any:
        with suppress(ValueError):
            if isinstance(document := response.json(), kind):
                return document
        raise InputError(f"{self._api} does not answer like GitHub's API; check --api-url")

    def _message(self, response: httpx.Response) -> str:
        with suppress(ValueError, AttributeError, TypeError):
            document = response.json()
            errors = document.get("errors") or ()
            causes = [each.get("message") if isinstance(each, dict) else each for each in errors]
            return self._clean("; ".join(filter(None, [document.get("message"), *causes])))
        return self._clean(response.reason_phrase)

    def _clean(self, text: str) -> str:
        """Removes the token, because a server or a library may quote the request's headers."""
        return printable(" ".join(secrets.scrub(text, [self._token]).split()))[:300]


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _is_rate_limit(response: httpx.Response, message: str) -> bool:
    """A 403 also stands for a missing permission, or for an issue that is locked or full."""
    headers = response.headers
    told = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
    named = re.search("rate limit|abuse", message, re.IGNORECASE)
    return response.status_code == 429 or (response.status_code == 403 and bool(told or named))


def _asked_wait_s(headers: httpx.Headers) -> float | None:
    now = _timestamp(headers.get("date", "")) or time.time()  # the server's clock, if ours is off
    after, reset = headers.get("retry-after", ""), headers.get("x-ratelimit-reset", "")
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if moment := _timestamp(after):
        return max(1.0, moment - now)
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(1.0, float(reset) - now)
    return None


def _timestamp(date: str) -> float | None:
    try:
        return parsedate_to_datetime(date).timestamp()
    except ValueError:
        return None
