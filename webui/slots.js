// Runs the slots page. It asks the server only while someone can see it.

import { Chart, SPAN_SECONDS } from "./charts.js";
import { complain, toast } from "./dialogs.js";
import { button, byId, h, setText } from "./dom.js";
import { counted, percent, rate, whole } from "./figures.js";
import { models } from "./models.js";
import { showPool, singleOut, slotColour, startMap } from "./pagemap.js";
import { server } from "./server.js";
import { eraseSlot, refreshFiles, restoreSlot, saveSlot } from "./slotfiles.js";
import { showWorkers } from "./workers.js";

// These are the labels for the states that /slots/overview gives.
const STATES = {
  writing: "Decode",
  reading: "Prefill",
  waiting: "Waiting",
  busy: "Busy", // with another tenant's request
  idle: "Idle",
  empty: "Empty",
};
const RATE_SECONDS = 2.5; // a prompt counts when it is done, so a shorter span would be all spikes
const charts = {
  decode: new Chart({ title: "Decode", unit: "tok/s", kind: "decode", format: rate, least: 10 }),
  prefill: new Chart({ title: "Prefill", unit: "tok/s", kind: "prefill", format: rate, least: 10 }),
  queue: new Chart({ title: "Queue", unit: "waiting", kind: "waiting", format: whole, least: 4 }),
  hits: new Chart({ title: "Cache hits", unit: "last minute", kind: "hits", format: percent, least: 1 }),
};
let rows = [];
let looks = [];
let watch = 0;

class Row {
  #shown = "";
  #state = h("span", { class: "state" });
  #meter = h("span", { class: "meter" }, h("span"));
  #tokens = h("span");
  #speed = h("td", { class: "figure" });
  #shifts = h("td", { class: "figure" });

