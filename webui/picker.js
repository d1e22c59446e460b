// Shows the server's models with their state and memory, and lets the user choose, load and unload them.

import { sentence } from "./dialogs.js";
import { button, byId, h, icon, setChildren, setText } from "./dom.js";
import { percent, size, whole } from "./figures.js";
import { isLoading, models } from "./models.js";

const STATES = { loaded: "Loaded", unloaded: "Not loaded", sleeping: "Sleeping" };
const STAGES = {
  queue: "Waiting for its turn",
  files: "Reading its files",
  memory: "Waiting for memory",
  weights: "Loading its weights",
};
const USES = { completion: "chat", multimodal: "images", embedding: "embeddings", rerank: "reranking" };
const rows = new Map();

const memoryOf = ({ memory }) => Object.entries(memory).filter(([, bytes]) => bytes);
const placed = ([memory, bytes]) => `${size(bytes)} ${memory === "CPU" ? "of RAM" : `on ${memory}`}`;

function progressOf({ id, status: { value, progress } }) {
  if (value === "loading") return progress.value;
  return progress?.[id]?.total ? progress[id].done / progress[id].total : 0;
}

export function stateText(model) {
  const { value, progress, failed } = model.status;
  if (value === "downloading") return `Downloading, ${percent(progressOf(model))}`;
  if (value === "loading") return STAGES[progress.current];
  return failed ? "Failed to load" : STATES[value];
}

export const stateOf = ({ status }) => (status.failed ? "failed" : status.value);

const showProblem = ({ message }) => setText(byId("picker-problem"), message);

class Row {
  #state = h("small", { class: "model-state" });
  #facts = h("small");
  #problem = h("small", { class: "problem" });
  #meter;
  #choice;
  #action;
  #verb = "load";

  constructor(name) {
    this.name = name;
    this.#meter = h("span", { class: "meter", role: "progressbar", "aria-label": `Loading ${name}` }, h("span"));
    this.#choice = h(
      "button",
      { class: "choice", type: "button", onclick: () => this.#choose() },
      h("bdi", {}, name, icon("check")),
      this.#state,
      this.#facts,
    );
    this.#action = button("", () => this.#act(), { class: "button small" });
    this.element = h("li", {}, this.#choice, this.#action, this.#meter, this.#problem);
  }

  show(model) {
    const { status, meta, uses, pinned } = model;
    const state = [stateText(model), ...memoryOf(model).map(placed), pinned && "pinned"];
    const facts = [uses.map((use) => USES[use]).join(", "), meta && `${whole(meta.n_ctx)} tokens of context`];
    this.element.dataset.state = stateOf(model);
    this.#choice.ariaCurrent = String(model === models.chosen);
    setText(this.#state, state.filter(Boolean).join(" · "));
    setText(this.#facts, facts.filter(Boolean).join(" · "));
    setText(this.#problem, status.error ? sentence(status.error) : "");
    this.#meter.hidden = !isLoading(model);
    this.#meter.style.setProperty("--share", progressOf(model));
    this.#meter.ariaValueNow = String(Math.round(100 * progressOf(model)));
    this.#verb = status.value === "loaded" || isLoading(model) ? "unload" : "load";
    const label = isLoading(model) ? "Cancel" : { load: "Load", unload: "Unload" }[this.#verb];
    setText(this.#action, label);
    this.#action.ariaLabel = `${label} ${this.name}`;
    this.#action.hidden = pinned && this.#verb === "unload";
  }

  #choose() {
    models.choose(this.name).then(() => byId("picker").close(), showProblem);
  }

  #act() {
    showProblem({ message: "" });
    models.act(this.#verb, this.name).catch(showProblem);
  }
}

function draw() {
  const { list } = models;
  for (const name of rows.keys()) if (!list.some(({ id }) => id === name)) rows.delete(name);
  const totals = {};
  for (const model of list) {
    if (!rows.has(model.id)) rows.set(model.id, new Row(model.id));
    rows.get(model.id).show(model);
    for (const [memory, bytes] of memoryOf(model)) totals[memory] = (totals[memory] ?? 0) + bytes;
  }
  setChildren(
    byId("picker-list"),
    list.map(({ id }) => rows.get(id).element),
  );
  const loaded = list.filter(({ status }) => status.value === "loaded").length;
  const summary = [`${loaded} of ${list.length} loaded`, ...Object.entries(totals).map(placed)].join(" · ");
  setText(byId("picker-summary"), list.length ? summary : "This server has no models. Put one in its --models-dir.");
}

function open() {
  showProblem({ message: "" });
  draw();
  byId("picker").addEventListener("close", models.watch(), { once: true });
  byId("picker").showModal();
  byId("picker").querySelector('[aria-current="true"]')?.focus();
}

export function startPicker() {
  byId("model").addEventListener("click", open);
  byId("close-picker").addEventListener("click", () => byId("picker").close());
  models.addEventListener("list", () => byId("picker").open && draw());
}
