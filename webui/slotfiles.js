// Saves, restores and erases slots, and lists the saved files.

import { ask, field, sentence, toast } from "./dialogs.js";
import { byId, h, setText, tool } from "./dom.js";
import { counted, duration, size } from "./figures.js";
import { models } from "./models.js";

const WHEN = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short" });
let files = [];
let drawn = null;

const act = (id, action, filename, conversation) =>
  models.call(`slots/${id}?action=${action}`, { method: "POST", body: { filename, id_conversation: conversation } });
const waitNote = ({ ours }) => (ours ? " The slot is busy, so this waits for its request to end." : "");

function fileRow({ filename, n_tokens: tokens, n_bytes: bytes, modified, problem, read_only: readOnly }) {
  const facts = [tokens !== null && counted(tokens, "token"), size(bytes), readOnly && "no owner, so read-only"];
  const about = h(
    "div",
    {},
    h("bdi", {}, filename),
    h("small", {}, facts.filter(Boolean).join(" · ")),
    h("small", {}, WHEN.format(1000 * modified)),
  );
  if (problem) about.append(h("small", { class: "problem" }, sentence(problem)));
  return h("li", {}, about, readOnly ? [] : tool("bin", `Delete ${filename}`, () => deleteFile(filename)));
}

export async function refreshFiles() {
  let note = "Start the server with --slot-save-path DIR to save, restore and erase slots.";
  files = [];
  if (models.props?.endpoint_slot_actions) {
    try {
      files = (await models.call("slots/files")).files.sort((one, other) => other.modified - one.modified);
      note = files.length ? "" : "None yet. Saving a slot writes its tokens and KV to a file on the server.";
    } catch (error) {
      note = error.message;
    }
  }
  setText(byId("saved-note"), note);
  if (drawn !== JSON.stringify(files)) byId("saved-files").replaceChildren(...files.map(fileRow));
  drawn = JSON.stringify(files);
}

function deleteFile(name) {
  ask({
    title: "Delete this file?",
    text: `“${name}” will be gone from the server.`,
    confirm: "Delete",
    danger: true,
    act: () => models.call(`slots/files/${encodeURIComponent(name)}`, { method: "DELETE" }).then(refreshFiles),
  });
}

export function saveSlot(slot) {
  const name = h("input", { value: `slot-${slot.id}.bin`, required: true, spellcheck: "false" });
  const warning = h("p", { class: "aside", role: "status" });
  const warn = () =>
    setText(
      warning,
      files.some((file) => file.filename === name.value.trim() && !file.read_only) ? "This replaces the saved file of that name." : "",
    );
  name.addEventListener("input", warn);
  warn();
  async function save() {
    const saved = await act(slot.id, "save", name.value.trim(), slot.id_conversation);
    toast(
      `Saved ${counted(saved.n_saved, "token")} to “${saved.filename}” in ${duration(saved.timings.save_ms / 1000)}.`,
    );
    await refreshFiles();
  }
  const text = `Its tokens and KV go to a file on the server.${waitNote(slot)}`;
  ask({ title: `Save slot ${slot.id}`, text, fields: [field("File name", name), warning], confirm: "Save", act: save });
}

export async function restoreSlot(slot) {
  await refreshFiles();
  if (!files.length) return toast("There is no saved file to restore. Save a slot first.");
  const choice = h(
    "select",
    {},
    files.map(({ filename }) => h("option", { value: filename }, filename)),
  );
  async function restore() {
    const { n_restored: tokens, n_computed: computed, timings } = await act(slot.id, "restore", choice.value);
    const again = computed ? `; ${counted(computed, "token")} had to be computed again` : "";
    toast(`Restored ${counted(tokens, "token")} to slot ${slot.id} in ${duration(timings.restore_ms / 1000)}${again}.`);
  }
  const text = `The file replaces what the slot holds.${waitNote(slot)}`;
  ask({
    title: `Restore slot ${slot.id}`,
    text,
    fields: [field("Saved file", choice)],
    confirm: "Restore",
    act: restore,
  });
}

export function eraseSlot(slot) {
  ask({
    title: `Erase slot ${slot.id}?`,
    text: `The server forgets this slot's conversation. Saved files and your chats stay.${waitNote(slot)}`,
    confirm: "Erase",
    danger: true,
    act: async () => toast(`Erased ${counted((await act(slot.id, "erase")).n_erased, "token")} from slot ${slot.id}.`),
  });
}
