"""The two kinds of input: what request a row makes, and what its result looks like.

A result is what a row of the output has beyond the input's cells. `schema` is the output's.
"""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from shoal.batch.config import BatchConfig
from shoal.batch.messages import Json, RowError, RowInfo
from shoal.errors import RequestError, ShoalError
from shoal.io.tables import Record, fold, is_blank
from shoal.models.pooling import Task
from shoal.protocols import PROTOCOLS

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS = "/v1/embeddings"
_ROUTES = tuple(PROTOCOLS)  # a cell may be unhashable
# A table's columns that are settings of their row.
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_STRUCTURED = ("stop", "json_schema", "response_format", "chat_template_kwargs")  # may be JSON text
_SETTINGS = (*_SAMPLING, *_PENALTIES, "ignore_eos", "seed", "regex", *_STRUCTURED)
_NUMBERS, _WHOLE_NUMBERS = (*_SAMPLING, *_PENALTIES, "seed"), ("max_tokens", "top_k", "seed")
_OUTCOME_TYPES = dict.fromkeys(("error", "error_code", "request_id"), pa.string())
_RESULT_TYPES = {
    "answer": pa.string(),
    "reasoning": pa.string(),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    **_OUTCOME_TYPES,
}


class OpenAiBatch:
    """Reads requests and writes results in the format of OpenAI's Batch API."""

    schema = pa.schema([(name, pa.string()) for name in ("id", "custom_id", "response", "error")])

    def request(self, record: Record) -> tuple[str, Json]:
        """Its route and body, or `RequestError`."""
        if not isinstance(record.get("custom_id"), str | int):
            raise RequestError("custom_id", "every row needs one, as text")
        if str(record.get("method") or "POST").upper() != "POST":
            raise RequestError("method", "must be POST")
        if (route := record.get("url")) not in _ROUTES:
            raise RequestError("url", f"must be one of {', '.join(_ROUTES)}")
        if not isinstance(body := record.structured("body"), dict):
            raise RequestError("body", "must be a JSON object")
        return route, {key: value for key, value in body.items() if not is_blank(value)}

    def success(self, row: RowInfo, reply: Json) -> Json:
        response = {"status_code": 200, "request_id": reply["id"], "body": reply}
        return self._result(row, response, None)

    def failure(self, row: RowInfo, problem: RowError) -> Json:
        error = {"code": problem.code, "message": problem.message, "line": row.line}
        return self._result(row, None, error)

    def error_in(self, result: Json) -> tuple[str, str] | None:
        """Its code, and its message with the line."""
        error = result["error"]
        return (error["code"], f"line {error['line']}: {error['message']}") if error else None

    def output_row(self, record: Record, result: Json) -> Json:
        return result

    def read_back(self, row: Record) -> Json:
        """The result in a row of output. Another job's row may raise anything."""
        nested = {key: row.structured(key) for key in ("response", "error")}  # text in Parquet
        return row.cells | nested

    def stamp_in(self, result: Json) -> str:
        return str(result["id"].removeprefix("batch_req_"))

    def _result(self, row: RowInfo, response: Json | None, error: Json | None) -> Json:
        names = {"id": f"batch_req_{row.stamp}", "custom_id": row.name}
        return names | {"response": response, "error": error}


