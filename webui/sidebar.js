// Shows the list of chats, with search, export and import.

import { complain, toast } from "./dialogs.js";
import { byId, h, setChildren, setText } from "./dom.js";
import { counted } from "./figures.js";
import { download, onChosen, readText } from "./files.js";
import { exportText, parseExport } from "./format.js";
import * as store from "./store.js";

const MOST_IMPORT_BYTES = 256 << 20;
const SEARCH_PAUSE_MS = 120;
const PERIODS = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Last 7 days", 7],
  ["Last 30 days", 30],
];
const narrow = matchMedia("(max-width: 800px)");
let links = new Map();
let drawing = 0;

function periodOf(time) {
  const midnight = (daysAgo) => new Date().setHours(-24 * daysAgo, 0, 0, 0);
  return PERIODS.find(([, days]) => time >= midnight(days))?.[0] ?? "Older";
}

function linkTo({ id, title, excerpt = "" }) {
  const link = links.get(id) ?? h("a", { class: "row", href: `#/chat/${id}` }, h("span", { dir: "auto" }), h("small"));
  setText(link.firstChild, title || "Untitled");
  setText(link.lastChild, excerpt);
  link.title = title;
  return link;
}

async function draw() {
  const [turn, query] = [++drawing, byId("search").value.trim()];
  let records = [];
  let note = query ? "No chat has these words." : "Your chats will be listed here.";
  try {
    records = await (query ? store.search(query) : store.list());
  } catch (error) {
    note = error.message;
  }
  if (turn !== drawing) return;
  links = new Map(records.map((record) => [record.id, linkTo(record)]));
  const periods = records.map(({ updated }) => periodOf(updated));
  const rows = records.flatMap(({ id }, place) =>
    periods[place] === periods[place - 1] ? [links.get(id)] : [h("h2", {}, periods[place]), links.get(id)],
  );
  setChildren(byId("chats"), rows.length ? rows : [h("p", { class: "aside" }, note)]);
  markCurrent();
}

export function markCurrent() {
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === (location.hash || "#/") ? "page" : null;
  }
}

export function exportChats(chats, name) {
  download(`${name.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat"}.json`, exportText(chats));
}

async function exportAll() {
  const chats = await store.loadAll();
  if (chats.length) exportChats(chats, `llmsrv chats ${new Date().toISOString().slice(0, 10)}`);
  else toast("There is no chat to export yet.");
}

const NOT_IMPORTED = "Nothing was imported";

async function importFile(file) {
  const named = (error) => Promise.reject(new Error(`${NOT_IMPORTED}: “${file.name}” ${error.message}`));
  const chats = await readText(file, MOST_IMPORT_BYTES).then(parseExport).catch(named);
  const gained = await store.merge(chats);
  const rest = chats.length > gained ? ` ${counted(chats.length - gained, "chat")} had nothing new.` : "";
  toast(`Imported ${counted(gained, "chat")}.${rest}`, { settles: NOT_IMPORTED });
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
    clearTimeout(timer);
    timer = setTimeout(draw, SEARCH_PAUSE_MS);
  });
  byId("export-all").addEventListener("click", () => exportAll().catch(complain));
  byId("import").addEventListener("click", () => byId("import-file").click());
  onChosen(byId("import-file"), ([file]) => file && importFile(file).catch(complain));
  byId("open-sidebar").addEventListener("click", () => setDrawer(true));
  for (const id of ["close-sidebar", "scrim"]) byId(id).addEventListener("click", () => setDrawer(false));
  byId("sidebar").addEventListener("click", ({ target }) => target.closest("a") && setDrawer(false));
  byId("sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && setDrawer(false));
  narrow.addEventListener("change", () => setDrawer(false));
  store.onChange(draw);
  draw();
}
