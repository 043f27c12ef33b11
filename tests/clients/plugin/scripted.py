"""A plug-in that makes a real server's random Llama say what a test has written for it.

It only raises one logit in each step, so grammars, stops and the cache all work as ever.
"""

import json
import os
from pathlib import Path

from tokenizers import Tokenizer

from shoal.engine.sampling.grammar_masks import GrammarMasks
from shoal.models.families.llama import FAMILIES

FAMILY = FAMILIES["llama"]

_FOLDER, _END = Path(os.environ["SCRIPTED_MODEL"]), 2
_tokenizer = Tokenizer.from_file(str(_FOLDER / "tokenizer.json"))
_answers, _apply = {}, GrammarMasks.apply


def _answer(request):
    """The script's last line whose cue is in the prompt."""
    if request.id not in _answers:
        prompt = _tokenizer.decode(request.prompt, skip_special_tokens=False)
        script = json.loads((_FOLDER / "script.json").read_text())
        *_, text = (text for cue, text in script if cue in prompt)
        _answers[request.id] = [*_tokenizer.encode(text).ids, _END]
    return _answers[request.id]


def _apply_with_script(self, logits, sequences):
    for row, sequence in enumerate(sequences):
        said = len(sequence.tokens) - len(sequence.request.prompt)
        for token in _answer(sequence.request)[said : said + 1]:
            logits[row, token] += 1000
    return _apply(self, logits, sequences)


GrammarMasks.apply = _apply_with_script
