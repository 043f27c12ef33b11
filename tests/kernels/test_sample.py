import pytest
import torch
import transformers

from shoal.kernels import SamplingRow
from tests.kernels.conftest import interpreted

SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.6, 5, 1.0, 0.0),
    (1.3, 0, 0.8, 0.0),
    (1.0, 0, 1.0, 0.1),
    (2.0, 40, 0.7, 0.0),
    (0.9, 30, 0.95, 0.05),
    (1.0, 10**6, 0.3, 0.0),
]


def draws(kernels, logits, settings, uniforms):
    rows = [SamplingRow(*settings, uniform) for uniform in uniforms]
    return kernels.sample(logits.repeat(len(rows), 1), rows)


def probabilities_in_transformers(logits, temperature, top_k, top_p, min_p):
    scores = logits[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(dim=0)


@pytest.mark.parametrize("settings", SETTINGS)
def test_reference_samples_the_distribution_of_transformers(reference, settings):
    logits, count = torch.randn(203) * 2, 2000
    tokens = draws(reference, logits, settings, [(i + 0.5) / count for i in range(count)])
    expected = probabilities_in_transformers(logits, *settings)
    # Evenly spaced draws hit each token in proportion, give or take one.
    assert (tokens.bincount(minlength=203) - expected * count).abs().max() <= 1
    assert expected[tokens].min() > 0


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("size", [3, 1001])
def test_same_tokens_as_the_reference(kernels, reference, settings, size):
    logits, uniforms = torch.randn(size) * 3, torch.rand(100).tolist()
    if kernels.name.startswith("triton"):  # its interpreter is slow
        uniforms = uniforms[:8]
    expected = draws(reference, logits, settings, uniforms)
    assert torch.equal(draws(kernels, logits, settings, uniforms), expected)


@pytest.mark.parametrize(
    "settings",
    [(0, 0, 1, 0), (1e-5, 0, 1, 0), (1, 1, 1, 0), (1, 0, 1e-300, 0), (1, 0, 0, 0), (1, 0, 1, 1)],
)
def test_extreme_settings_leave_the_likeliest_token(kernels, reference, settings):
    logits = torch.randn(77)
    for each in (kernels, reference):
        assert set(draws(each, logits, settings, [0, 0.5, 1 - 2**-53]).tolist()) == {
            int(logits.argmax())
        }


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[5], (0, 0, 1, 0)])
def test_a_vocabulary_of_several_blocks(kernels, reference, settings):
    logits, uniforms = torch.randn(20_011) * 2, [0.05, 0.5, 0.97]
    expected = draws(reference, logits, settings, uniforms)
    assert torch.equal(draws(kernels, logits, settings, uniforms), expected)


@pytest.mark.parametrize("settings", SETTINGS[1:6])
def test_triton_with_few_peaks_and_candidates_of_many_turns(reference, monkeypatch, settings):
    kernels, logits, uniforms = interpreted(), torch.randn(601), [0.05, 0.5, 0.97]
    logits[:100] += 2  # as in a real vocabulary, where the common tokens come first
    for name, value in {"_BLOCK": 128, "_PEAKS": 32, "_SEARCHED": 256}.items():
        monkeypatch.setattr(f"shoal.kernels.triton.sample.{name}", value)
    expected = draws(reference, logits, settings, uniforms)
    assert torch.equal(draws(kernels, logits, settings, uniforms), expected)


@pytest.mark.parametrize(("width", "count"), [(1, 1), (6, 6), (4099, 20)])
def test_top_k_breaks_ties_by_id(kernels, width, count):
    logits = (torch.randn(2, width) * 3).round()
    logits[1, ::2] = -torch.inf
    values, ids = kernels.top_k(logits, count)
    expected = logits.sort(descending=True, stable=True)
    assert torch.equal(values, expected.values[:, :count])
    assert torch.equal(ids, expected.indices[:, :count].int())


def test_penalise(kernels, reference):
    ours, tallies = torch.randn(4, 1500), torch.randint(6, (3, 1500), dtype=torch.int32)
    theirs, untouched = ours.clone(), ours[1:3].clone()
    places = torch.tensor([[3, 0], [0, 2]], dtype=torch.int32)
    penalties = torch.tensor([[1.3, 0.5, -1], [0.8, 0, 2]])
    kernels.penalise(ours, tallies, places, penalties)
    reference.penalise(theirs, tallies, places, penalties)
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(ours[1:3], untouched)


def test_ties_and_masked_tokens(kernels, reference):
    logits = torch.tensor([-torch.inf, 2, 0, 2, 2, -torch.inf])
    for each in (kernels, reference):
        assert draws(each, logits, (0, 0, 1, 0), [0.9]).tolist() == [1]
        assert draws(each, logits, (1, 2, 1, 0), [0.1, 0.5, 0.9]).tolist() == [1, 3, 4]
        assert draws(each, logits, (1, 0, 1, 0), [0, 1 - 2**-53]).tolist() == [1, 4]


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_not_finite_are_flagged(kernels, reference, temperature):
    logits = torch.zeros(4, 37)
    logits[0, 20], logits[1, 36], logits[2], logits[3, 9] = torch.nan, torch.inf, -torch.inf, 99
    settings = [SamplingRow(temperature, 0, 1, 0, 0.5)] * 4
    for each in (kernels, reference):
        assert each.sample(logits, settings).tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize("first", [0, 255, 256, 700, 1000])
def test_greedy_takes_the_first_of_the_likeliest_in_a_long_row(kernels, first):
    logits = torch.randn(1001)
    logits[first::300] = 9
    assert draws(kernels, logits, (0, 0, 1, 0), [0]).tolist() == [first]
