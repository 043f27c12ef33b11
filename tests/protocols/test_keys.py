"""The keys that vLLM adds to OpenAI's, and where stop strings apply."""

import json

import pytest
import torch

from tests.protocols.lines import QUESTION, SCHEMA, TOOLS

STORY = "Once upon a time, there was a"


def complete(http, **body):
    defaults = {"model": "smol", "prompt": STORY, "temperature": 0, "return_token_ids": True}
    response = http.post("/v1/completions", json=defaults | {"max_tokens": 6} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0] | response.json()["usage"]


def chat(http, **body):
    """The choice, having checked that a stream joins up to the same."""
    body = {"model": "actor", "messages": QUESTION, "max_tokens": 99, "temperature": 0} | body
    [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
    lines = http.post("/v1/chat/completions", json=body | {"stream": True}).text.splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    for key in ("content", "reasoning"):
        joined = "".join(chunk["delta"].get(key) or "" for chunk in chunks)
        assert joined == (choice["message"].get(key) or "")
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return choice["message"] | {"finish_reason": choice["finish_reason"]}


def test_allowed_token_ids(http, smollm):
    allowed = [100, 2000, 30_000]
    [first, *rest] = complete(http, allowed_token_ids=allowed)["token_ids"]
    assert first == allowed[smollm.logits(STORY)[-1, allowed].argmax()]
    assert set(rest) <= set(allowed)


def test_a_bad_word_loses_only_its_last_token(http, actor):
    actor.recite(" one two three one four")
    said = actor.tokenizer.encode(" one two three one four")
    assert complete(http, model="actor", max_tokens=5, bad_words=["two four"])["token_ids"] == said
    for word, position in (("three", 2), ("one four", 4)):
        tokens = complete(http, model="actor", max_tokens=5, bad_words=[word])["token_ids"]
        assert [index for index in range(5) if tokens[index] != said[index]] == [position]


def test_min_tokens_holds_back_end_tokens_and_stop_strings(http, actor):
    actor.recite("one two")
    assert complete(http, model="actor")["completion_tokens"] == 3
    assert complete(http, model="actor", min_tokens=2)["completion_tokens"] == 3
    assert complete(http, model="actor", min_tokens=3)["completion_tokens"] > 3
    actor.recite("one, two, three")
    assert complete(http, model="actor", stop=",", min_tokens=2)["text"] == "one, two"


def test_include_stop_str_in_output(http, actor):
    actor.recite("one two three")
    assert complete(http, model="actor", stop="tw")["text"] == "one "
    assert chat(http, stop="tw", include_stop_str_in_output=True)["content"] == "one tw"


@pytest.mark.parametrize("as_ids", [False, True])
def test_truncate_prompt_tokens(http, actor, as_ids):
    text = "one two three four" + " five" * 3000 + " six seven"  # past the context
    body = {"model": "actor", "prompt": actor.tokenizer.encode(text) if as_ids else text}
    complete(http, **body, truncate_prompt_tokens=3)
    assert actor.last_prompt == " five six seven"
    complete(http, **body, truncate_prompt_tokens=2, truncation_side="right")
    assert actor.last_prompt == "one two"
    assert complete(http, **body, truncate_prompt_tokens=-1)["prompt_tokens"] == 2048 - 6
    chat(http, truncate_prompt_tokens=4, max_tokens=1)
    assert len(actor._last_request.prompt) == 4


def test_prompt_logprobs_have_vllms_form(http, smollm):
    tokens, logprobs = smollm.encode(STORY), smollm.logits(STORY).log_softmax(-1)
    [first, *entries] = complete(http, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    for row, token, entry in zip(logprobs[:-1], tokens[1:], entries, strict=True):
        order = row.argsort(descending=True).tolist()
        assert {int(key): each["rank"] for key, each in entry.items()} == {
            each: order.index(each) + 1 for each in (token, *order[:2])
        }
        listed = torch.tensor([each["logprob"] for each in entry.values()])
        torch.testing.assert_close(listed, row[list(map(int, entry))])
    assert entries[0][str(tokens[1])]["decoded_token"] == " upon"
    body = {"messages": QUESTION, "max_tokens": 1, "prompt_logprobs": 0}
    reply = http.post("/v1/chat/completions", json=body).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_enable_thinking_at_the_top_level(http):
    def prompt(**keys):
        return http.post("/tokenize", json={"messages": QUESTION} | keys).json()["tokens"]

    unthinking = prompt(chat_template_kwargs={"enable_thinking": False})
    assert prompt(enable_thinking=False) == unthinking != prompt()


def test_keys_that_shape_the_reply(http, actor):
    actor.recite("<think>\nHm.\n</think>\n\nParis")
    assert "reasoning" not in chat(http, include_reasoning=False)
    actor.recite(" is Paris")
    begun = [*QUESTION, {"role": "assistant", "content": "It"}]
    reply = chat(http, messages=begun, continue_final_message=True, echo=True)
    assert reply["content"] == "It is Paris"
    choice = complete(http, logprobs=0, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"min_tokens": 7, "max_tokens": 6}, "min_tokens: is over the answer's limit of 6"),
        ({"allowed_token_ids": []}, "allowed_token_ids: "),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids: token id 1000000 is outside"),
        ({"allowed_token_ids": [500], "regex": "7"}, "allowed_token_ids: none of them can"),
        ({"bad_words": ["7"], "regex": "7"}, "bad_words: they leave no token"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be at least 1"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs: can't be streamed"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds: is not supported"),
        ({"thinking_token_budget": 9}, "thinking_token_budget: only a chat has"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cant_be_honoured_is_refused(http, body, message):
    response = http.post("/v1/completions", json={"prompt": "a"} | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_stop_string_applies_to_the_answer_and_not_to_the_reasoning(http, claude, actor):
    actor.recite("<think>\nFirst. Second.\n</think>\n\nParis. And more")
    for stop in (".", [".", "\n"]):
        reply = chat(http, stop=stop)
        assert (reply["reasoning"], reply["content"]) == ("First. Second.", "Paris")
    message = claude.messages.create(
        model="actor", messages=QUESTION, max_tokens=99, stop_sequences=["."]
    )
    assert (message.content[-1].text, message.stop_sequence) == ("Paris", ".")
    assert chat(http, stop="</think>")["content"] == ""  # it names the reasoning's own end


def test_a_stop_string_that_spells_a_special_token(http, actor):
    choice = complete(http, prompt="<|im_start|>user\nHi<|im_end|>\n", stop="<|im_start|>")
    assert (choice["text"], choice["finish_reason"], choice["token_ids"]) == ("", "stop", [1])
    actor.recite("one<|im_start|>two\n<|im_start|>user three")
    assert chat(http, stop="\n<|im_start|>user")["content"] == "onetwo"
    assert chat(http, stop=["im_start", "<"])["content"] == "onetwo\nuser three"


@pytest.mark.parametrize(
    ("cut", "arguments"),
    [
        ('{"name": "tide", "argu', None),
        ('{"name": "tide", "arguments": {"port": "Co', '{"port": "Co'),
    ],
)
def test_a_call_that_the_end_token_cuts_isnt_offered_as_whole(http, claude, actor, cut, arguments):
    actor.recite(text := f"<tool_call>\n{cut}")
    reply = chat(http, tools=TOOLS)
    assert reply["finish_reason"] == "stop"
    if arguments:
        assert [call["function"]["arguments"] for call in reply["tool_calls"]] == [arguments]
    else:
        assert (reply["content"], "tool_calls" in reply) == (text, False)
    tools = [{"name": "tide", "input_schema": SCHEMA}]
    message = claude.messages.create(model="actor", messages=QUESTION, max_tokens=99, tools=tools)
    assert message.stop_reason == "end_turn"


@pytest.mark.parametrize("form", [{"choice": [" yes", " no"]}, {"regex": " (yes|no)"}])
def test_a_constraint_keeps_its_leading_space_after_reasoning(http, actor, form):
    actor.recite("<think>\nHm.\n</think>\n\n yes")
    reply = chat(http, **form)
    assert (reply["reasoning"], reply["content"]) == ("Hm.", " yes")
