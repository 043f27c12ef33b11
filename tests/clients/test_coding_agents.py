"""Codex, Claude Code and opencode, against `shoal serve`.

Their prompts of 10,000 tokens and more are beyond any model that is quick on a CPU. So the model
is random, with a real chat template, and `plugin/scripted.py` chooses its tokens.
"""

import json
import os

import pytest

from shoal.frontend.chat.formats import TOOL_CALL_FORMATS
from tests.clients.agents import HERE, KEY, MODULES, endpoint, run
from tests.frontend.chat.real_templates import real_templates
from tests.frontend.chat.templates import write_tagged_tokenizer
from tests.tiny import write_llama

TASK = "Change the fish in menu.txt."
OLD, NEW, DONE = "herring-4711", "salmon-0815", "The menu has changed."
CONTEXT = 65_536
# What each model writes before and after its reasoning, and its format of calls.
STYLES = {
    "qwen3_5_think": ("", "\n</think>\n\n", "qwen3_coder"),
    "qwen3": ("<think>\n", "\n</think>\n\n", "hermes"),
    "glm4_7": ("", "</think>", "glm47"),
    "gemma4_v5": ("<|channel>thought\n", "\n<channel|>", "gemma4"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "openai"),
}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, smollm_folder):
    folder = tmp_path_factory.mktemp("scripted")
    size = write_tagged_tokenizer(smollm_folder, folder)
    return write_llama(folder, vocab_size=size, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(model_folder):
    models = [
        {"model": str(model_folder), "served_model_name": name, "chat_template": source}
        for name, source in real_templates().items()
        if name in STYLES
    ]
    # Codex offers its custom tools only to the models that it knows.
    by_name = {model["served_model_name"]: model for model in models}
    models.append(by_name["qwen3_5_think"] | {"served_model_name": "gpt-5.5"})
    models.append(by_name["qwen3"] | {"served_model_name": "gpt-6-sol"})
    models.append(by_name["qwen3"] | {"served_model_name": "short", "max_model_len": 2048})
    variables = {"PYTHONPATH": str(HERE / "plugin"), "SCRIPTED_MODEL": str(model_folder)}
    options = {"models": models, "kv_cache_tokens": CONTEXT, "threads": 1}
    with endpoint(model_folder, options, env=os.environ | variables) as server:
        yield server


@pytest.fixture
def menu(tmp_path):
    (path := tmp_path / "menu.txt").write_text(f"{OLD}\n")
    return path


@pytest.fixture
def perform(server, model_folder, menu):
    """Each call is made only if the prompt shows that the step before it worked."""

    def perform(style, client, read, change):
        before, after, parser = STYLES[style]
        write = TOOL_CALL_FORMATS[parser].write
        final = "<|channel|>final<|message|>" * (parser == "openai")
        lines = {"": write([read]), OLD: write([change]), NEW: final + DONE}
        script = [(cue, f"{before}Let me see.{after}{text}") for cue, text in lines.items()]
        (model_folder / "script.json").write_text(json.dumps(script))
        with server.task():
            finished = client()
            assert DONE in finished.stdout, finished.stderr[-3000:]
        assert menu.read_text() == f"{NEW}\n"

    return perform


def called(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def codex(server, model, folder):
    provider = f'{{name = "Shoal", base_url = "{server.url}/v1", env_key = "SHOAL_API_KEY"}}'
    settings = ["model_provider=shoal", f"model_providers.shoal={provider}"]
    settings += ["analytics.enabled=false", "check_for_update_on_startup=false"]
    options = ["--skip-git-repo-check", "--sandbox=workspace-write", f"--model={model}"]
    options += [f"--config={setting}" for setting in settings]
    return run([MODULES / ".bin/codex", "exec", *options, TASK], folder, SHOAL_API_KEY=KEY)


def claude_code(server, model, folder):
    program = next(MODULES.glob("@anthropic-ai/claude-code-*/claude"))
    return run(
        [program, "--print", "--permission-mode=acceptEdits", f"--model={model}", TASK],
        folder,
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_API_KEY=KEY,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
    )


def opencode(server, model, folder):
    options = {"baseURL": f"{server.url}/v1", "apiKey": KEY}
    limit = {"context": CONTEXT, "output": 8192}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options}
    config = {"provider": {"shoal": provider | {"models": {model: {"limit": limit}}}}}
    off = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    return run(
        [min(MODULES.glob("opencode-*-*/bin/opencode")), "run", f"--model=shoal/{model}", TASK],
        folder,
        OPENCODE_CONFIG_CONTENT=json.dumps(config),
        npm_config_offline="true",
        **{f"OPENCODE_DISABLE_{name}": "1" for name in off},
    )


@pytest.mark.parametrize("style", STYLES)
def test_codex(perform, server, menu, style):
    read = called("exec_command", cmd="cat menu.txt", max_output_tokens=100)
    change = called("exec_command", cmd=f"echo {NEW} > menu.txt")
    perform(style, lambda: codex(server, style, menu.parent), read, change)


def test_codexs_custom_tool(perform, server, menu):
    patch = f"*** Begin Patch\n*** Update File: menu.txt\n@@\n-{OLD}\n+{NEW}\n*** End Patch"
    read, change = called("exec_command", cmd="cat menu.txt"), called("apply_patch", input=patch)
    perform("qwen3_5_think", lambda: codex(server, "gpt-5.5", menu.parent), read, change)


def test_codexs_code_mode(perform, server, menu):
    """Its tools come as an item of the input, and one of them takes JavaScript."""
    read, change = (
        called("exec", input=f'text(await tools.exec_command({{cmd: "{command}"}}));\n')
        for command in ("cat menu.txt", f"echo {NEW} > menu.txt")
    )
    perform("qwen3", lambda: codex(server, "gpt-6-sol", menu.parent), read, change)


@pytest.mark.parametrize("style", STYLES)
def test_claude_code(perform, server, menu, style):
    read = called("Read", file_path=str(menu), limit=10)
    change = called("Edit", file_path=str(menu), old_string=OLD, new_string=NEW, replace_all=False)
    perform(style, lambda: claude_code(server, style, menu.parent), read, change)


@pytest.mark.parametrize("style", STYLES)
def test_opencode(perform, server, menu, style):
    read = called("read", filePath=str(menu), limit=10)
    change = called("edit", filePath=str(menu), oldString=OLD, newString=NEW)
    perform(style, lambda: opencode(server, style, menu.parent), read, change)


@pytest.mark.parametrize(
    ("client", "own_words"),
    [(codex, "ran out of room"), (claude_code, "Prompt is too long")],
)
def test_an_agent_recognises_an_overflow(server, menu, client, own_words):
    finished = client(server, "short", menu.parent)
    assert own_words in finished.stdout + finished.stderr
