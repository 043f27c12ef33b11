"""A thinking budget, where the tags are ordinary text that tokens may cut anywhere."""

import pytest

from shoal import LLM, RequestError, SamplingParams
from shoal.engine.sampling.thinking import ThinkingState
from shoal.frontend.chat.formats import REASONING_FORMATS
from shoal.frontend.chat.thinking_budget import ThinkingBudgets
from shoal.frontend.tokenizer import Tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def tokenizer(smollm_folder):
    return Tokenizer.load(smollm_folder)


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("\n<think>\na b c d e f g h i j", "\n<think>\na b c d e f g</think>"),
        ("<think>a.</think>\n\nb c d e f g h i j k l", None),
        ("<think>a </think>, c d e f g h i j k l", None),
        ("a <think>b c d e f g h i j k l m n", None),
    ],
)
def test_the_closing_tag_is_forced_only_on_reasoning_that_is_open(tokenizer, wanted, written):
    budget = ThinkingBudgets(tokenizer, REASONING_FORMATS["qwen3"]).of(8, is_thinking=False)
    state, tokens = ThinkingState(budget), []
    for token in tokenizer.encode(wanted):
        tokens.append(token if state.due_token is None else state.due_token)
        state.follow(tokens[-1])
        if written and state.is_over:
            break
    assert tokenizer.decode(tokens) == (written or wanted)


def test_a_budget_holds_beside_a_grammar_and_under_speculation(tagged_folder):
    plain = SamplingParams(temperature=0, max_tokens=30, thinking_token_budget=12)
    settings = [plain, plain.model_copy(update={"choice": ["yes"]})]
    answers = []
    for speculate in (None, "ngram"):
        with LLM(tagged_folder, speculate=speculate) as llm:
            results = llm.chat([QUESTION] * 2, settings, chat_template_kwargs={"opens": True})
            answers.append([result.token_ids for result in results])
            assert [tokens[12:13] for tokens in answers[-1]] == [llm.encode("</think>")] * 2
            assert results[1].text == "yes"
            with pytest.raises(RequestError, match="thinking_token_budget: only a chat"):
                llm.generate("a", plain)
    assert answers[0] == answers[1]
