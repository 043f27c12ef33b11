// Calls to the server. Paths are relative, so the page also works under a prefix.

import { byId } from "./dom.js";

const STORED_KEY = "shoal-api-key"; // for this tab only

export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = { "content-type": "application/json" };
    // A header holds bytes, and the server compares UTF-8.
    if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey(key !== null);
  }
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection broke before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  byId("key-problem").hidden = !wasWrong;
  if (!dialog.open) dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (byId("key").value) sessionStorage.setItem(STORED_KEY, byId("key").value.trim());
}
