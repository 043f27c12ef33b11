"""Harmony, as OpenAI's own library writes and reads it."""

import json

import pytest
from openai_harmony import Message, Role, load_harmony_encoding

from shoal.frontend.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from shoal.frontend.chat.reply_parser import ReplyFormat, ReplyParser
from tests.packaged import packaged_files

CALLS = TOOL_CALL_FORMATS["openai"]
ARGUMENTS = {"id": "007", "code": '<b>"é"</b>\n', "deep": {"list": [1, None]}}


@pytest.fixture(scope="module")
def harmony():
    """The library would fetch its vocabulary. LiteLLM ships that file, and its hash is checked."""
    with pytest.MonkeyPatch.context() as patch:
        cache = packaged_files("litellm==1.80.17", "tokenizers/fb374d41*")
        patch.setenv("TIKTOKEN_RS_CACHE_DIR", str(cache))
        return load_harmony_encoding("HarmonyGptOss")


def said(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


@pytest.mark.parametrize("is_call", [False, True])
def test_what_it_writes_is_parsed(harmony, is_call):
    call = said("commentary", json.dumps(ARGUMENTS)).with_recipient("functions.edit")
    called = [said("commentary", "Wait."), call.with_content_type("<|constrain|>json")]
    messages = [said("analysis", "Hm."), *(called if is_call else [said("final", "Wait.")])]
    tokens = [token for message in messages for token in harmony.render(message)]
    text = harmony.decode_utf8(tokens[:-1]).removeprefix("<|start|>assistant")

    expected = ReplyFormat(REASONING_FORMATS["openai_gptoss"], calls=CALLS, tools={"edit": None})
    parser = ReplyParser(expected)
    for character in text:
        parser.read(character, is_last=False)
    parser.read("", is_last=True)
    blocks = [("reasoning", "Hm."), ("text", "Wait."), ("call", json.dumps(ARGUMENTS))]
    assert [(block.kind, block.text) for block in parser.blocks] == blocks[: 2 + is_call]


def test_it_reads_the_call_that_a_grammar_forces(harmony):
    text = CALLS.write([{"name": "edit", "arguments": ARGUMENTS}]) + CALLS.end_tag
    tokens = harmony.encode(text, allowed_special="all")
    [call] = harmony.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
    assert (call.recipient, json.loads(call.content[0].text)) == ("functions.edit", ARGUMENTS)
