// Shows the slots page's card for a cluster's workers.

import { sentence } from "./dialogs.js";
import { byId, h, setText } from "./dom.js";
import { counted, percent, size } from "./figures.js";

const STATES = { ready: "Ready", spare: "Spare", loading: "Loading", starting: "Starting", absent: "Absent" };
let last = null;

function layers({ first_layer: first, n_layers: count }) {
  if (!count) return "No layers";
  return count === 1 ? `Layer ${first}` : `Layers ${first}–${first + count - 1}`;
}

function describe(worker, busy) {
  const facts = [
    layers(worker),
    worker.weight_bytes && `${size(worker.weight_bytes)} of ${size(worker.memory_bytes)}`,
    worker.state === "ready" && busy !== null && `${percent(busy)} busy`,
    worker.n_losses && `lost ${counted(worker.n_losses, "time")}`,
  ];
  const state = h("span", { class: "state" }, STATES[worker.state]);
  return h(
    "li",
    { class: worker.state },
    h("div", {}, h("strong", {}, worker.name), state),
    h("small", {}, facts.filter(Boolean).join(" · ")),
    worker.device ? h("small", {}, worker.device) : h("small", { class: "problem" }, sentence(worker.problem ?? "")),
  );
}

export function showWorkers({ seconds, workers }) {
  byId("workers").hidden = !workers.length;
  const busy = (worker, place) => {
    const before = last?.workers[place];
    if (!before || seconds <= last.seconds) return null;
    return Math.min(1, Math.max(0, worker.busy_seconds - before.busy_seconds) / (seconds - last.seconds));
  };
  byId("worker-list").replaceChildren(...workers.map((worker, place) => describe(worker, busy(worker, place))));
  const ready = workers.filter(({ state }) => state === "ready").length;
  setText(byId("workers-summary"), `${ready} of ${workers.length} hold layers`);
  last = { seconds, workers };
}
