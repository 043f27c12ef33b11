"""Small chat templates, each with the habits of a family, and a tokenizer that has their tags."""

import re

from transformers import AutoTokenizer

from shoal.frontend.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS

# Shows tools, calls, results and reasoning. It thinks unless told not to, or opens <think>.
THINKER = """\
{% if tools %}Tools, to use within <tool_call>: {{ tools | tojson }}
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>
{% elif opens %}<think>
{% endif %}{% endif %}"""

# Knows two roles, which must alternate.
BARE = """\
{% for m in messages %}\
{% if m.role != loop.cycle('user', 'assistant') %}\
{{ raise_exception('must alternate') }}{% endif %}\
{{ m.role }}: {{ m.content }};{% endfor %}"""

STRICT_IDS = """\
{% for m in messages %}{{ m.content }}\
{% for c in m.tool_calls %}\
{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}\
[TOOL_CALLS]{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}\
{% if m.role == 'tool' %}@{{ m.tool_call_id }}{% endif %};{% endfor %}"""

FORMATS = (*TOOL_CALL_FORMATS.values(), *REASONING_FORMATS.values())
# As in the real tokenizers, these tags are text, though DeepSeek's have a token within.
_TEXT = re.compile("=|DSML|invoke|parameter|function")
TAGS = sorted({tag for form in FORMATS for tag in form.tags if not _TEXT.search(tag)})
TAGS += ["｜DSML｜", "<|call|>"]


def write_tagged_tokenizer(source, folder):
    """Qwen's tags are plain added tokens, and the others are special. Returns its size."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    plain = [tag for tag in TAGS if tag.endswith(("think>", "tool_call>"))]
    tokenizer.add_tokens(plain)
    tokenizer.add_tokens([tag for tag in TAGS if tag not in plain], special_tokens=True)
    tokenizer.chat_template = THINKER
    tokenizer.save_pretrained(folder)
    return len(tokenizer)
