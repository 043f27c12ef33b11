"""Images through each way in, to a small random SmolVLM: HTTP, the page and batch jobs."""

import base64
import csv
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pyarrow as pa
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image
from playwright.sync_api import expect
from pyarrow import parquet

from shoal import LLM, SamplingParams, ShoalError
from shoal.batch import replica, replica_pool
from shoal.router.http import request_threads
from tests.batch.harness import Bench, request
from tests.cluster.helpers import eventually
from tests.in_process import in_process_cluster
from tests.pictures import data_url, file_of, image_part, noise, reply, user, web_server
from tests.router.http import test_page
from tests.router.http.test_page import ask, browser
from tests.tiny import SIZES, edit_json

__all__ = ["browser"]

PICTURE, OTHER = noise(50, 30), noise(50, 30, seed=1)
QUESTION = "What is it?"
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def model(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(folders["smolvlm"] / name, folder / name)
    tower = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "image_size": 16}
    config = hf.Idefics3Config(
        text_config=SIZES | {"model_type": "llama", "vocab_size": 49_280, "pad_token_id": 2},
        vision_config=tower | {"num_hidden_layers": 1, "num_attention_heads": 2},
        image_token_id=49_190,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    built = hf.Idefics3ForConditionalGeneration(config)
    for tensor in built.state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(std=0.2)
    built.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    hf.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    """`LLM.chat`'s answers about the two pictures."""
    parts = [{"type": "image_pil", "image_pil": each} for each in (PICTURE, OTHER)]
    with LLM(model, threads=1) as llm:
        results = llm.chat([[user(part, QUESTION)] for part in parts], SamplingParams(**GREEDY))
    assert results[0].text != results[1].text
    return results


@pytest.fixture(scope="module")
def web():
    with web_server() as server:
        server.pages["/a.png"] = reply(file_of(PICTURE))
        yield server


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def cluster(model, web, log):
    models = [
        {"model": str(model), "served_model_name": "sees"},
        {"model": str(model), "served_model_name": "text", "max_images": 0},
    ]
    options = {"allowed_media_domains": web.host, "request_log": str(log), "log_prompts": True}
    with in_process_cluster() as cluster:
        cluster.start(1, models=models, **options)
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with openai.OpenAI(
        base_url=f"{cluster.http.base_url}/v1", api_key="-", max_retries=0
    ) as client:
        yield client


def chat(client, *parts, model="sees", **options):
    messages = [user(*parts, QUESTION)]
    return client.chat.completions.create(model=model, messages=messages, **GREEDY | options)


def test_chat_completions(client, cluster, web, expected):
    for part, result in (
        (PICTURE, expected[0]),
        ({"type": "image_url", "image_url": data_url(OTHER)}, expected[1]),
        (
            {"type": "image_url", "image_url": {"url": f"{web.url}/a.png", "detail": "low"}},
            expected[0],
        ),
    ):
        completion = chat(client, part)
        assert completion.choices[0].message.content == result.text
        assert completion.usage.prompt_tokens == len(result.prompt_token_ids)
        counted = cluster.http.post("/tokenize", json={"messages": [user(part, QUESTION)]})
        assert counted.json()["tokens"] == result.prompt_token_ids
    with pytest.raises(openai.BadRequestError, match="this model takes no images"):
        chat(client, PICTURE, model="text")
    assert [each.takes_images for each in client.models.list()] == [True, False]


def test_responses_recall_their_images(client, cluster, expected):
    image = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
    asked = [user(image, {"type": "input_text", "text": QUESTION})]
    settings = {"model": "sees", "temperature": 0, "max_output_tokens": 6}
    first = client.responses.create(input=asked, **settings)
    assert first.output_text == expected[0].text
    images = cluster.replicas[0]._last_request.images
    client.responses.create(input="And?", previous_response_id=first.id, **settings)
    assert cluster.replicas[0]._last_request.images == images != ()
    with pytest.raises(openai.BadRequestError, match=r"input: message 0 .* file_id"):
        client.responses.create(input=[user({"type": "input_image", "file_id": "f"})], **settings)


def test_anthropic_messages(cluster, web, expected):
    data = base64.b64encode(file_of(PICTURE)).decode()
    inline = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    }
    linked = {"type": "image", "source": {"type": "url", "url": f"{web.url}/a.png"}}
    settings = {"model": "sees", "max_tokens": 6, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=str(cluster.http.base_url), api_key="-") as claude:
        for image in (inline, linked):
            messages = [user(image, QUESTION)]
            assert (
                claude.messages.create(messages=messages, **settings).content[0].text
                == expected[0].text
            )
            counted = claude.messages.count_tokens(model="sees", messages=messages)
            assert counted.input_tokens == len(expected[0].prompt_token_ids)
        digests = [image.digest for image in cluster.replicas[0]._last_request.images]

        call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [inline]}
        turns = [user("Read it."), {"role": "assistant", "content": [call]}, user(result)]
        claude.messages.create(messages=turns, **settings)
        assert [image.digest for image in cluster.replicas[0]._last_request.images] == digests


def test_large_images_are_taken_and_not_logged(client, cluster, log, expected):
    padded = file_of(PICTURE).ljust(13 << 20, b"\0")
    completion = chat(client, padded)
    assert completion.choices[0].message.content == expected[0].text
    line = eventually(
        lambda: [each for each in log.read_text().splitlines() if completion.id in each]
    )
    assert QUESTION in line[0]
    assert len(line[0]) < 2000
    refusal = cluster.http.post("/v1/chat/completions", content=bytes((32 << 20) + 1))
    assert (refusal.status_code, "over 32 MiB" in refusal.text) == (413, True)


