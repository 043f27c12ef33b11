"""Chat templates for the models that are published with Python code in place of one."""

from pathlib import Path


def built_in_template(model_type: object) -> str | None:
    if model_type not in ("deepseek_v32", "deepseek_v4"):
        return None
    source = Path(__file__).with_name("deepseek_chat.jinja").read_text("utf-8")
    return f"{{%- set is_v4 = {model_type == 'deepseek_v4'} -%}}{source}"
