"""Which layers each stage of a pipeline has."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shoal.config import EngineConfig
from shoal.errors import ShoalError
from shoal.models.decoder import Decoder

# Of a step's tokens, those that the LM head is taken to run on: a decode does, a prompt's don't.
_SAMPLED_SHARE = 0.5


def stage_layers(config: EngineConfig, whole: Decoder) -> list[range]:
    """As `pp_layers` says, or else so that the work is even. The first also has the LM head."""
    count, sources = len(whole.blocks), _sources(whole)
    cuts = [cut for cut in range(1, count) if min(sources[cut:]) >= cut]
    if not config.pp_layers:
        if len(cuts) < config.pp - 1:
            raise ShoalError(
                f"pp is {config.pp}, but this model can have at most {len(cuts) + 1} "
                f"stage{'s' * bool(cuts)}, since some layers use an earlier layer's cache"
            )
        return _even_split(_work(whole), cuts, config.pp)
    bounds = [0, *accumulate(config.pp_layers)]
    for cut in set(bounds[1:-1]) - set(cuts):
        reader = next(layer for layer in range(cut, count) if sources[layer] < cut)
        raise ShoalError(
            f"pp_layers begins a stage at layer {cut}, but layer {reader} uses the cache of layer "
            f"{sources[reader]}; a stage may begin at {', '.join(map(str, [0, *cuts]))}"
        )
    return [range(*pair) for pair in pairwise(bounds)]


def _sources(whole: Decoder) -> list[int]:
    """For each layer, the one whose keys and values, or whose indexer's selection, it reads."""
    shared = whole.config.indexer.shared_layers if whole.config.indexer else frozenset()
    sources = list[int]()
    for number, block in enumerate(whole.blocks):
        own = getattr(block.token_mixer, "index", number)
        sources.append(sources[-1] if number in shared else own)
    return sources


def _work(whole: Decoder) -> list[float]:
    """The weights that a token meets in each layer."""
    config, work = whole.config, list[float]()
    for number, weights in enumerate(whole.block_weights):
        # One that is longer than the vocabulary is a table, of which a token takes a few rows.
        most = max(config.vocab_size, 16 * config.hidden_size)
        work.append(sum(w.count * w.outputs * w.inputs for w in weights if w.outputs <= most))
        if (experts := config.experts) and number in experts.layers:
            each = len(experts.projections) * experts.width
            idle = experts.count - experts.routing.chosen
            work[-1] -= idle * each * (experts.latent_width or config.hidden_size)
    work[0] += _SAMPLED_SHARE * config.vocab_size * config.hidden_size * (not config.encoder)
    return work


def _even_split(work: Sequence[float], cuts: Sequence[int], stages: int) -> list[range]:
    """The one with the least sum of its stages' squared work."""
    before, ends = [0, *accumulate(work)], [*cuts, len(work)]
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}  # by the end of the stages so far
    for _ in range(stages):
        best = {
            end: min(
                (cost + (before[end] - before[start]) ** 2, [*bounds, end])
                for start, (cost, bounds) in best.items()
                if start < end
            )
            for end in ends
            if end > min(best)
        }
    return [range(*pair) for pair in pairwise(best[len(work)][1])]
