// Follows the server's models, and which of them this tab has chosen. With one model there is nothing to choose.

import { lasting, thisTab } from "./local.js";
import { server } from "./server.js";

const CHOICE = `model.${new URL(".", location.href).pathname}`;
// It polls, since the stream of events would take one of a browser's six connections for each tab.
const QUICK_MS = 500;
const SLOW_MS = 5000;

export const isLoading = (model) => ["loading", "downloading"].includes(model?.status.value);

/** Fires "list" after each look, and "change" if the chosen model, its `props` or `isLoaded` have changed. */
class Models extends EventTarget {
  list = [];
  #name = thisTab.get(CHOICE) ?? lasting.get(CHOICE);
  #props = { of: "", value: null };
  #announced = "";
  #watchers = 0;
  #look = 0;
  #timer = 0;

  get areSeveral() {
    return server.props?.role === "router";
  }

  get chosen() {
    return this.list.find(({ id }) => id === this.#name);
  }

  get name() {
    return this.areSeveral ? this.chosen?.id : server.props?.model_alias;
  }

  get isLoaded() {
    return !this.areSeveral || this.chosen?.status.value === "loaded";
  }

  /** Gives the chosen model's /props, or null if the server has never loaded it. */
  get props() {
    if (!this.areSeveral) return server.props;
    return this.#props.of === this.#load ? this.#props.value : null;
  }

  get #load() {
    return `${this.chosen?.created} ${this.name}`;
  }

  /** Calls a route about the chosen model, which that does not load. */
  call(path, options) {
    const query = new URLSearchParams({ model: this.name, autoload: false });
    return server.call(this.areSeveral ? `${path}${path.includes("?") ? "&" : "?"}${query}` : path, options);
  }

  choose(name) {
    this.#name = name;
    for (const shelf of [thisTab, lasting]) shelf.set(CHOICE, name);
    this.#announce();
    return this.act("load", name);
  }

  /** Loads or unloads a model. */
  act(verb, model) {
    return server.call(`models/${verb}`, { method: "POST", body: { model } }).finally(() => this.refresh());
  }

  /** Looks often, until the function that it returns is called. */
  watch() {
    this.#watchers++;
    this.refresh();
    return () => this.#watchers--;
  }

  async refresh() {
    const look = ++this.#look;
    clearTimeout(this.#timer);
    if (server.state !== "ready") return;
    if (this.areSeveral) await this.#read(look).catch(() => null); // the banner tells of a lost connection
    else this.list = [];
    if (look !== this.#look) return;
    this.#announce();
    if (!this.areSeveral || document.hidden) return;
    const pause = this.#watchers || isLoading(this.chosen) ? QUICK_MS : SLOW_MS;
    this.#timer = setTimeout(() => this.refresh(), pause);
  }

  async #read(look) {
    const { data, models: plain } = await server.call("models");
    if (look !== this.#look) return;
    const uses = new Map(plain.map(({ name, capabilities }) => [name, capabilities]));
    this.list = data.filter(({ id }) => uses.has(id)).map((model) => ({ ...model, uses: uses.get(model.id) }));
    if (!this.chosen) this.#name = this.#likeliest()?.id;
    if (!this.chosen?.meta || this.props) return;
    const of = this.#load;
    this.#props = { of, value: await this.call("props") };
  }

  #likeliest() {
    const writers = this.list.filter(({ uses }) => uses.includes("completion"));
    const untried = this.list.filter(({ uses, status }) => !uses.length && !status.failed);
    return writers.find(({ status }) => status.value === "loaded") ?? writers[0] ?? untried[0] ?? this.list[0];
  }

  #announce() {
    const now = JSON.stringify([this.#load, this.isLoaded, Boolean(this.props)]);
    const isNew = now !== this.#announced;
    this.#announced = now;
    if (isNew) this.dispatchEvent(new Event("change"));
    this.dispatchEvent(new Event("list"));
  }
}

export const models = new Models();

export function startModels() {
  server.addEventListener("change", () => models.refresh());
  document.addEventListener("visibilitychange", () => document.hidden || models.refresh());
}
