// Saves, restores and erases slots, from the slots page or from a chat.
//
// A chat's record has the `conversation` id that its `lastReply` left in a slot, and the `slotFile` it was saved to.

import { ask, field, toast } from "./dialogs.js";
import { h, setText } from "./dom.js";
import { counted, duration } from "./figures.js";
import { models } from "./models.js";
import { refreshFiles } from "./slotfiles.js";
import * as store from "./store.js";

const storedChats = () => store.list().catch(() => []);
const isFileOf = ({ slotFile }, file) => slotFile?.filename === file.filename && slotFile.modified === file.modified;
const holding = ({ chat }) => (chat ? ` The slot holds the chat “${chat.title}”.` : "");

/** Gives the server's overview. Each slot says whether it `isOurs`, and which `chat` of this browser it holds. */
export async function overview(signal) {
  const [now, chats] = await Promise.all([models.call("slots/overview", { signal }), storedChats()]);
  const held = new Map(chats.filter((chat) => chat.conversation).map((chat) => [chat.conversation, chat]));
  const slots = now.slots.map((slot) => {
    const chat = held.get(slot.id_conversation);
    const isOurs = ["writing", "reading", "waiting"].includes(slot.state); // it is running a request of this tenant
    return { ...slot, isOurs, chat: chat && { id: chat.id, title: chat.title, lastReply: chat.lastReply } };
  });
  return { ...now, slots };
}

/** Runs an action. With a `conversation`, the slot must still hold that. Hanging up withdraws it on the server. */
async function run(action, { id, id_conversation: conversation }, filename, { signal, say }) {
  const now = (await overview(signal)).slots[id];
  const replaced = new Error(`Slot ${id} holds another conversation by now, so nothing was done.`);
  if (conversation && now?.id_conversation !== conversation) throw replaced;
  if (now?.isOurs) say(`Waiting for the request in slot ${id} to end. Cancel withdraws this.`);
  else if (now?.state === "busy") say("Waiting for the server. Cancel withdraws this.");
  const body = action === "restore" ? { filename } : { filename, id_conversation: conversation };
  return models.call(`slots/${id}?action=${action}`, { method: "POST", body, signal }).catch((error) => {
    throw error.message.includes("does not hold that conversation") ? replaced : error;
  });
}

export function saveSlot(slot, note = "") {
  const words = [...(slot.chat?.title.match(/[\p{L}\p{N}]+/gu)?.join("-") ?? "")].slice(0, 40).join("");
  const name = h("input", { value: `${words || `slot-${slot.id}`}.bin`, required: true, spellcheck: "false" });
  const warning = h("p", { class: "warning", role: "status" });
  let files = [];
  const named = (filename) => files.find((file) => file.filename === filename && !file.read_only);
  const warn = () => setText(warning, named(name.value.trim()) ? "This replaces the saved file of that name." : "");
  async function look() {
    files = await refreshFiles();
    warn();
  }
  async function act(dialog) {
    const [filename, wasWarned] = [name.value.trim(), Boolean(warning.textContent)];
    await look();
    if (named(filename) && !wasWarned) throw new Error("Nothing was saved yet. Save again to replace it.");
    const { n_saved: tokens, timings } = await run("save", slot, filename, dialog);
    toast(`Saved ${counted(tokens, "token")} to “${filename}” in ${duration(timings.save_ms / 1000)}.`);
    const { modified } = (await refreshFiles().catch(() => [])).find((file) => file.filename === filename) ?? {};
    const slotFile = { filename, modified, lastReply: slot.chat?.lastReply };
    if (slot.chat) await store.save(slot.chat.id, { changes: { slotFile } });
  }
  name.addEventListener("input", warn);
  look().catch(() => {}); // saving looks again, and tells of a failure
  const text = `The tokens and KV go to a file on the server.${holding(slot)}${note}`;
  ask({ title: `Save slot ${slot.id}`, text, fields: [field("File name", name), warning], confirm: "Save", act });
}

/** Asks for the file to restore. From a `chat`, only its own file is chosen at first. */
export async function restoreSlot(slot, chat) {
  const [files, chats] = await Promise.all([refreshFiles(), storedChats()]);
  const sound = files.filter(({ problem }) => !problem);
  if (!sound.length) return toast(`There is no saved file ${files.length ? "that can be restored" : "yet"}.`);
  const ownerOf = (file) => chats.find((each) => isFileOf(each, file));
  const options = files.map((file) => {
    const note = file.problem ? "cannot be restored" : ownerOf(file)?.title;
    const label = note ? `${file.filename} (${note})` : file.filename;
    return h("option", { value: file.filename, disabled: Boolean(file.problem) }, label);
  });
  const choice = h("select", { required: true }, h("option", { value: "", hidden: true }, "Choose a file"), options);
  choice.value = sound.find((file) => !chat || ownerOf(file)?.id === chat.id)?.filename ?? "";
  async function act(dialog) {
    const filename = choice.value;
    const file = (await refreshFiles()).find((each) => each.filename === filename);
    const done = await run("restore", { id: slot.id }, filename, dialog);
    const again = done.n_computed ? `; ${counted(done.n_computed, "token")} had to be computed again` : "";
    const time = duration(done.timings.restore_ms / 1000);
    toast(`Restored ${counted(done.n_restored, "token")} to slot ${slot.id} in ${time}${again}.`);
    const owner = file && ownerOf(file);
    const changes = { conversation: done.id_conversation, lastReply: owner?.slotFile.lastReply };
    if (owner) await store.save(owner.id, { changes });
  }
  const text = slot.n_tokens ? `The file replaces this slot's conversation.${holding(slot)}` : "The slot is empty.";
  ask({ title: `Restore slot ${slot.id}`, text, fields: [field("Saved file", choice)], confirm: "Restore", act });
}

export function eraseSlot(slot) {
  async function act(dialog) {
    const { n_erased: tokens } = await run("erase", slot, undefined, dialog);
    toast(`Erased ${counted(tokens, "token")} from slot ${slot.id}.`);
  }
  const text = `The server forgets this slot's conversation.${holding(slot)} Saved files and your chats stay.`;
  ask({ title: `Erase slot ${slot.id}?`, text, confirm: "Erase", danger: true, act });
}

export async function saveChat(chat) {
  const slot = (await overview()).slots.find((each) => each.chat?.id === chat.id);
  if (!slot) return toast("No slot holds this chat now. Get a reply in it, and then save.");
  const isShown = chat.path().some(({ id }) => id === slot.chat.lastReply);
  saveSlot(slot, isShown ? "" : " That is the version which was answered last, and not the one on the page.");
}

/** Restores to the slot that holds the chat, or else to the one where that costs least. */
export async function restoreChat(chat) {
  const cost = (slot) =>
    slot.chat?.id === chat.id ? -1 : 4 * slot.isOurs + 2 * Boolean(slot.chat) + (slot.n_tokens > 0);
  const { slots } = await overview();
  if (!slots.length) return toast("The model is not loaded. Load it first.");
  await restoreSlot(slots.sort((one, other) => cost(one) - cost(other))[0], chat);
}