class Prompts:
    """Reads a table with a prompt in each row, and adds columns for the answer."""

    _types = _RESULT_TYPES

    def __init__(self, config: BatchConfig, columns: pa.Schema) -> None:
        self._column, self._is_chat = config.prompt_column, config.chat or bool(config.system)
        self._has_loras = bool(config.lora_modules)
        self._names = {name: _unused(name, columns.names) for name in self._types}
        ours = [(self._names[name], kind) for name, kind in self._types.items()]
        self.schema = pa.schema([*columns, *ours])

    def request(self, record: Record) -> tuple[str, Json]:
        body = {key: cell for key in _SETTINGS if (cell := record.get(key)) is not None}
        body |= {key: record.structured(key) for key in _STRUCTURED if key in body}
        prompt, system = self._prompt(record), record.get("system")
        body |= {key: record.number(key, is_whole=key in _WHOLE_NUMBERS) for key in _NUMBERS}
        body = {key: value for key, value in body.items() if value is not None}
        body |= self._model(record)
        if isinstance(prompt, str) and (self._is_chat or system):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return COMPLETIONS, body | {"prompt": prompt}
        return CHAT, body | {"messages": with_system(prompt, system)}

    def success(self, row: RowInfo, reply: Json) -> Json:
        [choice], usage = reply["choices"], reply["usage"]
        message = choice.get("message") or {"content": choice["text"]}
        return dict.fromkeys(self._types) | {
            "answer": message["content"],
            "reasoning": message.get("reasoning"),
            "finish_reason": choice["finish_reason"],
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": usage["completion_tokens"],
            "request_id": row.stamp,
        }

    def failure(self, row: RowInfo, problem: RowError) -> Json:
        return dict.fromkeys(self._types) | {
            "error": f"line {row.line}: {problem.message}",
            "error_code": problem.code,
            "request_id": row.stamp,
        }

    def error_in(self, result: Json) -> tuple[str, str] | None:
        return (result["error_code"], result["error"]) if result["error"] else None

    def output_row(self, record: Record, result: Json) -> Json:
        return record.cells | {self._names[name]: value for name, value in result.items()}

    def read_back(self, row: Record) -> Json:
        return {name: row.cells[column] for name, column in self._names.items()}

    def stamp_in(self, result: Json) -> str:
        return str(result["request_id"])

    def _model(self, record: Record) -> Json:
        name = record.get("lora") if self._has_loras else None
        return {} if name is None else {"model": str(name)}

    def _prompt(self, record: Record) -> str | list[Any]:
        """Text, token ids or messages."""
        columns = prompt_columns(self._column)
        filled = [name for name in columns if record.get(name) is not None]
        if len(filled) > 1:
            raise RequestError(None, "the row has prompt and messages; choose by --prompt-column")
        if not filled:
            if empty := [name for name in record.cells if fold(name) in map(fold, columns)]:
                raise RequestError(None, f"the row's {empty[0]} is empty")
            present = ", ".join(record.cells)[:200] or "none"
            raise RequestError(None, f"the row has no {' or '.join(columns)}; its keys: {present}")
        [name] = filled
        is_messages = name.casefold() == "messages"
        match record.structured(name):
            case [{"role": _}, *_] as messages:  # in a CSV, whatever the column is called
                return list(messages)
        match record.structured(name) if is_messages else record.get(name):
            case str(text) if not is_messages:
                return text
            case [int(), *_] | [dict(), *_] as items:
                return list(items)
        wanted = "a list of messages" if is_messages else "text, token ids or messages"
        raise RequestError(name, f"must be {wanted}")


class Texts(Prompts):
    """Reads a table with a text in each row, and adds a column for its embedding."""

    _types = {"embedding": pa.list_(pa.float32()), "prompt_tokens": pa.int64(), **_OUTCOME_TYPES}  # noqa: RUF012

    def request(self, record: Record) -> tuple[str, Json]:
        text = self._prompt(record)
        if not isinstance(text, str) and isinstance(text[0], dict):
            raise RequestError(None, "the row has messages, and only text can be embedded")
        return EMBEDDINGS, {"input": text} | self._model(record)

    def success(self, row: RowInfo, reply: Json) -> Json:
        vector, tokens = reply["data"][0]["embedding"], reply["usage"]["prompt_tokens"]
        result = {"embedding": vector, "prompt_tokens": tokens, "request_id": row.stamp}
        return dict.fromkeys(self._types) | result


def check_task(config: BatchConfig, tasks: Collection[Task]) -> None:
    """Raise unless a model with these `tasks` can do what the job asks for a table's rows."""
    if ("embed" if config.embed else "generate") in tasks:
        return
    if "score" in tasks:
        raise ShoalError(
            f"{config.model} is a reranker, so it can't answer or embed a table's rows. Write them "
            "in OpenAI's Batch format, with the url /v1/rerank, and query and documents in the body"
        )
    if config.embed:
        raise ShoalError(
            f"{config.model} can't embed: a decoder needs sentence-transformers' files, with "
            "last-token pooling. Choose an embedding model, or leave out --embed to generate text"
        )
    raise ShoalError(f"{config.model} has no LM head, so it can't generate text: pass --embed")


def prompt_columns(chosen: str | None) -> tuple[str, ...]:
    return (chosen,) if chosen else ("prompt", "messages")


def is_openai_batch(first_records: Iterable[Record], config: BatchConfig) -> bool:
    """The first row that is plainly of one kind decides."""
    for record in first_records:
        if any(record.get(name) is not None for name in prompt_columns(config.prompt_column)):
            return False
        if record.get("body") and (record.get("custom_id") or record.get("url")):
            return not config.prompt_column
    return False


def with_system(messages: Any, system: Any) -> Any:
    """Unless they bring their own. What isn't a list is for the protocol to refuse."""
    if not system or not isinstance(messages, list):
        return messages
    roles = [each.get("role") for each in messages if isinstance(each, dict)]
    if "system" in roles or "developer" in roles:
        return messages
    return [{"role": "system", "content": system}, *messages]


def _unused(name: str, taken: list[str]) -> str:
    """Some readers of Parquet ignore case."""
    while name in map(str.casefold, taken):
        name = f"shoal_{name}"
    return name
