// Draws the KV pool as a grid of pages, coloured by who holds them.

import { byId, h, setText } from "./dom.js";
import { counted, percent, whole } from "./figures.js";

const LABELS = { private: "One request", shared: "Shared", idle: "Idle", free: "Free" };
const HEIGHT = 150;
const [LEAST_PITCH, MOST_PITCH] = [5, 22];
const canvas = byId("map");
let pool = null;
let grid = null;
let singledOut = null;

/** Gives a slot's colour. Steps of the golden angle keep neighbours apart, at any number of slots. */
export const slotColour = (id) => `oklch(0.68 0.14 ${(175 + 137.5 * id) % 360})`;

/** Leaves out most of a free tail, and grows the view by doubling so that it seldom moves. */
function layOut(width) {
  const last = pool.runs.at(-1);
  const top = last.state === "free" ? last.first : pool.n_pages;
  const wanted = Math.min(pool.n_pages, 2 ** Math.ceil(Math.log2(Math.max(256, top))));
  const room = (pitch) => Math.floor(width / pitch) * Math.floor(HEIGHT / pitch);
  let pitch = MOST_PITCH;
  while (pitch > LEAST_PITCH && room(pitch) < wanted) pitch--;
  const [perCell, columns] = [Math.ceil(wanted / room(pitch)), Math.floor(width / pitch)];
  const rows = Math.ceil(wanted / perCell / columns);
  const cells = Math.min(rows * columns, Math.ceil(pool.n_pages / perCell));
  return { pitch: width / columns, perCell, columns, rows, cells };
}

function restingCaption() {
  const shown = grid.cells * grid.perCell;
  const scale = `A square is ${counted(grid.perCell * pool.page_tokens, "token")}.`;
  return shown < pool.n_pages
    ? `${scale} The last ${whole(pool.n_pages - shown)} pages are free and not drawn.`
    : scale;
}

function paint() {
  const width = canvas.clientWidth;
  if (!pool || width < MOST_PITCH) return;
  grid = layOut(width);
  const { pitch, perCell, columns, rows, cells } = grid;
  canvas.style.height = `${Math.round(rows * pitch)}px`;
  [canvas.width, canvas.height] = [width, rows * pitch].map((side) => Math.round(side * devicePixelRatio));
  const pen = canvas.getContext("2d");
  const colourOf = (state) => getComputedStyle(byId("legend").querySelector(`.${state}`)).backgroundColor;
  const colours = { shared: colourOf("shared"), idle: colourOf("idle"), free: colourOf("free") };
  const edge = (place) => Math.round(place * pitch * devicePixelRatio);
  const gap = Math.round((pitch > 9 ? 2 : 1) * devicePixelRatio);
  for (const { first, count, state, slots } of pool.runs) {
    const marked = slots.includes(singledOut);
    pen.fillStyle = marked ? slotColour(singledOut) : (colours[state] ?? slotColour(slots[0] ?? 0));
    pen.globalAlpha = singledOut === null || marked || state === "free" ? 1 : 0.2;
    // Where a square is several pages, its first one stands for them.
    for (let cell = Math.ceil(first / perCell); cell < cells && cell * perCell < first + count; cell++) {
      const [column, row] = [cell % columns, Math.floor(cell / columns)];
      pen.fillRect(edge(column), edge(row), edge(column + 1) - edge(column) - gap, edge(row + 1) - edge(row) - gap);
    }
  }
  if (!canvas.matches(":hover")) setText(byId("map-caption"), restingCaption());
}

function describe({ offsetX, offsetY }) {
  if (!grid) return;
  const page = (Math.floor(offsetY / grid.pitch) * grid.columns + Math.floor(offsetX / grid.pitch)) * grid.perCell;
  const run = pool.runs.find(({ first, count }) => page >= first && page < first + count);
  if (!run) return setText(byId("map-caption"), restingCaption());
  const { slots, state } = run;
  const more = slots.length > 6 ? ` and ${slots.length - 6} more` : "";
  const owners = `slot${slots.length === 1 ? "" : "s"} ${slots.slice(0, 6).join(", ")}${more}`;
  const idle = slots.length ? `idle, from ${owners}` : "idle, kept for reuse";
  const text = { private: `used by ${owners}`, shared: `shared by ${owners}`, idle, free: "free" }[state];
  setText(byId("map-caption"), `Page ${whole(page)}: ${text}.`);
}

/** Shows one slot's pages, or with null everyone's. */
export function singleOut(id) {
  if (id === singledOut) return;
  singledOut = id;
  paint();
}

export function showPool(latest) {
  pool = latest;
  const states = Object.keys(LABELS);
  states.forEach((state, place) => setText(byId("legend").children[place].lastChild, whole(pool.pages[state])));
  const tokens = counted(pool.n_pages * pool.page_tokens, "token");
  setText(
    byId("pool-summary"),
    `${tokens} in ${counted(pool.n_pages, "page")}, ${percent(pool.fragmentation)} fragmented`,
  );
  canvas.ariaLabel = `Map of the pool's pages: ${states.map((state) => `${pool.pages[state]} ${state}`).join(", ")}`;
  paint();
}

export function startMap() {
  const entries = Object.entries(LABELS).map(([state, label]) => h("li", {}, h("i", { class: state }), label, h("b")));
  byId("legend").append(...entries);
  canvas.addEventListener("pointermove", describe);
  canvas.addEventListener("pointerdown", describe);
  canvas.addEventListener("pointerleave", () => grid && setText(byId("map-caption"), restingCaption()));
  addEventListener("resize", paint);
  addEventListener("looks", paint);
}
