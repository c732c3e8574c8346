"""Serial calls to GitHub's REST API, with its rate limits, faults, redirects, paging and ETags."""

import email.utils
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from steadyrl.audit.history.http_cache import Cache, Reply
from steadyrl.core.errors import RunError, first_line
from steadyrl.core.text import excerpt

JSON, RAW = "application/vnd.github+json", "application/vnd.github.raw+json"
MAX_REDIRECTS = 5
MAX_RETRIES = 4  # after a fault, and as many again after a rate limit
MAX_PAGES = 10_000
TIMEOUT_SECONDS = 30
_FIRST_RETRY_SECONDS, _SECONDARY_LIMIT_SECONDS = 0.5, 60


class ApiError(RunError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(
        self, api_url: str, token: str | None, cache: Cache | None, max_wait_seconds: float, say: Callable[[str], None]
    ) -> None:
        self._home, self._token, self._max_wait_seconds, self._say = httpx.URL(api_url), token, max_wait_seconds, say
        self.cache = cache
        self._http = httpx.Client(
            headers={"User-Agent": "steadyrl", "X-GitHub-Api-Version": "2022-11-28"},
            timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10),
            trust_env=not is_loopback(self._home.host),
        )

    @property
    def has_token(self) -> bool:
        return self._token is not None

    def close(self) -> None:
        self._http.close()

    def get(self, url: str, query: Mapping[str, Any] | None = None, by_sha: bool = False, accept: str = JSON) -> Reply:
        url = str(httpx.URL(url, params=query)) if query else url
        kept = self.cache.get(f"{accept} {url}") if self.cache else None
        if kept and by_sha:
            return kept
        headers = {"Accept": accept} | ({"If-None-Match": kept.etag} if kept and kept.etag else {})
        response = self._with_retries("GET", url, headers, None)
        if response.status_code == 304 and kept:
            return kept
        link = response.links.get("next", {}).get("url")
        reply = Reply(
            str(response.url), response.content, link and str(response.url.join(link)), response.headers.get("etag")
        )
        if self.cache and (by_sha or reply.etag):
            self.cache.put(f"{accept} {url}", reply)
        return reply

    def pages(self, url: str, query: Mapping[str, Any], by_sha: bool = False) -> Iterator[Any]:
        """Each link is followed as it is given, since GitHub refuses page numbers on long lists."""
        reply, visited = self.get(url, query, by_sha), set[str]()
        yield json.loads(reply.content)
        while reply.next_url:
            if reply.next_url in visited or len(visited) >= MAX_PAGES:
                raise ApiError(f"The pages of {httpx.URL(url).path} never end. Check --api-url, or try again later.")
            visited.add(reply.next_url)
            reply = self.get(reply.next_url, by_sha=by_sha)
            yield json.loads(reply.content)

    def write(self, method: str, url: str, body: Mapping[str, Any]) -> Any:
        """Never repeated after a fault, since it may have worked."""
        return self._with_retries(method, url, {"Accept": JSON}, body).json()

    def _with_retries(self, method: str, url: str, headers: dict[str, str], body: Any) -> httpx.Response:
        faults = limits = 0
        while True:
            try:
                response = self._with_redirects(method, url, headers, body)
            except (httpx.HTTPError, httpx.InvalidURL) as failure:
                error = ApiError(
                    f"Cannot reach {self._home.host}: {self._masked(first_line(failure))}. Check the network."
                )
                is_lasting = isinstance(failure, httpx.ConnectError | httpx.TimeoutException) and faults >= 1
            else:
                if response.is_success or (response.status_code == 304 and "If-None-Match" in headers):
                    return response
                if (seconds := _limit_wait_seconds(response, limits)) is not None:
                    self._sit_out(seconds, limits := limits + 1, response.status_code)
                    continue
                error, is_lasting = self._refusal(response), response.status_code < 500
            if is_lasting or method != "GET" or faults >= MAX_RETRIES:
                raise error
            self._wait(_FIRST_RETRY_SECONDS * 2**faults, str(error).partition(". ")[0])
            faults += 1

    def _with_redirects(self, method: str, url: str, headers: dict[str, str], body: Any) -> httpx.Response:
        """A broken body is a fault like any other, so it is found here."""
        target = httpx.URL(url)
        for _ in range(MAX_REDIRECTS + 1):
            at_home = _origin(target) == _origin(self._home)
            if not at_home and method != "GET":
                raise ApiError(f"The API sends this write on to {target.host}, which is not followed. Check --api-url.")
            token = {"Authorization": f"Bearer {self._token}"} if self._token and at_home else {}
            response = self._http.request(method, target, headers=headers | token, json=body)
            if not response.has_redirect_location:
                if response.is_success and headers["Accept"] == JSON and not _is_json(response):
                    raise ApiError(
                        f"{target.host} does not answer in JSON. For GitHub Enterprise, --api-url ends in /api/v3."
                    )
                return response
            target = target.join(response.headers["location"])
        raise ApiError(f"{httpx.URL(url).path} is redirected over {MAX_REDIRECTS} times. Check --api-url.")

    def _sit_out(self, seconds: float, attempt: int, status: int) -> None:
        if seconds > self._max_wait_seconds or attempt > MAX_RETRIES:
            fix = "Try again then" if self._token else "Set GITHUB_TOKEN for a higher limit, or try again then"
            raise ApiError(
                f"The rate limit of {self._home.host} holds for another {seconds:.0f} s. {fix}; --max-wait allows a "
                "longer wait, and what was fetched is cached.",
                status,
            )
        self._wait(seconds, f"The rate limit of {self._home.host} is reached")

    def _wait(self, seconds: float, why: str) -> None:
        self._say(f"{why}. Waiting {seconds:.3g} s before trying again.")
        time.sleep(seconds)

    def _refusal(self, response: httpx.Response) -> ApiError:
        status, said = response.status_code, self._masked(_message(response))
        needs = "Check the token's rights." if self._token else "If it is private, set GITHUB_TOKEN."
        fix = {401: "Check GITHUB_TOKEN, GH_TOKEN or gh auth status.", 403: needs, 404: needs}.get(status, "")
        fix = "Try again later." if status >= 500 else fix
        saying = f" ({excerpt(said, 160)})" if said else ""
        return ApiError(f"{response.url.host} answers {status}{saying} for {response.url.path}. {fix}".strip(), status)

    def _masked(self, text: str) -> str:
        return text.replace(self._token, "***") if self._token else text


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or (host.startswith("127.") and host.replace(".", "").isdecimal())


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _is_json(response: httpx.Response) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(response.json(), dict | list)
    return False


def _message(response: httpx.Response) -> str:
    with suppress(ValueError, AttributeError, RecursionError):
        return str(response.json().get("message", ""))
    return ""


def _limit_wait_seconds(response: httpx.Response, earlier_waits: int) -> float | None:
    """As GitHub prescribes; None if this is no rate limit."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return max(1.0, float(headers["retry-after"]))
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        now = time.time()
        with suppress(ValueError, KeyError):  # by the server's clock, in case ours is wrong
            now = email.utils.parsedate_to_datetime(headers["date"]).timestamp()
        return max(0, float(headers["x-ratelimit-reset"]) - now) + 1
    if response.status_code == 429 or "rate limit" in _message(response).lower():
        return float(_SECONDARY_LIMIT_SECONDS * 2**earlier_waits)
    return None
