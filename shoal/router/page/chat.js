import { call, events } from "./api.js";
import { attach, hasAttachments, takeAttachments, thumbnail } from "./attachments.js";
import { byId, count, duration, element } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const NEAR_THE_END = 60; // pixels within which the log follows new text
const STORED_CHAT = "shoal-chat"; // for this tab only

// Each turn is { question, images, text, reasoning, facts }. Its images are data: URLs.
let history = JSON.parse(sessionStorage.getItem(STORED_CHAT) ?? "[]");
let answering = null; // an AbortController, while an answer streams

export function startChat() {
  for (const turn of history) showTurn(turn);
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else if (byId("prompt").value.trim() || hasAttachments()) ask(byId("prompt").value);
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) byId("composer").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    answering?.abort();
    history = [];
    sessionStorage.removeItem(STORED_CHAT);
    byId("messages").replaceChildren();
  });
}

function showTurn(turn) {
  const view = new AnswerView(turn);
  const images = element("div", "images", ...(turn.images ?? []).map(thumbnail));
  byId("messages").append(element("div", "message user", images, turn.question), view.node);
  view.node.scrollIntoView({ block: "end" });
  return view;
}

async function ask(question) {
  const conversation = history; // "New chat" may replace it meanwhile
  const turn = { question, images: takeAttachments(), text: "", reasoning: "", facts: [] };
  const view = showTurn(turn);
  const keep = () => turn.text && conversation === history && save([...conversation, turn]);
  byId("prompt").value = "";
  view.node.classList.add("writing");
  setAnswering(new AbortController());
  addEventListener("pagehide", keep); // a reload keeps the answer so far
  try {
    const earlier = conversation.flatMap((each) => [
      userMessage(each),
      { role: "assistant", content: each.text },
    ]);
    const body = JSON.stringify(request([...earlier, userMessage(turn)]));
    const options = { method: "POST", body, signal: answering.signal };
    for await (const chunk of events(await call("v1/chat/completions", options))) view.add(chunk);
  } catch (error) {
    view.fail(error);
  }
  removeEventListener("pagehide", keep);
  view.node.classList.remove("writing");
  keep();
  if (turn.text) conversation.push(turn);
  else if (conversation === history && !byId("prompt").value && !hasAttachments()) {
    byId("prompt").value = question; // to send again
    turn.images.forEach(attach);
  }
  setAnswering(null);
}

function userMessage({ question, images }) {
  if (!images?.length) return { role: "user", content: question };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...parts, { type: "text", text: question }] };
}

function save(turns) {
  try {
    sessionStorage.setItem(STORED_CHAT, JSON.stringify(turns));
  } catch {
    byId("messages").append(element("div", "error", "This chat is too long to outlast a reload."));
  }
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
  #turn;
  #began = performance.now();
  #first = null; // the first chunk's time, and its tokens
  #thought = element("div", "markdown");
  #thinking = element("details", "", element("summary", "", "Reasoning"), this.#thought);
  #answer = element("div", "text markdown");
  #timings = element("div", "timings");
  node = element("div", "message assistant", this.#answer, this.#timings);

  constructor(turn) {
    this.#turn = turn;
    this.#show(turn.reasoning, turn.text);
  }

  add({ choices: [{ delta, finish_reason }], usage }) {
    const log = byId("messages");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
    const turn = this.#turn;
    // The reasoning unfolds as it begins, and folds when the answer does.
    if (delta.reasoning && !turn.reasoning) this.#thinking.open = true;
    if (delta.content && !turn.text) this.#thinking.open = false;
    turn.reasoning += delta.reasoning ?? "";
    turn.text += delta.content ?? "";
    this.#time(usage, finish_reason);
    this.#show(delta.reasoning, delta.content);
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }

  fail(error) {
    if (error.name === "AbortError") this.#turn.facts.push("stopped");
    else this.node.append(element("div", "error", error.message));
    this.#show(false, false);
  }

  #show(hasNewReasoning, hasNewText) {
    if (hasNewReasoning) {
      if (!this.#thinking.parentNode) this.node.prepend(this.#thinking);
      showMarkdown(this.#thought, this.#turn.reasoning);
    }
    if (hasNewText) showMarkdown(this.#answer, this.#turn.text);
    this.#timings.replaceChildren(...this.#turn.facts.map((fact) => element("span", "", fact)));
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
    this.#turn.facts = facts.filter(Boolean);
  }
}
