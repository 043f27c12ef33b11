import { call, events } from "./api.js";
import { byId, count, duration, element } from "./dom.js";

const NEAR_THE_END = 60; // pixels within which the log follows new text

let history = [];
let answering = null; // an AbortController, while an answer streams

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else if (byId("prompt").value.trim()) ask(byId("prompt").value);
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) byId("composer").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    answering?.abort();
    history = [];
    byId("messages").replaceChildren();
  });
}

async function ask(question) {
  const conversation = history; // "New chat" may replace it meanwhile
  const asked = { role: "user", content: question };
  const view = new AnswerView();
  byId("prompt").value = "";
  byId("messages").append(element("div", "message user", question), view.node);
  view.node.scrollIntoView({ block: "end" });
  setAnswering(new AbortController());
  try {
    const body = JSON.stringify(request([...conversation, asked]));
    const options = { method: "POST", body, signal: answering.signal };
    for await (const chunk of events(await call("v1/chat/completions", options))) view.add(chunk);
  } catch (error) {
    view.fail(error);
  }
  view.node.classList.remove("writing");
  if (view.text) conversation.push(asked, { role: "assistant", content: view.text });
  else if (conversation === history) byId("prompt").value ||= question; // to send again
  setAnswering(null);
}

function request(messages) {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  return {
    model: byId("model").value,
    messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    seed: number("seed"),
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

function setAnswering(controller) {
  answering = controller;
  byId("send").textContent = controller ? "Stop" : "Send";
}

class AnswerView {
  text = "";
  #began = performance.now();
  #first = null; // the first chunk's time, and its tokens
  #thought = element("div");
  #thinking = element("details", "", element("summary", "", "Reasoning"), this.#thought);
  #answer = element("div", "text");
  #timings = element("div", "timings");
  node = element("div", "message assistant writing", this.#answer, this.#timings);

  add({ choices: [{ delta, finish_reason }], usage }) {
    const log = byId("messages");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
    if (delta.reasoning) {
      if (!this.#thinking.isConnected) this.node.prepend(this.#thinking);
      this.#thinking.open = true;
      this.#thought.append(delta.reasoning);
    }
    if (delta.content) {
      if (!this.text) this.#thinking.open = false;
      this.text += delta.content;
      this.#answer.append(delta.content);
    }
    this.#time(usage, finish_reason);
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }

  fail(error) {
    if (error.name === "AbortError") this.#timings.append(element("span", "", "stopped"));
    else this.node.append(element("div", "error", error.message));
  }

  #time(usage, finishReason) {
    const now = performance.now();
    const tokens = usage.completion_tokens;
    const first = (this.#first ??= { time: now, tokens });
    const rate = (1000 * (tokens - first.tokens)) / (now - first.time);
    const facts = [
      `first token ${duration((first.time - this.#began) / 1000)}`,
      Number.isFinite(rate) && rate > 0 && `${count(rate)} tokens/s`,
      `${tokens} tokens`,
      `prompt ${usage.prompt_tokens} (${usage.prompt_tokens_details.cached_tokens} cached)`,
      finishReason === "length" && "cut at the limit",
    ];
    this.#timings.replaceChildren(...facts.filter(Boolean).map((fact) => element("span", "", fact)));
  }
}
