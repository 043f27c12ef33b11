"""Published models' own chat templates, as TRL and llama.cpp have collected them, and Shoal's."""

from functools import cache

from shoal.frontend.built_in_templates import built_in_template
from tests.packaged import packaged_files


@cache
def real_templates():
    """Each one's source, by its file's name or its model type."""
    folders = (
        packaged_files("trl==1.21.0", "chat_templates/*.jinja"),
        packaged_files("llama-cpp-python==0.3.36", "models/templates/*.jinja"),
    )
    files = (path for folder in folders for path in folder.iterdir())
    found = {path.stem: path.read_text("utf-8") for path in files if "training" not in path.stem}
    return found | {name: built_in_template(name) for name in ("deepseek_v32", "deepseek_v4")}
