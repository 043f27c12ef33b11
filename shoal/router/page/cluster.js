// The chosen model's part of /status. Rates are the differences between two readings.

import { byId, count, duration, element, percent, size } from "./dom.js";
import { WINDOW_SECONDS, drawHeatMap, drawPlot } from "./plots.js";

const SHOWN_FAILURES = 5;

let readings = [];
let latest = null;

export function record(status) {
  const time = performance.now() / 1000;
  const traffic = new Map(status.models.map((model) => [model.name, model.traffic]));
  readings = [...readings.filter((old) => time - old.time <= WINDOW_SECONDS), { time, traffic }];
  latest = status;
}

export function showCluster() {
  const model = latest?.models.find((each) => each.name === byId("model").value);
  if (!model) return;
  const replicas = latest.replicas.filter((replica) => replica.model === model.name);
  const usable = replicas.filter((replica) => !replica.weights_error && replica.role !== "prefill");
  const [ready, least] = [usable.length, model.least_replicas];
  const noun = least === 1 && ready <= 1 ? "replica" : "replicas";
  if (ready >= least) showHealth("good", `${ready} ${noun} ready`);
  else showHealth(ready ? "poor" : "bad", `${ready} of ${least} ${noun} ready`);
  showTotals(model, replicas);
  showPlots(model.name);
  showReplicas(replicas, model.kv_store);
  showExperts(replicas.map((replica) => replica.expert_load).filter(Boolean));
  showFailures(latest.failures.filter((failure) => failure.model === model.name));
}

export function showHealth(level, words) {
  const pill = byId("health");
  pill.className = `pill ${level}`;
  if (pill.textContent !== words) pill.textContent = words; // or it would be read out again
}

function showTotals({ traffic, least_prefill_replicas: isSplit }, replicas) {
  const sum = (key) => replicas.reduce((total, replica) => total + replica[key], 0);
  const totals = {
    Running: count(sum("running")),
    Waiting: count(sum("waiting")),
    Answered: count(traffic.request_seconds_count),
    "Prefix hits": percent(traffic.cached_tokens, traffic.prompt_tokens),
    Preemptions: count(sum("preemptions")),
    Failovers: count(traffic.failovers),
    ...(isSplit && { "Remote prefills": count(sum("remote_prefills")), Fallbacks: count(sum("prefill_fallbacks")) }),
  };
  const tile = ([name, value]) => element("div", "card", element("dt", "", name), element("dd", "", value));
  byId("totals").replaceChildren(...Object.entries(totals).map(tile));
}

function showPlots(name) {
  const own = readings.filter((reading) => reading.traffic.has(name));
  const series = (measure) =>
    own.slice(1).map(({ time, traffic }, index) => {
      // A counter falls when its gateway is replaced.
      const growth = (key) => Math.max(0, traffic.get(name)[key] - own[index].traffic.get(name)[key]);
      return { time, value: measure(growth, time - own[index].time) };
    });
  const mean = (key) =>
    series((growth) => (growth(`${key}_count`) ? growth(`${key}_sum`) / growth(`${key}_count`) : null));
  const throughput = series((growth, seconds) => growth("completion_tokens") / seconds);
  drawPlot(byId("throughput"), "Tokens a second", throughput, count);
  drawPlot(byId("first-token"), "First token", mean("first_token_seconds"), duration);
  drawPlot(byId("inter-token"), "Between tokens", mean("inter_token_seconds"), duration);
}

function showReplicas(replicas, store) {
  byId("store").textContent = store.pid
    ? `KV store: ${count(store.pages)} pages indexed, ${size(store.cold_bytes)} cold`
    : "KV store: not answering";
  const none = element("p", "muted", "None is ready. Requests wait for one.");
  byId("replicas").replaceChildren(...(replicas.length ? replicas.map(replicaRow) : [none]));
}

function replicaRow(replica) {
  const { kv_pages_used: used, kv_pages_total: total } = replica;
  const fill = element("i");
  fill.style.width = `${(100 * used) / (total || 1)}%`;
  const chip = ({ name, pid, node }) =>
    element("span", "chip", element("b", "", name), ` pid ${pid} · node ${node.slice(0, 6)}`);
  const kind = `${replica.role}, ${replica.device}, ${size(replica.weight_bytes)} of weights`;
  return element(
    "div",
    "replica",
    element("div", "", element("code", "", replica.id), element("span", "muted", kind)),
    element("div", "muted", `${replica.running} running · ${replica.waiting} waiting · ${replica.served} served`),
    element("div", "chips", ...[...replica.ranks, ...replica.experts].map(chip)),
    element("div", "kv", element("span", "bar", fill), `KV ${used} / ${total} pages`),
  );
}

function showExperts(loads) {
  byId("experts").hidden = !loads.length;
  if (!loads.length) return;
  const rows = loads[0].layers.map(({ layer, tokens }, row) => ({
    layer,
    tokens: tokens.map((_, expert) => loads.reduce((sum, load) => sum + load.layers[row].tokens[expert], 0)),
  }));
  byId("expert-note").textContent = `${rows.length} layers down, ${rows[0].tokens.length} experts across`;
  drawHeatMap(byId("heat-map"), rows);
}

function showFailures(failures) {
  const row = ({ time, replica, cause }) => {
    const when = element("span", "muted", new Date(time * 1000).toLocaleTimeString());
    return element("li", "", when, element("code", "", replica), cause);
  };
  byId("failures").hidden = !failures.length;
  byId("failures").lastElementChild.replaceChildren(...failures.slice(-SHOWN_FAILURES).reverse().map(row));
}
