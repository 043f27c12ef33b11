"""Images and adapters in the scheduler, with a made-up encoder and made-up adapters."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.engine.encoder_cache import EncoderCache
from shoal.engine.lora_slots import NO_LORA, LoraSlots
from shoal.engine.messages import Image, LoraRequest
from tests.engine.test_scheduler import FULL, Simulation, sliding

PLACEHOLDER, IMAGE_TOKENS = 1, 4


@dataclass
class Vision:
    is_bidirectional: bool = False
    image_cost: float = 6
    most_tokens = IMAGE_TOKENS
    has_mrope = False

    def cost(self, height, width):
        return self.image_cost


def adapter(number):
    return LoraRequest(f"adapter {number}", "", str(number)) if number else None


def embeddings(image):
    return [100 * image.pixels[0] + index for index in range(image.end - image.start)]


class Workers(Simulation):
    """Puts what an image or an adapter would in the 'KV', so that a wrong one shows."""

    def __init__(self, *sizes, vision=None, slots=2, **options):
        self.vision = vision or Vision()
        self.encoder, self.loras = EncoderCache(self.vision), LoraSlots(slots)
        super().__init__(*sizes, encoder=self.encoder, loras=self.loras, **options)
        self.kept, self.device, self.encoded = {}, {NO_LORA: ""}, []

    def add(self, parts, max_tokens=1, lora=0, **options):
        """A part is a token, or a picture's letter."""
        prompt, truth, images = [], [], []
        for part in parts:
            if isinstance(part, str):
                start, pixels = len(prompt), part.encode()
                images.append(Image(start, start + IMAGE_TOKENS, pixels, 1, 1, pixels))
            prompt += [PLACEHOLDER] * IMAGE_TOKENS if isinstance(part, str) else [part]
            truth += embeddings(images[-1]) if isinstance(part, str) else [part]
        inputs = {"images": tuple(images), "lora": adapter(lora)}
        sequence = super().add(prompt, max_tokens, **inputs, **options)
        self.truths[sequence.request.id] = [truth[0] + 10 * lora, *truth[1:]]
        return sequence

    def compute(self, plan):
        if encoding := self.encoder.take_plan():
            self.kept = {key: rows for key, rows in self.kept.items() if key in encoding.kept}
            self.kept |= {key: embeddings(image) for key, image in encoding.new.items()}
            self.encoded.append([image.pixels.decode() for image in encoding.new.values()])
        while self.loras.unwritten:
            self.device.update([self.loras.unwritten.popitem()])
        assert len(self.device) <= self.loras.count + 1
        return super().compute(list(map(self.embedded, plan)))

    def embedded(self, chunk):
        tokens, digest = list(chunk.token_ids), self.device[chunk.lora_slot]
        assert digest == self.sequences[chunk.request_id].request.lora_digest
        for key, place, first, count in chunk.images.runs if chunk.images else ():
            tokens[place : place + count] = self.kept[key][first : first + count]
            assert first + count == IMAGE_TOKENS or not self.vision.is_bidirectional
        if not chunk.start:
            tokens[0] += 10 * int(digest or 0)
        return replace(chunk, token_ids=tokens)


arrivals = st.fixed_dictionaries(
    {
        "parts": st.lists(st.sampled_from([0, 1, 1, "a", "b", "c"]), min_size=1, max_size=5),
        "max_tokens": st.integers(0, 6),
        "lora": st.sampled_from([0, 0, 1, 2, 3]),
        "group": st.sampled_from(["", "many"]),
    }
)


@settings(max_examples=300)
@given(
    script=st.lists(arrivals | st.just("step") | st.integers(0, 8), min_size=8, max_size=40),
    page_size=st.integers(1, 5),
    spare_pages=st.integers(0, 20),
    step_tokens=st.integers(1, 20),
    kind=st.sampled_from(["causal", "bidirectional", "recurrent"]),
    window=st.integers(1, 9),
    slots=st.integers(1, 3),
    overlaps=st.booleans(),
)
def test_every_request_gets_its_own_images_and_adapter(
    script, page_size, spare_pages, step_tokens, kind, window, slots, overlaps
):
    vision, sequences = Vision(kind == "bidirectional"), 4
    if vision.is_bidirectional:
        step_tokens = max(step_tokens, IMAGE_TOKENS + sequences)
    groups, state_pages = [FULL, sliding(window)], int(kind == "recurrent")
    pages = sum(each.most_pages(26, page_size, step_tokens) for each in groups) + spare_pages
    sizes = (pages + 2 * state_pages, page_size, sequences, step_tokens, overlaps)
    with pytest.MonkeyPatch.context() as patch:  # so that embeddings are dropped too
        patch.setattr("shoal.engine.encoder_cache._LEAST_CACHED_TOKENS", 0)
        workers = Workers(
            *sizes, vision=vision, slots=slots, groups=groups, state_pages=state_pages
        )
    aborted = set()
    for event in script:
        if event == "step":
            workers.step()
        elif isinstance(event, dict):
            workers.add(**event)
        elif str(event) in workers.scheduler.sequences:
            workers.scheduler.remove(str(event))
            aborted.add(str(event))
    workers.drain()
    assert workers.finished == workers.sequences.keys() - aborted
    assert not workers.loras.wanted


def test_a_picture_shares_pages_with_itself_and_never_with_another():
    workers, cached = Workers(64, 2), []
    for parts in ([0, 0, "a", 0], [0, 0, "a", 1], [0, 0, "b", 0], [0, 0, 1, 1, 1, 1, 0]):
        sequence = workers.add(parts)
        workers.drain()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 6, 2, 2]
    assert workers.encoded == [["a"], ["b"]]


def test_a_picture_after_other_words_is_not_encoded_again_unless_the_salt_differs():
    workers = Workers(64, 2)
    for first, salt in ((0, ""), (1, ""), (1, "another")):
        workers.add([first, "a", 0], salt=salt)
        workers.drain()
    assert workers.encoded == [["a"], ["a"]]


@pytest.mark.parametrize(
    ("cost", "steps"), [(100, ["a", "b", "c"]), (7, ["ab", "c"]), (0, ["abc"])]
)
def test_the_encoder_takes_from_the_steps_budget(cost, steps):
    workers = Workers(64, 2, 8, 13, vision=Vision(image_cost=cost))
    workers.add(["a", "b", "c", 0])
    workers.drain()
    assert list(map("".join, workers.encoded)) == steps


def test_adapters_never_share_pages():
    workers, cached = Workers(64, 2), []
    for lora in (0, 1, 2, 1, 0):
        sequence = workers.add([0] * 5, lora=lora)
        workers.drain()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 0, 4, 4]


def test_the_least_recently_used_adapter_leaves_the_device():
    workers = Workers(64, 2)
    for lora in (1, 2, 1, 3):
        workers.add([0], lora=lora)
        workers.drain()
    assert list(workers.loras.slot_of) == ["1", "3"]


def test_an_adapter_waits_only_so_long_for_a_slot_and_holds_no_plain_request_up():
    workers = Workers(256, 2, slots=1)
    workers.add([0], 5, lora=1)
    workers.step()
    waiting, plain = workers.add([0], lora=2), workers.add([1])
    for steps in range(6):  # the adapter that has the slot never goes unwanted
        workers.add([0], 5, lora=1)
        workers.step()
        assert plain.request.id in workers.finished
        assert (waiting.request.id in workers.finished) == (steps >= 4)
