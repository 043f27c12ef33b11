"""Bounds on the work that one request can cause. Each is checked before that work is done."""

from shoal.engine.messages import Grammar
from shoal.errors import RequestError
from shoal.frontend.sampling_params import SamplingParams

MAX_ANSWERS = 1024  # prompts times n
# Each answer carries its own copy of these to the replica.
MAX_PROMPT_TOKENS = 1 << 22
MAX_LISTED_TOKENS = 1 << 19
MAX_GRAMMARS_BYTES = 32 << 20
MAX_RETURNED_ENTRIES = 1 << 20  # of prompts that are echoed or scored


def check_answers(params: SamplingParams, prompts: int) -> None:
    if (answers := prompts * params.n) > MAX_ANSWERS:
        raise RequestError("prompt", f"the number of prompts times n is over {MAX_ANSWERS}")
    sizes = {
        "logit_bias": len(params.logit_bias),
        "allowed_token_ids": len(params.allowed_token_ids or ()),
        "stop_token_ids": len(params.stop_token_ids),
        "bad_words": sum(map(len, params.bad_words)),  # in characters, as they aren't yet tokens
    }
    if sum(sizes.values()) * answers > MAX_LISTED_TOKENS:
        problem = f"its size times the {answers} answers is over {MAX_LISTED_TOKENS:,}"
        raise RequestError(max(sizes, key=sizes.__getitem__), problem)


def check_grammar(grammar: Grammar | None, answers: int) -> None:
    if grammar and len(grammar.lark) * answers > MAX_GRAMMARS_BYTES:
        problem = f"times the grammar's size, it is over {MAX_GRAMMARS_BYTES >> 20} MiB"
        raise RequestError("n", problem)


def check_prompts(params: SamplingParams, lengths: list[int], *, is_echoed: bool = False) -> None:
    """Only the context bounds a single answer."""
    if len(lengths) * params.n == 1:
        return
    if (tokens := sum(lengths) * params.n) > MAX_PROMPT_TOKENS:
        raise RequestError("n", f"times the prompts' tokens, it is over {MAX_PROMPT_TOKENS:,}")
    is_returned = is_echoed or params.prompt_logprobs is not None
    if is_returned and tokens * (1 + (params.prompt_logprobs or 0)) > MAX_RETURNED_ENTRIES:
        problem = f"the reply would list over {MAX_RETURNED_ENTRIES:,} prompt tokens and logprobs"
        raise RequestError("echo" if is_echoed else "prompt_logprobs", problem)