  constructor(id) {
    const action = (label, act) =>
      button(label, () => act(this.slot), { class: "button small", "aria-label": `${label} slot ${id}` });
    this.actions = [action("Save", saveSlot), action("Restore", restoreSlot), action("Erase", eraseSlot)];
    this.element = h(
      "tr",
      { onpointerenter: () => singleOut(id), onpointerleave: () => singleOut(null) },
      h("th", { scope: "row" }, h("i"), String(id)),
      h("td", {}, this.#state),
      h("td", { class: "fill" }, h("div", {}, this.#meter, this.#tokens)),
      this.#speed,
      this.#shifts,
      h("td", { class: "actions" }, this.actions),
    );
    this.element.style.setProperty("--owner", slotColour(id));
  }

  show(slot, contextLength) {
    const shown = JSON.stringify([slot, contextLength]);
    if (shown === this.#shown) return;
    [this.#shown, this.slot] = [shown, slot];
    this.element.className = slot.state;
    this.#meter.style.setProperty("--share", slot.n_tokens / contextLength);
    setText(this.#state, STATES[slot.state]);
    setText(this.#tokens, whole(slot.n_tokens));
    setText(this.#speed, slot.tokens_per_second ? rate(slot.tokens_per_second) : "–");
    setText(this.#shifts, slot.n_shifts ? whole(slot.n_shifts) : "–");
    this.actions[0].disabled = this.actions[2].disabled = !slot.n_tokens && !slot.ours;
  }
}

function drawCharts(now, slots) {
  const { model, seconds, totals } = now;
  const last = looks.at(-1);
  const isRestarted = last && (seconds < last.seconds || totals.generated_tokens < last.totals.generated_tokens);
  if (isRestarted || (last && last.model !== model)) {
    looks = [];
    Object.values(charts).forEach((chart) => chart.clear());
  }
  looks = looks.filter((look) => look.seconds > seconds - SPAN_SECONDS);
  const recent = looks.find((look) => look.seconds > seconds - RATE_SECONDS) ?? looks.at(-1);
  const since = (look, name) => totals[name] - (look?.totals[name] ?? totals[name]);
  const speed = (name) =>
    recent && seconds > recent.seconds ? since(recent, name) / (seconds - recent.seconds) : null;
  const share = (cached, computed) => (cached + computed ? cached / (cached + computed) : null);
  const waiting = now.n_queued + slots.filter(({ state }) => state === "waiting").length;
  const overall = share(totals.cached_tokens, totals.prompt_tokens);
  charts.decode.add(seconds, speed("generated_tokens"), `${counted(totals.generated_tokens, "token")} in all`);
  charts.prefill.add(seconds, speed("prompt_tokens"), `${counted(totals.prompt_tokens, "token")} in all`);
  charts.queue.add(seconds, waiting, `${counted(totals.preemptions, "preemption")} in all`);
  const hits = share(since(looks[0], "cached_tokens"), since(looks[0], "prompt_tokens"));
  charts.hits.add(seconds, hits, overall === null ? "No prompt yet" : `${percent(overall)} of all prompt tokens`);
  looks.push({ model, seconds, totals });
}

async function refreshSlots() {
  const now = await models.call("slots/overview");
  if (!now.n_ctx) return models.refresh(); // it has just been unloaded
  const slots = now.slots.map((slot) => {
    const busy = slot.state !== "idle" && slot.state !== "empty";
    return { ...slot, busy, ours: busy && slot.state !== "busy" };
  });
  if (rows.length !== slots.length) {
    rows = slots.map(({ id }) => new Row(id));
    byId("slot-rows").replaceChildren(...rows.map(({ element }) => element));
  }
  slots.forEach((slot, place) => rows[place].show(slot, now.n_ctx));
  const busy = slots.filter((slot) => slot.busy).length;
  setText(byId("slots-summary"), `${busy} of ${slots.length} busy, up to ${counted(now.n_ctx, "token")} each`);
  drawCharts(now, slots);
  showWorkers(now);
}

const refreshPool = async () => showPool(await models.call("kv"));

function showProblem(text) {
  setText(byId("slots-problem"), text);
  byId("slots-problem").hidden = !text;
}

/** Polls the server, and rests longer after a slow answer, since a map of a large pool costs the engine time. */
async function repeat(turn, refresh, pause) {
  while (turn === watch) {
    const started = performance.now();
    await refresh().then(
      () => turn === watch && refresh === refreshSlots && showProblem(""),
      (error) => turn === watch && error.code && showProblem(error.message), // the banner tells of a lost connection
    );
    const rest = Math.max(pause, Math.min(5000, 5 * (performance.now() - started)));
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}

export function watchSlots() {
  const turn = ++watch;
  byId("dashboard").classList.toggle("stale", server.state !== "ready");
  if (byId("slots-page").hidden || document.hidden || server.state !== "ready") return;
  byId("dashboard").hidden = !(server.props.endpoint_slots && models.isLoaded);
  if (!server.props.endpoint_slots)
    return showProblem("Slot monitoring is off. Start the server with --slots to see it.");
  if (!models.isLoaded) return showProblem(`${models.name ?? "The model"} is not loaded. Load it, or choose another.`);
  byId("slot-table").classList.toggle("read-only", !models.props?.endpoint_slot_actions);
  repeat(turn, refreshSlots, 1000);
  repeat(turn, refreshPool, 1000);
  repeat(turn, refreshFiles, 10_000);
}

async function defragment({ currentTarget: control }) {
  if (control.ariaDisabled === "true") return;
  control.ariaDisabled = "true";
  try {
    const { n_moved: moved } = await models.call("kv/defrag", { method: "POST" });
    toast(moved ? `Moved ${counted(moved, "page")}.` : "The pool has no gaps, so no page was moved.");
    await refreshPool();
  } catch (error) {
    complain(error);
  }
  control.ariaDisabled = "false";
}

export function startSlots() {
  byId("charts").append(...Object.values(charts).map(({ element }) => element));
  byId("defragment").addEventListener("click", defragment);
  startMap();
  server.addEventListener("change", watchSlots);
  models.addEventListener("change", watchSlots);
  document.addEventListener("visibilitychange", watchSlots);
}
