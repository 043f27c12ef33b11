// A model's Markdown as elements. Raw HTML stays text, and no image is fetched.

import { element } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const COPIED_MILLISECONDS = 1500;

const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");

// The page's content security policy allows no style attribute.
for (const rule of ["th_open", "td_open"]) {
  markdown.renderer.rules[rule] = (tokens, index) => {
    const { tag, attrs } = tokens[index];
    return `<${tag} class="${attrs?.[0][1].replace("text-align:", "align-") ?? ""}">`;
  };
}

// Blocks that haven't changed stay as they are, so a selection or a click outlasts new text.
export function showMarkdown(node, text) {
  const parsed = element("template");
  parsed.innerHTML = markdown.render(text);
  const blocks = [...parsed.content.children];
  const sources = blocks.map((block) => block.outerHTML);
  const differing = sources.findIndex((source, index) => node.children[index]?.source !== source);
  const kept = differing < 0 ? blocks.length : differing;
  while (node.children.length > kept) node.lastElementChild.remove();
  for (const [index, block] of blocks.entries()) {
    if (index < kept) continue;
    const holder = element("div", "block", block);
    holder.source = sources[index];
    for (const link of holder.querySelectorAll("a")) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    }
    for (const code of holder.querySelectorAll("pre > code")) code.after(copyButton(code));
    node.append(holder);
  }
}

function copyButton(code) {
  const button = element("button", "copy", "Copy");
  button.addEventListener("click", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(code.textContent);
    } else {
      // Plain HTTP, on a host other than localhost, has no clipboard API.
      getSelection().selectAllChildren(code);
      document.execCommand("copy");
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  });
  return button;
}
