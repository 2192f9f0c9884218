"""Trying a request to the hub again where that may help, and otherwise naming the cause of its failure."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from http.client import responses
from typing import Any, TypeVar

#: Seconds before each further try, unless the hub names a time.
WAITS = (1, 2, 4)
LONGEST_WAIT = 60
_PASSING = (408, 429, 500, 502, 503, 504)
_SIGN_IN = "sign in with: hf auth login"
Answer = TypeVar("Answer")


def asked(
    request: Callable[[], Answer], name: str, revision: str | None, file: str | None, longest_wait: int = LONGEST_WAIT
) -> Answer:
    """The result of `request`, which asks for one file of a model, or with `file=None` for their list."""
    from huggingface_hub import errors

    waits = list(WAITS)
    while True:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            usual = waits.pop(0) if waits and status in _PASSING else None
            wait = usual and (_named_wait(error.response) or usual)
            if wait is None or wait > longest_wait:
                raise _explained(error, name, revision, file) from None
            logging.getLogger("posenc").warning("the hub answered %s; trying again in %s s", _named(status), wait)
            time.sleep(wait)
        except errors.HFValidationError:
            raise _no_model(name) from None
        except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:  # type: ignore[attr-defined]
            # A download wraps the hub's answer, once it has tried again itself.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise _explained(error.__cause__, name, revision, file) from None
            fix = "unset HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else "check the network"
            raise ConnectionError(f"cannot reach the hub to get {name}; {fix}, or name a folder") from None


def _explained(error: Any, name: str, revision: str | None, file: str | None) -> OSError:
    """By status where possible, since a mirror may not send the hub's error codes."""
    from huggingface_hub import errors

    status = error.response.status_code
    answered = f"the hub answered {_named(status)} for {f'{file} of {name}' if file else name}"
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{name} is gated; accept its terms on the hub, then {_SIGN_IN}")
    if isinstance(error, errors.DisabledRepoError):
        return PermissionError(f"the hub has disabled {name}; name another model, or a folder")
    if isinstance(error, errors.RepositoryNotFoundError):
        return _no_model(name)
    if status == HTTPStatus.NOT_FOUND and revision and not file:
        return FileNotFoundError(
            f"the hub has no {name} at revision={revision!r}; name one of its branches, tags or commits, "
            "or leave revision= out"
        )
    is_absent = status == HTTPStatus.NOT_FOUND or (status == HTTPStatus.FORBIDDEN and "/" not in name)
    if is_absent and not file:
        return _no_model(name)
    if status == HTTPStatus.UNAUTHORIZED:
        return PermissionError(f"{answered}: the token is wrong or has expired; correct HF_TOKEN, or {_SIGN_IN}")
    if status == HTTPStatus.FORBIDDEN:
        return PermissionError(
            f"{answered}: the token lacks the right to read it, or a mirror or proxy does not serve it"
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        when = f"in {wait} s" if (wait := _named_wait(error.response)) else "later"
        return ConnectionError(f"{answered}; try again {when}, or for a higher limit {_SIGN_IN}")
    return ConnectionError(f"{answered}; try again later, or name a folder")


def _no_model(name: str) -> OSError:
    if "/" not in name:
        return FileNotFoundError(f"there is no folder {name!r}, and a name on the hub needs its owner: OWNER/{name}")
    return FileNotFoundError(
        f"there is no folder {name!r} and no such model on the hub; check the spelling, or if it is private, {_SIGN_IN}"
    )


def _named_wait(response: Any) -> int | None:
    """The seconds until the hub will answer again, if it says."""
    from huggingface_hub.utils import parse_ratelimit_headers

    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    return int(after) if after.isdecimal() else None


def _named(status: int) -> str:
    return f"{status} ({responses.get(status, 'unknown')})"
