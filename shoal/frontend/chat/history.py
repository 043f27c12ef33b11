"""Rewrites a conversation into one that its chat template shows whole.

No rewrite of a message depends on those after its turn, so a longer conversation keeps its prefix.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby, zip_longest

from shoal.frontend.chat.markup import ToolCallFormat
from shoal.frontend.chat.request import Message
from shoal.frontend.chat.template_probe import TemplateProbe
from shoal.frontend.images.parts import has_images, marker, split_content, with_images_as


def fit_history(
    messages: Sequence[Message], template: TemplateProbe, calls: ToolCallFormat
) -> list[Message]:
    """A probe is rendered only when a conversation needs its result."""
    fitted = list(_with_system_in_place(messages, template))
    fitted = list(_with_whole_replies(fitted, template))
    if any(_makes_calls(message) or message["role"] == "tool" for message in fitted):
        if calls.sorts_results:
            fitted = list(_with_results_in_order(fitted))
        if calls.call_id:
            fitted = list(_with_numbered_ids(fitted, calls.call_id))
        if template.shows_a_call and not template.shows_parallel_calls:
            fitted = list(_with_one_call_each(fitted))
        fitted = list(_with_calls_shown(fitted, template, calls))
        fitted = list(_with_result_images_shown(fitted, template))
        fitted = list(_with_results_shown(fitted, template))
    runs = [list(run) for _, run in groupby(fitted, lambda message: message["role"])]
    is_repeated = any(len(run) > 1 and run[0]["role"] in ("user", "assistant") for run in runs)
    if not is_repeated or template.shows_repeated_roles:
        return fitted
    return [each for run in runs for each in (run if run[0]["role"] == "tool" else [_merged(run)])]


def _merged(messages: Sequence[Message]) -> Message:
    """One message, in the role of the first."""
    merged = dict(messages[0])
    for key in ("content", "reasoning", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _absorbing(messages: Iterable[Message], role: str, into: Sequence[str]) -> Iterator[Message]:
    """Adds each message of `role` to the one before it, if that has one of the roles `into`."""
    run: list[Message] = []
    for message in messages:
        if run and not (message["role"] == role and run[0]["role"] in into):
            yield _merged(run)
            run = []
        run.append(message)
    yield _merged(run)


def _with_system_in_place(
    messages: Sequence[Message], template: TemplateProbe
) -> Iterator[Message]:
    """A system message that the template would drop, move or refuse joins its neighbour."""
    roles = [message["role"] for message in messages]
    leading = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
    head, rest = list(messages[:leading]), messages[leading:]
    if leading > 1 and not template.shows_second_system:
        head = [_merged(head)]
    if "system" in roles[leading:] and not template.shows_later_system:
        joined = _absorbing(rest, "system", into=("user", "tool", "system"))
        rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in joined]
    if head and not template.shows_system:
        head = [{**_merged(head), "role": "user"}]
        if rest and rest[0]["role"] == "user":
            head, rest = [_merged([*head, rest[0]])], rest[1:]
    yield from (*head, *rest)


def _with_whole_replies(messages: Sequence[Message], template: TemplateProbe) -> Iterator[Message]:
    """Templates expect a reply to have a question before it, and its results right after it."""
    turns: list[list[Message]] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if turns and turns[-1][0]["role"] == "assistant" and _makes_calls(turns[-1][0]):
                turns[-1].append(message)
                continue
            is_empty = not message["content"] and not _makes_calls(message)
            if is_empty and index + 1 < len(messages) and not template.takes_empty_answer:
                continue
            is_first = not turns or turns[-1][0]["role"] == "system"
            if is_first and not template.takes_answer_first:
                turns.append([{"role": "user", "content": "…"}])
        turns.append([message])
    return map(_merged, turns)


def _with_results_in_order(messages: Iterable[Message]) -> Iterator[Message]:
    """In that of their calls. One that answers no call comes last."""
    places: dict[str, int] = {}

    def place(result: Message) -> int:
        return places.get(str(result.get("tool_call_id")), len(places))

    for role, run in groupby(messages, lambda message: message["role"]):
        for message in sorted(run, key=place) if role == "tool" else run:
            if _makes_calls(message):
                places = {str(call["id"]): n for n, call in enumerate(message["tool_calls"])}
            yield message


def _with_numbered_ids(messages: Iterable[Message], pattern: str) -> Iterator[Message]:
    """Numbers the calls in order, so that the prompt doesn't depend on random ids."""
    ids, numbers = dict[str, str](), count()

    def renumbered(old: object, name: str) -> str:
        ids[str(old)] = pattern.format(name=name, number=next(numbers))
        return ids[str(old)]

    for message in map(dict, messages):
        if _makes_calls(message):
            calls = message["tool_calls"]
            ours = [renumbered(call["id"], call["function"]["name"]) for call in calls]
            message["tool_calls"] = [c | {"id": new} for c, new in zip(calls, ours, strict=True)]
        if message["role"] == "tool":
            old = message.get("tool_call_id")
            message["tool_call_id"] = ids.get(str(old)) or renumbered(old, "unknown")
        yield message


def _with_one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each of several calls gets a message of its own, with its result right after it."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while index < len(messages) and messages[index]["role"] == "tool":
            results.setdefault(str(messages[index].get("tool_call_id")), []).append(messages[index])
            index += 1
        for call in calls:
            yield {**message, "tool_calls": [call]}
            yield from results.pop(call["id"], ())
            message = {"role": message["role"], "content": ""}
        yield from (result for unmatched in results.values() for result in unmatched)


def _with_calls_shown(
    messages: Sequence[Message], template: TemplateProbe, form: ToolCallFormat
) -> Iterator[Message]:
    for message, after in zip_longest(map(dict, messages), messages[1:]):
        is_interrupted = _makes_calls(message) and after and after["role"] == "user"
        is_refused = is_interrupted and not template.takes_call_without_result
        if _makes_calls(message) and (is_refused or not template.shows_a_call):
            calls = form.write(call["function"] for call in message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, (message["content"], calls)))
        elif _makes_calls(message):
            reasoning, text = message.get("reasoning_content"), message["content"]
            is_one_or_other = text and reasoning and not template.takes_text_with_reasoning
            if is_one_or_other or (text and template.puts_text_after_results):
                reasoning, message["content"] = "\n\n".join(filter(None, (reasoning, text))), ""
            if reasoning:
                message |= dict.fromkeys(("reasoning", template.reasoning_key), reasoning)
        yield message


def _with_result_images_shown(
    messages: Sequence[Message], template: TemplateProbe
) -> Iterator[Message]:
    """If the template would drop a result's images, a user's message brings them after it."""
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        images: list[str] = []
        for message in run:
            is_moved = is_result and has_images(message["content"]) and template.shows_results
            if is_moved and not template.shows_result_images:
                pieces = split_content(message["content"])
                images += (marker(piece) for piece in pieces if isinstance(piece, int))
                message = {**message, "content": with_images_as("[image]", message["content"])}
            yield message
        if images:
            yield {"role": "user", "content": "".join(images)}


def _with_results_shown(messages: Sequence[Message], template: TemplateProbe) -> Iterator[Message]:
    if template.shows_results:
        is_shown = template.shows_user_after_result
        yield from messages if is_shown else _absorbing(messages, "user", into=("tool",))
        return
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def _makes_calls(message: Message) -> bool:
    return "tool_calls" in message
