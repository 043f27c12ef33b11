"""Matching an adapter's names for modules, which are transformers' at run time, with a model's."""

import re

from shoal.models.wrappers import TOWER_PREFIXES

# The decoder's place depends on the class that was trained, and on transformers' version.
_ROOT = re.compile(r"^((model|language_model|text_model|backbone|bert|roberta)\.)*")
# What transformers renames as it loads a checkpoint.
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    ".forget_gate.": ".",
    ".router.layer": ".router",
}


def common_name(module: str) -> str:
    """The same for each of the names that a module goes by."""
    for old, new in _RENAMED.items():
        module = module.replace(old, new)
    return _ROOT.sub("", module)


def is_in_tower(module: str) -> bool:
    return common_name(module).startswith(TOWER_PREFIXES)


def is_in_experts(module: str) -> bool:
    """Routed ones."""
    return ".experts." in module
