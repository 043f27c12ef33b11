// All but Markdown is built with these, so a string is only ever text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => compact.format(value);

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

export const duration = (seconds) =>
  seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;

export const size = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${count(bytes / 2 ** 30)} GiB`;
