import os
from typing import Any

from shoal.cli.options import OptionalModelArgument, with_options
from shoal.config import ServeConfig
from shoal.errors import ShoalError


@with_options(ServeConfig)
def serve(model: OptionalModelArgument = None, *, options: dict[str, Any]) -> None:
    """Serve a model behind an OpenAI-compatible endpoint, until Ctrl-C."""
    options = {"api_key": os.environ.get("SHOAL_API_KEY") or None} | options
    if not (model := model or options.get("model")):
        raise ShoalError("name a model, as an argument or in the --config file")
    config = ServeConfig.parse(options | {"model": model})

    from shoal.cluster.server import run_server

    ready = f"Serving {config.public_name} at {config.url}/v1 (Ctrl-C to stop)"
    run_server(config, on_ready=lambda: print(ready, flush=True))
