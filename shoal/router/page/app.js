import { call } from "./api.js";
import { offerImages, startAttachments } from "./attachments.js";
import { startChat } from "./chat.js";
import { record, showCluster, showHealth } from "./cluster.js";
import { byId } from "./dom.js";

const POLL_MILLISECONDS = 1000;

let withImages = new Set(); // the names of the models that take them

const showAttach = () => offerImages(withImages.has(byId("model").value));

function listModels(names) {
  const select = byId("model");
  const chosen = select.value;
  if ([...select.options].map((option) => option.value).join("\n") === names.join("\n")) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = false;
}

async function poll() {
  try {
    if (document.hidden) return;
    const status = await (await call("status")).json();
    const chats = (model) => model.tasks.includes("generate"); // the first is chosen at first
    listModels(status.models.toSorted((a, b) => chats(b) - chats(a)).map((model) => model.name));
    withImages = new Set(status.models.filter((each) => each.takes_images).map((each) => each.name));
    showAttach();
    record(status);
    showCluster();
  } catch {
    showHealth("bad", "The server isn't answering");
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

byId("model").addEventListener("change", showCluster);
byId("model").addEventListener("change", showAttach);
startAttachments();
startChat();
poll();
