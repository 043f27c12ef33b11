"""Requests that need the tokenizer, but not the model. Their text may exceed its context."""

from typing import Annotated

from pydantic import BaseModel, StrictInt

from shoal.errors import RequestError
from shoal.frontend.chat.chat import Chat
from shoal.frontend.sampling_params import FAIL_FAST, validate
from shoal.protocols import anthropic
from shoal.protocols.chat import read_chat
from shoal.protocols.fields import Json


class TokenizeBody(BaseModel):
    """The keys of `/tokenize`, beside those of a chat."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(BaseModel):
    """The keys of `/detokenize`."""

    tokens: Annotated[list[StrictInt], FAIL_FAST]


def tokenize(fields: Json, chat: Chat) -> Json:
    """Tokenises a `prompt`, or a chat as its template renders it."""
    body, tokenizer = validate(TokenizeBody, fields), chat.processor.tokenizer_for("prompt")
    if body.prompt is None and "messages" not in fields:
        raise RequestError("prompt", "give a prompt or messages")
    adds = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    if body.prompt is None:
        tokens = chat.tokenize(read_chat(fields), add_special_tokens=adds)
    else:
        chat.processor.check_text("prompt", [body.prompt])
        tokens = tokenizer.encode(body.prompt, add_special_tokens=adds)
    spelt = None
    if body.return_token_strs:
        spelt = [tokenizer.token_bytes(token).decode(errors="replace") for token in tokens]
    limit = chat.processor.limits.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spelt}


def detokenize(fields: Json, chat: Chat) -> Json:
    tokens = validate(DetokenizeBody, fields).tokens
    chat.processor.check_ids("tokens", tokens)
    return {"prompt": chat.processor.tokenizer_for("tokens").decode(tokens)}


def count_tokens(fields: Json, chat: Chat) -> Json:
    return {"input_tokens": len(chat.tokenize(anthropic.read_chat(fields)))}


def tokenizer_info(chat: Chat) -> Json:
    tokenizer = chat.processor.tokenizer_for("model")
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | tokenizer.named_tokens
    return named | {"chat_template": chat.source, "vocab_size": tokenizer.size}
