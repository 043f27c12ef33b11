import os
from typing import Any

from shoal.cli.options import OptionalModelArgument, named_model, with_options
from shoal.config import ServeConfig


@with_options(ServeConfig)
def serve(model: OptionalModelArgument = None, *, options: dict[str, Any]) -> None:
    """Serve a model behind an OpenAI-compatible endpoint, until Ctrl-C."""
    options = {"api_key": os.environ.get("SHOAL_API_KEY") or None} | options
    config = ServeConfig.parse(options | {"model": named_model(model, options)})
    print(f"Starting {config.public_name}...", flush=True)

    from shoal.cluster.server import run_server

    ready = f"Serving {config.public_name} at {config.url}/v1 (Ctrl-C to stop)"
    run_server(config, on_ready=lambda: print(ready, flush=True))
