"""The templates that Shoal has for DeepSeek-V3.2 and V4, which are published without one."""

import shutil

import pytest

from shoal import LLM, SamplingParams
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.tokenizer import Tokenizer
from tests.frontend.chat.real_templates import real_templates
from tests.frontend.chat.test_real_templates import CALLS, TOOLS, calling, result, said
from tests.models.zoo import build, save
from tests.tiny import edit_json

PORTS = {"deepseek_v32": "deepseek-ai-DeepSeek-V3.2", "deepseek_v4": "deepseek-ai-DeepSeek-V4"}
HISTORY = [
    said("system", "Be brief."),
    said("user", "Hi."),
    said("assistant", "Hello.", reasoning="A greeting."),
    said("user", "Fix it."),
    calling(CALLS[0], CALLS[0], content="Twice.", reasoning="It needs two edits."),
    result("one"),
    result("two", 1),
    said("assistant", "Done.", reasoning="Both worked."),
    said("user", "Thanks."),
]


@pytest.mark.parametrize("name", PORTS)
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(("length", "tools"), [(2, None), (4, None), (7, TOOLS), (9, TOOLS)])
def test_the_turns_are_those_of_llama_cpps_port(chat_with, name, thinks, length, tools):
    request = ChatRequest.read(HISTORY[:length], tools, chat_template_kwargs={"thinking": thinks})
    ours, theirs = (chat_with(real_templates()[n]).render(request) for n in (name, PORTS[name]))
    if not thinks:  # DeepSeek's own code opens no reasoning then, but the port of V3.2 does
        theirs = theirs.replace("<think></think>", "</think>")
    preface, _, turns = ours.partition("<｜User｜>")
    assert turns == theirs.partition("<｜User｜>")[2]
    assert preface.partition("\n\n## Tools")[0] == "<｜begin▁of▁sentence｜>Be brief."
    assert ('{"name": "edit"' in preface) == bool(tools)


def test_a_model_gets_one_only_if_it_has_none(tagged_folder, tmp_path):
    tokenizer = Tokenizer.load(tagged_folder)
    folder = save("deepseek_v4", build("deepseek_v4", vocab_size=tokenizer.size), tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tagged_folder / name, folder)
    edit_json(folder / "tokenizer_config.json", chat_template="Its own")
    assert Tokenizer.load(folder).chat_template() == "Its own"

    edit_json(folder / "tokenizer_config.json", chat_template=None)
    llm, params = LLM(folder), SamplingParams(max_tokens=4, temperature=0)
    [expected] = llm.generate("<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>", params)
    [reply] = llm.chat([said("user", "Hi")], params)
    assert (reply.prompt_token_ids, reply.text) == (expected.prompt_token_ids, expected.text)
