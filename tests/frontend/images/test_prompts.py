"""Prompts with images: their tokens and pixels beside transformers', and their limits."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile

from shoal import RequestError, SamplingParams
from shoal.errors import ContextLengthError
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.images import loader
from shoal.frontend.images.processors import load_processor
from shoal.frontend.tokenizer import Tokenizer
from tests.frontend.chat.real_templates import real_templates
from tests.frontend.images.helpers import pixels_of, reference_processor, request_of
from tests.pictures import file_of, image_part, noise, user

FAMILIES = ("smolvlm", "qwen", "gemma")
ANSWER = {"role": "assistant", "content": "A fish."}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}
SMALL = [noise(256, 256, seed) for seed in range(3)]  # Qwen keeps this size, as 64 tokens


def as_the_model_takes_them(family, inner, images):
    """transformers' own steps after the resizing."""
    pictures = [Image.fromarray(pixels_of(image)) for image in images]
    options = {"do_image_splitting": False} if family == "smolvlm" else {}
    return inner([pictures], do_resize=False, return_tensors="np", **options)["pixel_values"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("smolvlm", {"size": {"longest_edge": 1024}}),
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen", {"min_pixels": 4096, "max_pixels": 16_384}),
        ("qwen", {"size": {"shortest_edge": 4096, "longest_edge": 16_384}}),
        ("gemma", {"max_soft_tokens": 70}),
    ],
)
def test_tokens_and_pixels_are_those_of_transformers(family, settings, folders, chat_of):
    pictures = [noise(333, 121), noise(3, 3), noise(1, 150)]
    first, second, third = ({"type": "image", "image": each} for each in pictures)

    def conversation(a, b, c):
        system = {"role": "system", "content": "Be brief."}
        return [system, user(a, " What is it? "), ANSWER, user("These\n", "two:", b, c, "\nand?")]

    reference = reference_processor(family, folders[family], **settings)
    expected = reference.apply_chat_template(
        conversation(first, second, third),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="np",
    )
    request = request_of(chat_of(family, mm_processor_kwargs=settings), *conversation(*pictures))
    assert request.prompt == expected["input_ids"][0].tolist()
    covered = [place for image in request.images for place in range(image.start, image.end)]
    assert covered == np.flatnonzero(np.equal(request.prompt, reference.image_token_id)).tolist()
    pixels = as_the_model_takes_them(family, reference.image_processor, request.images)
    np.testing.assert_array_equal(pixels, expected["pixel_values"])


@pytest.mark.parametrize("longest", [64, 100, 200])
@pytest.mark.parametrize("is_split", [True, False])
def test_tiles_are_counted_right_before_decoding(longest, is_split, folders, chat_of, tmp_path):
    shutil.copy(folders["smolvlm"] / "config.json", tmp_path)
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": 64}}
    settings = sizes | {"do_image_splitting": is_split}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = load_processor(tmp_path, chat_of("smolvlm").processor.tokenizer, {})
    for side in range(1, 100, 3):
        for width, height in ((side, 97), (97, side)):
            tiles = processor.tiles(Image.new("RGB", (width, height)))
            assert len(tiles) == processor.layout(height, width).tiles


def test_a_template_may_be_in_a_file_of_its_own_and_want_parts(folders, chat_of, tmp_path):
    shutil.copy(folders["qwen"] / "tokenizer.json", tmp_path)
    shutil.copy(folders["qwen"] / "tokenizer_config.json", tmp_path)
    first = real_templates()["smolvlm"]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": first}))
    assert Tokenizer.load(tmp_path).chat_template() == first

    request = ChatRequest.read([{"role": "user", "content": "Hi"}, ANSWER, user(noise(99, 9), "?")])
    prompt = chat_of("smolvlm", chat_template=first).render(request)
    assert prompt == chat_of("smolvlm").render(request)
    assert "User: Hi" in prompt


def assert_has(request, pictures):
    assert [image.pixels for image in request.images] == [each.tobytes() for each in pictures]
    assert all(request.prompt[image.start : image.end] == [259] * 64 for image in request.images)


def test_a_typed_image_token_stands_for_no_image(chat_of):
    chat, typed = chat_of(), "<|image_pad|>"
    plain = request_of(chat, user(SMALL[0], SMALL[1]))
    request = request_of(chat, user("<|image", "_pad|>", SMALL[0], typed * 2, SMALL[1], typed))
    assert_has(request, SMALL[:2])
    moved = [ours.start - its.start for ours, its in zip(request.images, plain.images, strict=True)]
    assert (moved, len(request.prompt)) == ([1, 3], len(plain.prompt) + 4)
    assert request_of(chat, user(typed)).images == ()


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen", "qwen3_5_think"),
        ("gemma", "gemma4_v10"),
        ("gemma", "gemma4"),
        ("gemma", "google-gemma-4-31B-it"),
        ("smolvlm", "smolvlm"),
    ],
)
def test_a_tools_images_are_shown(family, template, chat_of):
    chat = chat_of(family, chat_template=real_templates()[template])
    pictures = [noise(200, 20, seed) for seed in range(2)]
    result = user("MARK", pictures[0]) | {"role": "tool", "tool_call_id": "a"}
    request = request_of(chat, user("Look."), CALL, result, user(pictures[1]))
    alone = request_of(chat, user(*pictures))
    assert [each.digest for each in request.images] == [each.digest for each in alone.images]
    assert "MARK" in chat.processor.tokenizer.decode(request.prompt)


