from shoal import SamplingParams
from shoal.engine.messages import Limits
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.tokenizer import Tokenizer


def frontend_of(folder):
    return InputProcessor(folder, Tokenizer.load(folder), Limits(50_000, 4000))


def matcher_for(chat, request, **settings):
    [reply] = chat.open_replies(request, SamplingParams(**settings))
    compiled = chat.processor.compiler.compile(reply.answer.request.grammar)

    def accepts(text, *, by_character=False):
        matcher, encode = compiled.deep_copy(), chat.processor.tokenizer.encode
        tokens = [token for part in (text if by_character else [text]) for token in encode(part)]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return accepts


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}
