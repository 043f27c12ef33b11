"""The hosts that images may be fetched from."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shoal.config import host_and_port
from shoal.frontend.images.limits import ImageError

if TYPE_CHECKING:
    from yarl import URL

_MAX_URL_LENGTH = 8192


class MediaDomains:
    """Checks URLs against `allowed_media_domains`. An entry with no port allows any."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._allowed = set(map(host_and_port, entries))

    def checked(self, address: str, redirected_from: "URL | None" = None) -> "URL":
        """Connect to what it returns: another parser might find another host in `address`."""
        from yarl import URL  # `LLM` runs without it, as the GPU check needs

        verb = "is redirected to" if redirected_from else "has"
        try:
            url = URL(address if len(address) <= _MAX_URL_LENGTH else "")
            url = redirected_from.join(url) if redirected_from else url
            host, port = url.host, url.port
        except ValueError:
            raise ImageError(f"{verb} a URL that isn't valid") from None
        if url.scheme not in ("http", "https") or not host:
            if redirected_from:
                raise ImageError("is redirected to a URL that isn't http or https")
            raise ImageError(
                f"has neither an http(s) URL of up to {_MAX_URL_LENGTH} characters, nor one of "
                "the form data:image/png;base64,...; Shoal reads no files"
            )
        if url.raw_user is not None or url.raw_password is not None:
            raise ImageError(f"{verb} a URL with a user name or password, which isn't supported")
        if not self._allowed & {(url.raw_host, None), (url.raw_host, port)}:
            place = f"{host[:100]}:{port}" if url.explicit_port else host[:100]
            problem = f"{verb} a URL on {place!r}, which isn't in allowed_media_domains"
            raise ImageError(f"{problem}; send a data: URL")
        return url