def test_slow_hosts_hold_up_no_other_request(client, cluster, web, expected, monkeypatch):
    """More of them than asyncio has threads."""
    released, count = threading.Event(), 40
    web.pages["/slow"] = lambda handler: released.wait(30) and web.pages["/a.png"](handler)
    pool = cluster.gateways[0].api._threads._fetching
    monkeypatch.setattr(pool, "_room", count)
    web.requests.clear()
    with ThreadPoolExecutor(count) as threads:
        slow = [threads.submit(chat, client, image_part(f"{web.url}/slow")) for _ in range(count)]
        try:
            eventually(
                lambda: not pool._room and len(web.requests) == request_threads._FETCHING_THREADS
            )
            assert chat(client, OTHER).choices[0].message.content == expected[1].text
            assert chat(client).choices
            with pytest.raises(openai.RateLimitError, match="images to fetch"):
                chat(client, image_part(f"{web.url}/a.png"))
        finally:
            released.set()
    assert {each.result().choices[0].message.content for each in slow} == {expected[0].text}


GIVE_FILE = """([kind, text]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
    files.items.add(new File([bytes], "a.png", {type: "image/png"}));
    const event = kind === "paste"
        ? new ClipboardEvent(kind, {clipboardData: files, bubbles: true})
        : new DragEvent(kind, {dataTransfer: files, bubbles: true});
    document.getElementById("prompt").dispatchEvent(event);
}"""


@test_page.pytestmark
def test_the_page_attaches_images(browser, cluster, expected):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.goto(str(cluster.http.base_url))
    button, waiting = (
        page.get_by_role("button", name="Attach images"),
        page.locator("#attachments img"),
    )

    def choose(name, content):
        with page.expect_file_chooser() as chooser:
            button.click()
        chooser.value.set_files({"name": name, "mimeType": "image/jpeg", "buffer": content})

    choose("notes.jpg", b"text")
    expect(page.get_by_role("alert")).to_contain_text("notes.jpg isn't an image")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    choose("photo.jpg", file_of(noise(4096, 1024), "JPEG", exif=exif))
    expect(waiting).to_have_js_property("naturalWidth", 512)
    expect(waiting).to_have_js_property("naturalHeight", 2048)
    for count, (kind, picture) in enumerate({"paste": OTHER, "drop": PICTURE}.items(), 2):
        page.evaluate(GIVE_FILE, [kind, base64.b64encode(file_of(picture)).decode()])
        expect(waiting).to_have_count(count)
    for _ in range(2):
        page.get_by_label("Remove this image").first.click()

    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("6")
    ask(page, QUESTION)
    expect(page.locator(".timings")).to_contain_text("cut at the limit")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.evaluate("JSON.parse(sessionStorage['shoal-chat'])[0].text") == expected[0].text
    expect(waiting).to_have_count(0)
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 50)
    expect(button).to_be_visible()
    page.get_by_label("Model").select_option("text")
    expect(button).to_be_hidden()
    page.close()
    assert problems == []


def test_a_bad_image_fails_only_its_row(model, web, expected, tmp_path):
    parts = [image_part(f"{web.url}/a.png"), image_part(b"text"), OTHER]
    rows = [{"messages": [user(part, QUESTION)]} for part in parts]
    bench = Bench(model, tmp_path)
    bench.write(request(str(i), "chat/completions", **row) for i, row in enumerate(rows))
    bench.run(allowed_media_domains=f"{web.host},images.example", **GREEDY)
    first, bad, last = bench.read()
    texts = [row["response"]["body"]["choices"][0]["message"]["content"] for row in (first, last)]
    assert texts == [result.text for result in expected]
    assert (bad["error"]["code"], "isn't a JPEG" in bad["error"]["message"]) == (
        "invalid_request",
        True,
    )

    cells = pa.array([row["messages"] for row in rows])
    parquet.write_table(pa.table({"messages": cells}), tmp_path / "in.parquet")
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(row["messages"])] for row in rows)])
    for name in ("in.parquet", "in.csv"):
        bench.run(name, overwrite=True, **GREEDY)
        assert [row["answer"] for row in bench.read()] == [None, None, expected[1].text]
        assert "allowed_media_domains" in bench.read()[0]["error"]
    with pytest.raises(ShoalError, match="is not a host"):
        bench.run(allowed_media_domains="*")


@pytest.mark.parametrize(
    ("module", "limit"), [(replica, "MAX_PIXEL_BYTES"), (replica_pool, "_MOST_HELD_BYTES")]
)
def test_a_job_holds_only_so_many_images(module, limit, model, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, 1)
    bench, held = Bench(model, tmp_path), set()
    bench.before_step = lambda engine: held.add(engine.stats().running + engine.stats().waiting)
    bench.write([{"messages": [user(PICTURE, QUESTION)]}] * 4)
    bench.run(**GREEDY)
    assert [row["answer"] for row in bench.read()] == [expected[0].text] * 4
    assert max(held) == 1


def test_a_job_is_another_only_if_its_images_are(model, tmp_path):
    bench = Bench(model := shutil.copytree(model, tmp_path / "model"), tmp_path)
    bench.write([{"messages": [user(PICTURE, QUESTION)]}])
    bench.run(**GREEDY)
    assert bench.run(max_images=32, allowed_media_domains="a.example", **GREEDY).resumed == 1
    for options in ({"max_images": 0}, {"mm_processor_kwargs": {"do_image_splitting": False}}):
        with pytest.raises(ShoalError, match="other parameters"):
            bench.run(**options, **GREEDY)
    edit_json(model / "preprocessor_config.json", image_mean=0.4)
    with pytest.raises(ShoalError, match="other parameters"):
        bench.run(**GREEDY)
