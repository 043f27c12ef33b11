"""A command imports only what it uses, since imports are most of its start-up."""

import subprocess
import sys


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "shoal", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = (line for line in finished.stderr.splitlines() if line.startswith("import time:"))
    return {line.split("|")[-1].strip() for line in lines}


def test_generate_imports_no_ray_and_no_model_of_transformers(tagged_folder):
    modules = imported_by("generate", tagged_folder, "Hi", "--max-tokens", 2)
    assert {"shoal.engine.engine", "transformers"} <= modules
    assert not {"ray", "gguf", "transformers.configuration_utils"} & modules


def test_help_imports_no_torch():
    modules = imported_by("serve", "--help")
    assert "typer" in modules
    assert not {"ray", "torch", "transformers"} & modules
