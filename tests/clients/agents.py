"""What the tests of agents share: a server whose log they can read, and a sealed environment."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from shoal.tools.local_server import local_server
from tests.cluster.helpers import eventually

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
KEY = "made-up"
# Whatever a client would send to another host goes to a closed port on this one.
SEALED = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), "http://127.0.0.1:9")
SEALED |= {"NO_PROXY": "127.0.0.1", "DO_NOT_TRACK": "1"}


@dataclass
class Endpoint:
    url: str
    log: Path

    def requests(self):
        """The log's lines for those with tools, since clients also ask for titles."""
        lines = map(json.loads, self.log.read_text().splitlines())
        bodies = ((line, line.get("body", {})) for line in lines)
        return [
            line for line, body in bodies if body.get("tools") or "additional_tools" in str(body)
        ]

    @contextmanager
    def task(self, turns=3):
        """Within it, a client takes that many turns or more, each with its prefix cached."""
        before = len(self.requests())
        yield
        eventually(lambda: len(self.requests()) >= before + turns, 5)
        made = self.requests()[before:]
        assert {line["status"] for line in made} == {200}
        shares = [b["cached_tokens"] / a["prompt_tokens"] for a, b in pairwise(made)]
        print("prompts:", [line["prompt_tokens"] for line in made], "cached:", shares)
        assert min(shares) >= 0.9


@contextmanager
def endpoint(folder, options, **popen_options):
    log = folder / "requests.jsonl"
    options = options | {"request_log": str(log), "log_prompts": True, "api_key": KEY}
    with local_server(options, **popen_options) as server:
        yield Endpoint(server.url, log)


def run(command, folder, seconds=300, **variables):
    """In a home of its own, so that it finds no account and no settings."""
    (home := folder.with_name(f"{folder.name}-home")).mkdir(exist_ok=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PWD": str(folder)}
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment | SEALED | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
