// The images that will go with the next message.

import { byId, element } from "./dom.js";

// Every turn resends a chat's images, so a larger file is scaled down and sent as a JPEG.
const MOST_BYTES = 1 << 20;
const LONGEST_SIDE = 2048;
const SERVER_READS = ["image/jpeg", "image/png", "image/webp", "image/gif"];

let isOffered = false;

export function startAttachments() {
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    addFiles([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  });
  byId("prompt").addEventListener("paste", (event) => {
    // Office programs copy text along with a picture of it.
    if (!event.clipboardData.types.includes("text/rtf")) receive(event, event.clipboardData);
  });
  byId("chat").addEventListener("drop", (event) => receive(event, event.dataTransfer));
  byId("chat").addEventListener("dragover", (event) => {
    if (isOffered && event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}

export function offerImages(takesImages) {
  isOffered = takesImages;
  byId("attach").hidden = byId("attachments").hidden = !takesImages;
}

export const hasAttachments = () => isOffered && byId("attachments").hasChildNodes();

export function takeAttachments() {
  byId("attachment-problem").hidden = true;
  if (!isOffered) return [];
  const urls = [...byId("attachments").querySelectorAll("img")].map((image) => image.src);
  byId("attachments").replaceChildren();
  return urls;
}

export const thumbnail = (src) => Object.assign(element("img"), { src, alt: "An attached image" });

export function attach(url) {
  const remove = Object.assign(element("button", "", "×"), { type: "button" });
  const attachment = element("div", "attachment", thumbnail(url), remove);
  remove.setAttribute("aria-label", "Remove this image");
  remove.addEventListener("click", () => attachment.remove());
  byId("attachments").append(attachment);
}

function receive(event, { files }) {
  if (!isOffered || !files.length) return;
  event.preventDefault();
  addFiles([...files]);
}

async function addFiles(files) {
  const problem = byId("attachment-problem");
  problem.hidden = true;
  for (const file of files) {
    try {
      attach(await dataUrl(file));
    } catch {
      problem.textContent = `${file.name} isn't an image that this browser can read.`;
      problem.hidden = false;
    }
  }
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file); // upright, by its EXIF
  if (file.size <= MOST_BYTES && SERVER_READS.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(element("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // behind what is transparent
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
