// Shows a figure, with its last minute as a small chart.

import { h, setText, svg } from "./dom.js";

export const SPAN_SECONDS = 60;
const [WIDTH, HEIGHT] = [240, 48];

export class Chart {
  #points = [];
  #value = h("strong");
  #note = h("p", { class: "aside" });
  #peak = h("span", { class: "aside" });
  #area = svg("path", { class: "area" });
  #line = svg("path", { class: "line" });

  /** Builds a chart whose scale reaches at least `least`, so that noise does not look like load. */
  constructor({ title, unit, kind, format, least }) {
    Object.assign(this, { format, least });
    const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
    this.element = h(
      "section",
      { class: `card chart ${kind}`, "aria-label": title },
      h("header", {}, h("h2", {}, title), this.#peak),
      h("p", { class: "value" }, this.#value, " ", unit),
      this.#note,
      svg("svg", frame, this.#area, this.#line),
    );
  }

  clear() {
    this.#points = [];
  }

  /** Adds a point. A null value is one that is not known yet. */
  add(seconds, value, note) {
    setText(this.#value, value === null ? "–" : this.format(value));
    setText(this.#note, note);
    this.#points = this.#points.filter(([time]) => time >= seconds - SPAN_SECONDS - 2);
    if (value !== null) this.#points.push([seconds, value]);
    const peak = Math.max(0, ...this.#points.map(([, each]) => each));
    // The first seconds fill the width, or a fresh page would look empty.
    const span = Math.min(SPAN_SECONDS, seconds - this.#points[0]?.[0]) || 1;
    const places = this.#points.map(([time, each]) => [
      WIDTH * (1 - (seconds - time) / span),
      HEIGHT - 1 - ((HEIGHT - 4) * each) / Math.max(peak, this.least),
    ]);
    const line = places.map((place) => place.map((part) => part.toFixed(1))).join("L");
    this.#line.setAttribute("d", line && `M${line}`);
    this.#area.setAttribute("d", line && `M${line}V${HEIGHT}H${places[0][0].toFixed(1)}Z`);
    setText(this.#peak, peak ? `peak ${this.format(peak)}` : "");
  }
}
