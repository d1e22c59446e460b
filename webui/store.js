// Stores chats in IndexedDB. Each message is a record that only the tab that made it writes, and a chat's own record
// changes field by field within a transaction. So two tabs in one chat make branches, and lose nothing.

import { VERSION } from "./format.js";

const UNSENT_MS = 30 * 24 * 3600 * 1000; // then the attachments of a draft are deleted, since its tab may be gone
const otherTabs = new BroadcastChannel("llmsrv.chats");
const listeners = [];
let opening = null;

/** Adds a listener, which gets a chat's id, or null for any, and whether another tab made the change. */
export const onChange = (listener) => listeners.push(listener);

otherTabs.onmessage = ({ data }) => listeners.forEach((listener) => listener(data, true));

function changed(id) {
  otherTabs.postMessage(id);
  listeners.forEach((listener) => listener(id, false));
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("llmsrv", VERSION);
  request.onupgradeneeded = ({ oldVersion }) => {
    if (oldVersion < 1) {
      request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("messages", { keyPath: ["chat", "id"] });
    }
    request.result.createObjectStore("unsent", { keyPath: "id" }).createIndex("saved", "saved");
  };
  const database = await result(request);
  database.onversionchange = () => database.close();
  const unsent = database.transaction("unsent", "readwrite").objectStore("unsent");
  const expired = unsent.index("saved").getAllKeys(IDBKeyRange.upperBound(Date.now() - UNSENT_MS));
  expired.onsuccess = () => expired.result.forEach((id) => unsent.delete(id));
  return database;
}

const PROBLEMS = {
  VersionError: "A newer llmsrv stored the chats in this browser. Update this one to use them.",
  QuotaExceededError: "The browser's storage is full, so chats are not saved. Export some, then delete them.",
};

async function transact(mode, work, names = ["chats", "messages"]) {
  try {
    const transaction = (await (opening ??= open())).transaction(names, mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return (await Promise.all([work(...names.map((name) => transaction.objectStore(name))), ended]))[0];
  } catch (error) {
    opening = null;
    const usual = "The browser refuses to store chats, so they end with this tab. Allow this site to keep data.";
    throw new Error(PROBLEMS[error?.name] ?? usual, { cause: error });
  }
}

const within = (id) => IDBKeyRange.bound([id], [id, []]);
const newestFirst = (records) => records.sort((one, other) => other.updated - one.updated);

export const list = () => transact("readonly", async (chats) => newestFirst(await result(chats.getAll())));

export const load = (id) =>
  transact("readonly", async (chats, messages) => {
    const record = await result(chats.get(id));
    return record && { record, messages: await result(messages.getAll(within(id))) };
  });

export const loadAll = async () => (await Promise.all((await list()).map(({ id }) => load(id)))).filter(Boolean);

/** Saves changes to a chat. With no `fresh` record to start from, a chat that was deleted stays deleted. */
export async function save(id, { fresh, changes, added = [] }) {
  await transact("readwrite", async (chats, messages) => {
    const record = (await result(chats.get(id))) ?? fresh;
    if (!record) return;
    chats.put({ ...record, ...changes });
    for (const message of added) messages.put({ ...message, chat: id });
  });
  changed(id);
}

/** Saves a message as the page closes. No answer would come from the database, so it only writes and commits. */
export const saveOnLeaving = (id, message) =>
  transact("readwrite", (chats, messages) => {
    messages.put({ ...message, chat: id });
    messages.transaction.commit();
  });

export async function remove(id) {
  await transact("readwrite", (chats, messages) => {
    chats.delete(id);
    messages.delete(within(id));
  });
  changed(id);
}

export const saveUnsent = (id, file) =>
  transact("readwrite", (unsent) => unsent.put({ id, file, saved: Date.now() }), ["unsent"]);

export async function loadUnsent(ids) {
  const found = await transact("readonly", (unsent) => Promise.all(ids.map((id) => result(unsent.get(id)))), ["unsent"]);
  return found.filter(Boolean);
}

export const removeUnsent = (ids) =>
  transact("readwrite", (unsent) => ids.forEach((id) => unsent.delete(id)), ["unsent"]);

/** Adds the chats and messages that are missing, all or none, and returns how many chats gained something. */
export async function merge(imported) {
  const gained = await transact("readwrite", async (chats, messages) => {
    let count = 0;
    for (const { record, messages: offered } of imported) {
      const present = new Set((await result(messages.getAllKeys(within(record.id)))).map(([, id]) => id));
      const missing = offered.filter(({ id }) => !present.has(id));
      const isNew = !(await result(chats.getKey(record.id)));
      if (isNew) chats.put(record);
      for (const message of missing) messages.put({ ...message, chat: record.id });
      if (isNew || missing.length) count++;
    }
    return count;
  });
  changed(null);
  return gained;
}

/** Finds the chats that have every word, each with an `excerpt` if a word is in a message. */
export async function search(query) {
  const escaped = query
    .split(/\s+/)
    .filter(Boolean)
    .map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const words = escaped.map((word) => new RegExp(word, "iu"));
  const found = [];
  for (const { id } of await list()) {
    const chat = await load(id);
    if (!chat) continue;
    const texts = chat.messages.flatMap(({ content, files = [] }) => [
      content,
      ...files.flatMap(({ name, text }) => [name, text ?? ""]),
    ]);
    if (!words.every((word) => word.test(chat.record.title) || texts.some((text) => word.test(text)))) continue;
    const text = texts.find((each) => words[0].test(each)) ?? "";
    const start = Math.max(0, text.search(words[0]) - 12);
    found.push({ ...chat.record, excerpt: (start ? "…" : "") + text.slice(start, start + 80) });
  }
  return found;
}