def test_a_template_that_drops_images_is_refused(chat_of):
    chat = chat_of(chat_template="{% for m in messages %}{{ m.role }}{% endfor %}")
    with pytest.raises(RequestError, match="0 times for their 1 images"):
        request_of(chat, user(SMALL[0]))


def test_a_model_without_a_tower_says_so(chat_of):
    with pytest.raises(RequestError, match=r"message 1 .* this model takes no images"):
        request_of(chat_of(takes_images=False), ANSWER, user("What?", SMALL[0]))
    with pytest.raises(RequestError, match=r"message 0 .* only in a user's message"):
        request_of(chat_of(), user(SMALL[0]) | {"role": "system"}, user("What?"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_or_drops_each_image_whole(side, chat_of):
    chat, message = chat_of(), user("One", SMALL[0], "two", SMALL[1], "end")
    whole = request_of(chat, message)
    for most in range(1, len(whole.prompt) + 2, 3):
        request = request_of(chat, message, truncate_prompt_tokens=most, truncation_side=side)
        length, kept = len(request.prompt), len(request.images)
        assert most - 64 < length <= most
        assert request.prompt == (
            whole.prompt[-length:] if side == "left" else whole.prompt[:length]
        )
        assert request.prompt.count(259) == 64 * kept
        assert_has(request, SMALL[2 - kept : 2] if side == "left" else SMALL[:kept])


@pytest.mark.parametrize("limit", [{"context": 300}, {"max_images": 1}])
def test_old_turns_are_dropped_for_their_images(limit, chat_of):
    chat, params = chat_of(**limit), SamplingParams(max_tokens=75)
    turns = [user(SMALL[0]), ANSWER, user(SMALL[1]), ANSWER, user(SMALL[2])]
    [reply] = chat.open_replies(chat.truncated(ChatRequest.read(turns), params), params)
    assert_has(reply.answer.request, SMALL[2:])


@pytest.fixture
def no_decoding():
    with mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError) as load:
        yield
    load.assert_not_called()


@pytest.fixture(scope="module")
def blanks():
    sizes = {"huge": (8001, 8000), "large": (7000, 7000), "thin": (402, 2), "small": (640, 640)}
    return {name: image_part(file_of(Image.new("1", size))) for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("family", "names", "problem"),
    [
        ("qwen", ["huge"], "message 0 has an image that has over 64,000,000 pixels: it is 8001 by"),
        ("qwen", ["small", "thin"], "one side over 200 times the other.* image 2 of the"),
        ("qwen", ["small"] * 17, "they have 17 images, and max_images is 16"),
        ("gemma", ["large"] * 6, "over 256,000,000 pixels in all"),
        ("qwen", ["large"] * 4, "once resized, their images have over 64,000,000 pixels"),
        ("qwen", ["large"], "maximum context length is 8192 .* its images take 16384"),
    ],
)
def test_limits_are_checked_before_decoding(family, names, problem, chat_of, blanks, no_decoding):
    with pytest.raises(RequestError, match=problem) as refusal:
        request_of(chat_of(family), user(*map(blanks.get, names)))
    assert isinstance(refusal.value, ContextLengthError) == ("context" in problem)


def test_tokens_are_counted_without_decoding(chat_of, blanks, no_decoding):
    assert chat_of().tokenize(ChatRequest.read([user(blanks["large"])])).count(259) == 16384


def test_one_edge_of_qwens_size_leaves_the_other(chat_of, blanks, no_decoding):
    chat = chat_of(mm_processor_kwargs={"size": {"longest_edge": 1 << 20}})
    requests = (ChatRequest.read([user(part)]) for part in (blanks["large"], noise(3, 3)))
    assert [chat.tokenize(request).count(259) for request in requests] == [1024, 64]


def test_resized_images_are_kept_up_to_a_size(chat_of, monkeypatch):
    monkeypatch.setattr(loader, "CACHE_BYTES", 2 * 256 * 256 * 3)
    chat = chat_of()
    a, b, again, _, last, b_again = (
        request_of(chat, user(SMALL[index])).images[0] for index in (0, 1, 0, 2, 0, 1)
    )
    assert a.pixels is again.pixels is last.pixels
    assert b.pixels is not b_again.pixels
    assert a.digest != b.digest == b_again.digest


def test_a_digest_is_of_the_size_too(chat_of):
    wide, tall = (Image.new("RGB", size) for size in ((512, 256), (256, 512)))
    first, second = request_of(chat_of(), user(wide, tall)).images
    assert first.pixels == second.pixels
    assert first.digest != second.digest


def test_a_pillow_image_is_taken_as_its_file_is(chat_of):
    given = request_of(chat_of(), user({"type": "image_pil", "image_pil": SMALL[0]}))
    assert given.images == request_of(chat_of(), user(SMALL[0])).images


def test_text_alone_loads_nothing_for_images():
    check = "assert not {'PIL', 'aiohttp', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, shoal.protocols; {check}"], check=True)
