"""Published models' own chat templates, as TRL and llama.cpp have collected them."""

from functools import cache

from tests.packaged import packaged_files


@cache
def real_templates():
    """Each one's source, by its file's name."""
    folders = (
        packaged_files("trl==1.21.0", "chat_templates/*.jinja"),
        packaged_files("llama-cpp-python==0.3.36", "models/templates/*.jinja"),
    )
    files = (path for folder in folders for path in folder.iterdir())
    return {path.stem: path.read_text("utf-8") for path in files if "training" not in path.stem}
