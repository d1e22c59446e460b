// Shows the list of chats, with search, export and import.

import { complain, toast } from "./dialogs.js";
import { button, byId, h, setChildren, setText } from "./dom.js";
import { whole } from "./figures.js";
import { download, onChosen } from "./files.js";
import { exportText } from "./format.js";
import { importFile } from "./importing.js";
import { closeIndex, openIndex, search } from "./search.js";
import * as store from "./store.js";

const SEARCH_PAUSE_MS = 120;
const ROWS = 200; // at a time, since laying out thousands at each save would hold up typing and streaming
const PERIODS = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Last 7 days", 7],
  ["Last 30 days", 30],
];
const narrow = matchMedia("(max-width: 800px)");
let links = new Map();
let [isDrawing, isStale] = [false, false];
let midnightTimer = 0;
let mostRows = ROWS;
const more = button("", showMore, { class: "row" });

const midnight = (daysAgo) => new Date().setHours(-24 * daysAgo, 0, 0, 0);
const typed = () => byId("search").value.trim();

function periodOf(time) {
  return PERIODS.find(([, days]) => time >= midnight(days))?.[0] ?? "Older";
}

function linkTo({ id, title, hit, excerpt = "" }) {
  const link = links.get(id) ?? h("a", { class: "row" }, h("span", { dir: "auto" }), h("small"));
  const href = hit ? `#/chat/${id}/${hit}` : `#/chat/${id}`;
  if (link.hash !== href) link.href = href;
  setText(link.firstChild, title || "Untitled");
  setText(link.lastChild, excerpt);
  link.title = title;
  return link;
}

/** Draws the list. A change meanwhile has it drawn again afterwards, so that a stream of changes cannot starve it. */
async function draw() {
  isStale = true;
  if (isDrawing) return;
  isDrawing = true;
  while (isStale) {
    isStale = false;
    await drawFor(typed());
  }
  isDrawing = false;
  clearTimeout(midnightTimer);
  midnightTimer = setTimeout(draw, midnight(-1) - Date.now());
}

async function drawFor(query) {
  let records = [];
  let note = query ? "No chat has these words." : "Your chats will be listed here.";
  try {
    records = await (query ? search(query) : store.list());
  } catch (error) {
    note = error.message;
  }
  if (query !== typed()) return;
  const left = records.splice(mostRows).length;
  setText(more, `Show more (${whole(left)} left)`);
  links = new Map(records.map((record) => [record.id, linkTo(record)]));
  const periods = records.map(({ updated }) => periodOf(updated));
  const rows = records.flatMap(({ id }, place) =>
    periods[place] === periods[place - 1] ? [links.get(id)] : [h("h2", {}, periods[place]), links.get(id)],
  );
  if (left) rows.push(more);
  setChildren(byId("chats"), rows.length ? rows : [h("p", { class: "aside" }, note)]);
  markCurrent();
}

async function showMore() {
  const firstNew = mostRows;
  mostRows += ROWS;
  await draw();
  [...links.values()][firstNew]?.focus();
}

async function openFirstHit(event) {
  if (event.key !== "Enter" || event.isComposing || !typed()) return;
  event.preventDefault();
  const query = typed();
  await drawFor(query);
  if (query === typed()) links.values().next().value?.click();
}

export function markCurrent() {
  const pageOf = (hash) => hash.split("/", 3).join("/");
  const current = pageOf(location.hash || "#/");
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = pageOf(link.hash) === current ? "page" : null;
  }
}

export function exportChats(chats, name) {
  download(`${name.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat"}.json`, exportText(chats));
}

async function exportAll() {
  const chats = await store.loadAll();
  const today = new Date(Date.now() - new Date().getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
  if (chats.length) exportChats(chats, `llmsrv chats ${today}`);
  else toast("There is no chat to export yet.");
}

/** Opens or closes the sidebar, which on a narrow screen is a drawer over the page. */
export function setDrawer(open) {
  const [was, now] = [byId("main").inert, open && narrow.matches];
  document.body.classList.toggle("drawer-open", now);
  byId("main").inert = now;
  byId("open-sidebar").ariaExpanded = String(now);
  if (now !== was) byId(now ? "close-sidebar" : "open-sidebar").focus();
}

export function startSidebar() {
  let timer = 0;
  byId("search").addEventListener("input", () => {
    mostRows = ROWS;
    clearTimeout(timer);
    timer = setTimeout(draw, SEARCH_PAUSE_MS);
  });
  byId("search").addEventListener("keydown", openFirstHit);
  byId("search").addEventListener("focus", () => openIndex().catch(() => {})); // a search tells of a failure
  byId("search").addEventListener("blur", () => typed() || closeIndex());
  byId("export-all").addEventListener("click", () => exportAll().catch(complain));
  byId("import").addEventListener("click", () => byId("import-file").click());
  onChosen(byId("import-file"), ([file]) => file && importFile(file).catch(complain));
  byId("open-sidebar").addEventListener("click", () => setDrawer(true));
  for (const id of ["close-sidebar", "scrim"]) byId(id).addEventListener("click", () => setDrawer(false));
  byId("sidebar").addEventListener("click", ({ target }) => target.closest("a") && setDrawer(false));
  byId("sidebar").addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    if (byId("main").inert || (event.target.id === "search" && typed())) event.stopPropagation(); // no reply stops
    setDrawer(false);
  });
  document.addEventListener("visibilitychange", () => document.hidden || draw()); // timers stand still in a sleep
  narrow.addEventListener("change", () => setDrawer(false));
  store.onChange(draw);
  draw();
}
