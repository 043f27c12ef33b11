import { byId, element, shape } from "./dom.js";

export const WINDOW_SECONDS = 60;

const [WIDTH, HEIGHT] = [240, 80];
const HOTTEST = 3; // times an even share

// Each point has a `time` in seconds, and a `value`, which is null while nothing is measured.
export function drawPlot(figure, title, points, format) {
  const known = points.filter((point) => point.value !== null);
  const top = roundUp(Math.max(0, ...known.map((point) => point.value)));
  const x = (point) => WIDTH * (1 - (points.at(-1).time - point.time) / WINDOW_SECONDS);
  const y = (point) => HEIGHT * (1 - point.value / (top || 1));
  const path = known.map((point, index) => `${index ? "L" : "M"}${x(point)},${y(point)}`).join("");
  const area = known.length ? `${path}V${HEIGHT}H${x(known[0])}Z` : "";
  const dots = known.map((point) => `M${x(point)},${y(point)}h0`).join("");
  const grid = [0, HEIGHT / 2, HEIGHT].map((level) => `M0,${level}H${WIDTH}`).join("");
  const latest = element("b", "", known.length ? format(known.at(-1).value) : "–");
  figure.replaceChildren(
    element("figcaption", "", title, latest),
    element("small", "", top ? format(top) : "\u00a0"),
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
      ...Object.entries({ grid, area, line: path, dots }).map(([name, d]) => shape("path", { class: name, d })),
    ),
    element("small", "axis", element("span", "", `${WINDOW_SECONDS} s ago`), "now"),
  );
}

// Each row has a `layer`, and the `tokens` of each of its experts.
export function drawHeatMap(canvas, rows) {
  const shares = rows.map(({ tokens }) => {
    const even = tokens.reduce((sum, each) => sum + each) / tokens.length;
    return tokens.map((each) => (even ? each / even : 0));
  });
  const scale = devicePixelRatio;
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, canvas.clientHeight * scale];
  const [width, height] = [canvas.width / shares[0].length, canvas.height / shares.length];
  const gap = Math.min(width, height) > 5 * scale ? scale : 0;
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(canvas).color;
  shares.forEach((layer, row) =>
    layer.forEach((share, expert) => {
      context.globalAlpha = 0.05 + 0.95 * Math.min(share / HOTTEST, 1);
      context.fillRect(expert * width, row * height, width - gap, height - gap);
    }),
  );
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY * scale) / height);
    const expert = Math.floor((offsetX * scale) / width);
    if (shares[row]?.[expert] === undefined) return;
    const load = `${rows[row].tokens[expert]} tokens, ${shares[row][expert].toFixed(2)}×`;
    byId("expert-detail").textContent = `Layer ${rows[row].layer}, expert ${expert}: ${load}`;
  };
  canvas.onpointerleave = () => byId("expert-detail").replaceChildren();
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return value && unit * [1, 2, 3, 5, 10].find((multiple) => multiple * unit >= value);
}
