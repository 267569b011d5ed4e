"""Fetches images, from the hosts that the operator lists and no others."""

import asyncio

import httpx

from .errors import ApiError
from .fields import Json

# For all of one request's images together.
MAX_BYTES = 32 << 20
MAX_SECONDS = 10
_MAX_REDIRECTS = 3


async def fetch_images(parts: list[Json], hosts: tuple[str, ...]) -> None:
    """Puts the bytes in place of each part's "url"."""
    try:
        urls = [_allowed(httpx.URL(part.pop("url")), hosts) for part in parts]
        client = await asyncio.to_thread(
            httpx.AsyncClient, trust_env=False, timeout=None
        )  # it reads certificates
        async with client, asyncio.timeout(MAX_SECONDS):
            room = MAX_BYTES
            for part, url in zip(parts, urls, strict=True):
                part["image"] = await _fetch(client, url, hosts, room)
                room -= len(part["image"])
    except TimeoutError:
        raise ApiError(400, f"the images did not arrive within {MAX_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise ApiError(400, f"an image URL could not be fetched: {type(error).__name__}: {error}") from None


def _allowed(url: httpx.URL, hosts: tuple[str, ...]) -> httpx.URL:
    if url.scheme not in ("http", "https"):
        raise ApiError(
            400, "an image must be a data: URL, or an http(s) URL on an allowed host; files are never read"
        )
    port = url.port or (443 if url.scheme == "https" else 80)
    if url.host not in hosts and f"{url.host}:{port}" not in hosts:
        raise ApiError(
            400, f"images are not fetched from {url.host!r}; send a data: URL, or use --allow-image-host"
        )
    return url


async def _fetch(client: httpx.AsyncClient, url: httpx.URL, hosts: tuple[str, ...], room: int) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        # Raw bytes only: a small compressed body could unpack to any size.
        async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
            if response.next_request:
                url = _allowed(response.next_request.url, hosts)
                continue
            if response.status_code != 200:
                raise ApiError(400, f"the image's host answered with status {response.status_code}")
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > room:
                    raise ApiError(400, f"the images are larger than the limit of {MAX_BYTES >> 20} MiB")
            return bytes(data)
    raise ApiError(400, f"the image URL redirects more than {_MAX_REDIRECTS} times")
