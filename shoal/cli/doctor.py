"""`shoal doctor`: describes this machine and checks the kernels on it."""

from typing import Any

import typer

from shoal.cli.options import OptionalModelArgument, engine_options, with_options
from shoal.config import EngineConfig
from shoal.errors import ShoalError


@with_options(EngineConfig)
def doctor(model: OptionalModelArgument = None, *, options: dict[str, Any]) -> None:
    """Describe this machine, and check each kernel on it: at MODEL's sizes, if one is named.

    MODEL's config alone says whether it is supported, and what memory it needs, so no weights are
    downloaded. With --tp, --pp or --ep, print instead what each of its actors would hold, and
    whether that fits on H100s and H200s.
    """
    model = model or options.get("model")
    config = EngineConfig.parse(engine_options(options) | {"model": model or "none"})
    if config.members > 1 and not model:
        raise ShoalError("name a model, to see how --tp, --pp and --ep would divide it")

    from shoal.tools.doctor import describe_workers, run_checks

    has_failed, has_model = False, bool(model)
    findings = describe_workers(config) if config.members > 1 else run_checks(config, has_model)
    for finding in findings:
        print(finding.row(name_width=21), flush=True)
        has_failed |= finding.has_failed
    raise typer.Exit(int(has_failed))
