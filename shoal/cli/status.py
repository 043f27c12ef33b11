"""`shoal status` and `shoal drain`: inspect a running server, and replace one of its replicas."""

import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from shoal.config import key_from_environment
from shoal.errors import ShoalError

_DEFAULT_URL = "http://127.0.0.1:8000"
_ANSWER_SECONDS = 10
_SHOWN_FAILURES, _SHOWN_REQUESTS = 10, 5

Url = Annotated[str, typer.Option(help="The server.")]
ApiKey = Annotated[str | None, typer.Option(help="Its key, if it has one (SHOAL_API_KEY).")]


def status(
    url: Url = _DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /status whole.")] = False,
) -> None:
    """Show a running server's replicas, its KV store and its recent failures."""
    state = _call("GET", url, "/status", api_key)
    try:
        print(json.dumps(state, indent=2) if as_json else "\n".join(_describe(state)))
    except (KeyError, TypeError):
        raise ShoalError(f"{url} answered, but not as a Shoal server does") from None


def drain(
    replica: Annotated[str, typer.Argument(help="Its id, as `shoal status` shows it.")],
    url: Url = _DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Move a replica's requests elsewhere, and replace it."""
    _call("POST", url, f"/replicas/{urllib.parse.quote(replica, safe='')}/drain", api_key)
    print(f"Draining replica {replica}. Another will take its place.")


def _describe(state: dict[str, Any]) -> Iterator[str]:
    for model in state["models"]:
        replicas = [each for each in state["replicas"] if each["model"] == model["name"]]
        yield from _describe_model(model, replicas)

    yield "Recent failures:" if state["failures"] else "No recent failures."
    for each in state["failures"][-_SHOWN_FAILURES:]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each["time"]))
        shown, more = each["requests"][:_SHOWN_REQUESTS], each["requests"][_SHOWN_REQUESTS:]
        yield f"{when}  replica {each['replica']}: {each['cause']}"
        yield f"  actor     {each['actor']}, pid {each['pid']}, on node {each['node']}"
        yield f"  requests  {', '.join(shown) or 'none'}" + f" and {len(more)} more" * bool(more)
        yield f"  log       {each['log'] or 'unknown'}"


def _describe_model(model: dict[str, Any], replicas: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{model['name']}\n"
    row = "{:<10}{:<9}{:<9}{:>8}{:>9}{:>8}{:>8}{:>16}  {}".format
    heads = ("running", "waiting", "served", "errors")
    yield row("replica", "role", "state", *heads, "KV pages", "pids")
    for each in replicas:
        counts = (each["running"], each["waiting"], each["served"], sum(each["errors"].values()))
        pages = f"{each['kv_pages_used']}/{each['kv_pages_total']}"
        pids = " ".join(str(worker["pid"]) for worker in each["ranks"] + each["experts"])
        yield row(each["id"], each.get("role", "decode"), each["state"], *counts, pages, pids)
    for each in replicas:
        if error := each.get("weights_error"):
            yield f"{each['id']} takes no new requests, since {error}"
    if not replicas:
        yield "none is ready"
    if model.get("least_prefill_replicas"):
        remote = sum(each["remote_prefills"] for each in replicas)
        fallbacks = sum(each["prefill_fallbacks"] for each in replicas)
        yield f"\nRemote prefills: {remote}, and {fallbacks} that fell back"

    store = model["kv_store"]
    cold = f"{store['cold_pages']} in the cold tier ({store['cold_bytes'] >> 20} MiB)"
    held = f"pid {store['pid']}, {store['pages']} pages in replicas, {cold}"
    yield f"\nKV store: {held if store['pid'] else 'not answering'}\n"


def _call(method: str, url: str, path: str, api_key: str | None) -> Any:
    key = api_key or key_from_environment()
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise ShoalError(f"{url} is not an HTTP address")
    try:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        request = urllib.request.Request(base + path, method=method, headers=headers)
        with urllib.request.urlopen(request, timeout=_ANSWER_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise ShoalError(f"{base} answered {error.code}: {_reason(error)}") from None
    except json.JSONDecodeError:
        raise ShoalError(f"{url} answered, but not as a Shoal server does") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ShoalError(f"can't reach {base}: {getattr(error, 'reason', error)}") from None


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return str(error.reason)
