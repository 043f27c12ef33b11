import subprocess

import pytest

from tests.k8s.pods import SUBNET


@pytest.fixture(scope="session", autouse=True)
def network():
    """Pods listen on every interface, so they run only where there is no way in or out."""
    if subprocess.check_output(["ip", "route"]).strip():
        pytest.exit("run these by `make test-k8s`, which gives them a network of their own", 2)
    for command in (
        "link set lo up",
        "link add pods type bridge",
        f"address add {SUBNET}.1/24 dev pods",
        "link set pods up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
