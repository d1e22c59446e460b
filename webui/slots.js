// Runs the slots page. It asks the server only while someone can see it.

import { Chart, SPAN_SECONDS } from "./charts.js";
import { complain, toast } from "./dialogs.js";
import { button, byId, h, setText } from "./dom.js";
import { counted, percent, rate, whole } from "./figures.js";
import { models } from "./models.js";
import { showPool, singleOut, slotColour, startMap } from "./pagemap.js";
import { server } from "./server.js";
import { eraseSlot, overview, restoreSlot, saveSlot } from "./slotactions.js";
import { refreshFiles } from "./slotfiles.js";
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
const ABSENCES = { locked: "The server needs an API key.", loading: "The model is loading." };
const RUNNING = ["writing", "reading", "busy"];
const RATE_SECONDS = 2.5;
const PATIENCE_MS = 10_000; // then the figures no longer count as live
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium" });
const charts = {
  decode: new Chart({ title: "Decode", unit: "tok/s", kind: "decode", format: rate, least: 10 }),
  prefill: new Chart({ title: "Prefill", unit: "tok/s", kind: "prefill", format: rate, least: 10 }),
  queue: new Chart({ title: "Queue", unit: "waiting", kind: "waiting", format: whole, least: 4 }),
  hits: new Chart({ title: "Cache hits", unit: "last minute", kind: "hits", format: percent, least: 1 }),
};
let rows = [];
let looks = [];
let watch = 0;
let heardAt = null;

class Row {
  #shown = "";
  #state = h("span", { class: "state" });
  #meter = h("span", { class: "meter" }, h("span"));
  #tokens = h("span");
  #chat = h("a", { dir: "auto", hidden: true });
  #speed = h("td", { class: "figure" });
  #shifts = h("td", { class: "figure" });

  constructor(id) {
    const action = (label, act) =>
      button(label, () => act(this.slot)?.catch(complain), {
        class: "button small",
        "aria-label": `${label} slot ${id}`,
      });
    this.actions = [action("Save", saveSlot), action("Restore", restoreSlot), action("Erase", eraseSlot)];
    this.element = h(
      "tr",
      { onpointerenter: () => singleOut(id), onpointerleave: () => singleOut(null) },
      h("th", { scope: "row" }, h("i"), String(id)),
      h("td", {}, this.#state),
      h("td", { class: "fill" }, this.#chat, h("div", {}, this.#meter, this.#tokens)),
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
    Object.assign(this.#chat, { hidden: !slot.chat, href: `#/chat/${slot.chat?.id}`, title: slot.chat?.title ?? "" });
    setText(this.#chat, slot.chat?.title ?? "");
    setText(this.#tokens, whole(slot.n_tokens));
    setText(this.#speed, slot.tokens_per_second ? rate(slot.tokens_per_second) : "–");
    setText(this.#shifts, slot.n_shifts ? whole(slot.n_shifts) : "–");
    this.actions[0].disabled = this.actions[2].disabled = !slot.n_tokens && !slot.isOurs;
  }
}

function drawCharts({ model, seconds, totals, slots, n_queued: queued }) {
  const last = looks.at(-1);
  const isRestarted = last && (seconds < last.seconds || totals.generated_tokens < last.totals.generated_tokens);
  if (isRestarted || (last && last.model !== model)) {
    looks = [];
    Object.values(charts).forEach((chart) => chart.clear());
  }
  looks = looks.filter((look) => look.seconds > seconds - SPAN_SECONDS);
  const recent = looks.find((look) => look.seconds > seconds - RATE_SECONDS) ?? looks.at(-1);
  const since = (look, name) => totals[name] - (look?.totals[name] ?? totals[name]);
  const speed = (name, span) => (span > 0 ? since(recent, name) / span : null);
  const decode = speed("generated_tokens", seconds - recent?.seconds);
  // A step's tokens count when it ends, which can be many looks after it began.
  const isReading = slots.some(({ state }) => state === "reading");
  const betweenSteps = isReading || !recent ? looks.at(-1)?.prefill || null : 0;
  const prefill = speed("prefill_tokens", since(recent, "prefill_seconds")) ?? betweenSteps;
  const share = (cached, computed) => (cached + computed ? cached / (cached + computed) : null);
  const waiting = queued + slots.filter(({ state }) => state === "waiting").length;
  const overall = share(totals.cached_tokens, totals.prompt_tokens);
  charts.decode.add(seconds, decode, `${counted(totals.generated_tokens, "token")} in all`);
  charts.prefill.add(seconds, prefill, `${counted(totals.prefill_tokens, "token")} in all`);
  charts.queue.add(seconds, waiting, `${counted(totals.preemptions, "preemption")} in all`);
  const hits = share(since(looks[0], "cached_tokens"), since(looks[0], "prompt_tokens"));
  charts.hits.add(seconds, hits, overall === null ? "No prompt yet" : `${percent(overall)} of all prompt tokens`);
  looks.push({ model, seconds, totals, prefill });
}

async function refreshSlots() {
  const now = await overview(AbortSignal.timeout(PATIENCE_MS));
  if (!now.n_ctx) return models.refresh(); // it has just been unloaded
  const { slots } = now;
  heardAt = Date.now();
  if (rows.length !== slots.length) {
    rows = slots.map(({ id }) => new Row(id));
    byId("slot-rows").replaceChildren(...rows.map(({ element }) => element));
  }
  slots.forEach((slot, place) => rows[place].show(slot, now.n_ctx));
  const busy = slots.filter(({ state }) => RUNNING.includes(state)).length;
  setText(byId("slots-summary"), `${busy} of ${slots.length} busy, up to ${counted(now.n_ctx, "token")} each`);
  drawCharts(now);
  showWorkers(now);
}

const refreshPool = async () => showPool(await models.call("kv"));

function showProblem(text) {
  setText(byId("slots-problem"), text);
  byId("slots-problem").hidden = !text;
}

function showStale(cause) {
  byId("dashboard").classList.toggle("stale", Boolean(cause));
  const age = heardAt ? `Not live: these figures are from ${CLOCK.format(heardAt)}. ` : "";
  showProblem(cause && age + cause);
}

/** Polls the server, and rests longer after a slow answer, since a map of a large pool costs the engine time. */
async function repeat(turn, refresh, pause, report) {
  while (turn === watch) {
    const started = performance.now();
    const problem = await refresh().then(
      () => "",
      (error) => error.message,
    );
    if (turn === watch) report(problem);
    const rest = Math.max(pause, Math.min(5000, 5 * (performance.now() - started)));
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}

export function watchSlots() {
  const turn = ++watch;
  if (server.state !== "ready" && heardAt) showStale(ABSENCES[server.state] ?? "The server is out of reach.");
  if (byId("slots-page").hidden || document.hidden || server.state !== "ready") return;
  byId("dashboard").hidden = !(server.props.endpoint_slots && models.isLoaded);
  if (!server.props.endpoint_slots)
    return showProblem("Slot monitoring is off. Start the server with --slots to see it.");
  if (!models.isLoaded) return showProblem(`${models.name ?? "The model"} is not loaded. Load it, or choose another.`);
  byId("slot-table").classList.toggle("read-only", !models.props?.endpoint_slot_actions);
  repeat(turn, refreshSlots, 1000, showStale);
  repeat(turn, refreshPool, 1000, (problem) => problem && setText(byId("pool-summary"), `Not live. ${problem}`));
  repeat(turn, refreshFiles, 10_000, () => {}); // its card tells of a failure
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
