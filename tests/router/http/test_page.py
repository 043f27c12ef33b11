"""The page, in a real browser."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.helpers import eventually

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)

pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser, http):
    """It must ask nothing of any other host, and no script of its may fail."""
    page, problems, base = browser.new_page(), [], str(http.base_url)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(base) or problems.append(request))
    page.goto(base)
    for key in ("guess", "sesame"):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        if key == "guess":
            expect(page.get_by_text("That key was refused.")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("1 replica ready")
    yield page
    page.close()
    assert problems == []


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_shows_markup_as_text_and_remembers(page, actor):
    actor.recite(f"<think>{MARKUP}</think>{MARKUP}")
    actor.slow_down(0.005)
    ask(page, MARKUP)
    expect(page.locator(".timings")).to_contain_text(re.compile(r"first token.*tokens/s.*cached"))
    for part in (".user", "details .markdown", ".assistant .text"):
        expect(page.locator(part)).to_have_text(MARKUP)
    assert (page.locator("#messages img, #messages script").count(), page.title()) == (0, "Shoal")

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    ask(page, "And?")
    expect(page.locator(".assistant .text")).to_have_text([MARKUP] * 2)
    assert actor.last_prompt.count(MARKUP) == 2


MARKDOWN = """\
# Fish

- **cod**
- [eel](https://example.org/eel)

| Name | Fins |
|---|--:|
| cod | 7 |

```html
<script>document.title=1</script>
```

[a](javascript:document.title=1) ![b](https://example.org/b.png)
<a onclick="document.title=1">c</a>
[d](https://example.org "\\" onmouseover=\\"document.title=1")

```"><img src=x onerror="document.title=1">
```
"""


def test_markdown_is_rendered_and_runs_nothing(page, actor):
    actor.recite(f"<think>Hm.</think>{MARKDOWN}")
    actor.slow_down(0.005)
    ask(page, "Fish?")
    answer = page.locator(".assistant:not(.writing) .text")
    expect(answer.locator("h1, li strong, th, td")).to_have_text(
        ["Fish", "cod", "Name", "Fins", "cod", "7"]
    )
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    links = answer.locator("a").evaluate_all("links => links.map((link) => link.protocol)")
    assert set(links) == {"https:"}
    active = answer.locator("img, script, [onclick], [onerror], [onmouseover]")
    assert (active.count(), page.title()) == (0, "Shoal")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    answer.get_by_role("button", name="Copy").first.click()
    expect(answer.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "<script>document.title=1</script>\n"

    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_a_reload_keeps_the_chat_until_a_new_one_begins(page, actor):
    actor.recite("<think>Hm.</think>*Cod*" + " fish" * 1500)
    actor.slow_down(0.02)
    ask(page, "Which?")
    expect(page.locator(".text em")).to_have_text("Cod")
    page.reload()
    expect(page.locator(".user, details p, .text em")).to_have_text(["Which?", "Hm.", "Cod"])

    actor.recite("Eel.")
    ask(page, "And?")
    expect(page.locator(".assistant:not(.writing) .text").nth(1)).to_have_text("Eel.")
    assert "Which?<|im_end|>\n<|im_start|>assistant\n*Cod*" in actor.last_prompt
    page.reload()
    expect(page.locator(".user")).to_have_text(["Which?", "And?"])
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.get_by_role("status")).to_have_text("1 replica ready")
    assert page.locator(".message").count() == 0


def test_the_cluster_is_live_and_stop_frees_it(page, actor):
    actor.recite("fish " * 1500)
    actor.slow_down(0.03)
    ask(page, "Go on.")
    replica = page.locator(".replica")
    expect(replica).to_contain_text(re.compile(rf"1 running.*rank 0 pid {os.getpid()}.*KV [1-9]"))
    expect(page.locator("#throughput b")).to_have_text(re.compile(r"^[1-9]"))
    expect(page.locator("#inter-token b")).to_have_text(re.compile(r"\d ms"))
    page.get_by_role("button", name="Stop").click()
    expect(replica).to_contain_text(re.compile("0 running.*KV 0 "))
    expect(page.locator(".timings")).to_contain_text("stopped")


def test_another_model_with_its_heat_map_and_an_error(page):
    expect(page.locator("#experts")).to_be_hidden()
    page.get_by_label("Model").select_option("moe")
    ask(page, "Hello " * 300)
    expect(page.locator(".assistant .error")).to_contain_text("maximum context length is 256")
    expect(page.get_by_label("Message")).to_have_value("Hello " * 300)

    page.get_by_label("Message").fill("Hello")
    page.get_by_label("Max tokens").fill("20")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".timings").last).to_contain_text("20 tokens")
    expect(page.locator("#expert-note")).to_have_text("2 layers down, 5 experts across")
    shades = """() => {
        const canvas = document.getElementById("heat-map");
        const row = canvas.getContext("2d").getImageData(0, 5, canvas.width, 1).data;
        const opacity = (tenths) => row[4 * Math.floor(canvas.width * tenths / 10) + 3];
        return new Set([1, 3, 5, 7, 9].map(opacity)).size;
    }"""
    eventually(lambda: page.evaluate(shades) > 2, 10)
    page.locator("#heat-map").hover(position={"x": 5, "y": 5})
    expect(page.locator("#expert-detail")).to_contain_text("Layer 0, expert 0: ")
