// Stores chats in IndexedDB. Each message is a record that only a copy further along replaces, and a chat's own record
// changes field by field within a transaction. So two tabs in one chat make branches, and lose nothing.

import { extendsText, hasText, isFurther, VERSION } from "./format.js";

const UNSENT_MS = 30 * 24 * 3600 * 1000; // then the attachments of a draft are deleted, since its tab may be gone
const SCAN_BATCH = 2000;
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

/** Gives every message to `take`, a batch at a time, since together their images may not fit in memory. */
export const scan = (take) =>
  transact("readonly", async (chats, messages) => {
    let batch = await result(messages.getAll(null, SCAN_BATCH));
    while (batch.length) {
      const { chat, id } = batch.at(-1);
      const next = result(messages.getAll(IDBKeyRange.lowerBound([chat, id], true), SCAN_BATCH));
      batch.forEach(take);
      batch = await next;
    }
  });

/** Gives a chat's record with some fields changed. `drops` are added to those that it has. */
export const withChanges = (record, changes) => ({
  ...record,
  ...changes,
  ...(changes.drops && { drops: { ...record.drops, ...changes.drops } }),
});

/** Saves changes to a chat. With no `fresh` record to start from, a chat that was deleted stays deleted. */
export async function save(id, { fresh, changes = {}, added = [] }) {
  await transact("readwrite", async (chats, messages) => {
    const record = (await result(chats.get(id))) ?? fresh;
    if (!record) return;
    chats.put(withChanges(record, changes));
    for (const message of added) {
      const stored = await result(messages.get([id, message.id]));
      if (!stored || isFurther(message, stored)) messages.put({ ...message, chat: id });
    }
  });
  changed(id);
}

/** Removes a reply that has no text, unless another tab has stored some. */
export async function removeEmpty(id, messageId) {
  await transact("readwrite", async (chats, messages) => {
    const stored = await result(messages.get([id, messageId]));
    if (stored && !hasText(stored)) messages.delete([id, messageId]);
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
  const read = (unsent) => Promise.all(ids.map((id) => result(unsent.get(id))));
  return (await transact("readonly", read, ["unsent"])).filter(Boolean);
}

export const removeUnsent = (ids) =>
  transact("readwrite", (unsent) => ids.forEach((id) => unsent.delete(id)), ["unsent"]);

/**
 * Gives a stored record with whatever another copy says that is newer. What no file has, such as its slot, stays.
 * Version 1 has no time for a change of title.
 */
function newerRecord(stored, offered) {
  const isLater = offered.updated > stored.updated;
  const age = (offered.changed ?? 0) - (stored.changed ?? 0);
  const [earlier, later] = isLater ? [stored, offered] : [offered, stored];
  const { updated, leaf, dropped } = later;
  const { title, settings, changed } = age > 0 || (!age && isLater) ? offered : stored;
  const drops = (earlier.drops ?? later.drops) && { ...earlier.drops, ...later.drops };
  return { ...stored, updated, leaf, dropped, drops, title, settings, changed };
}

/**
 * Takes in what is missing or newer, all or none. It returns how many chats `gained` something, and the titles of
 * those that `differ` from their copies in a way that was not taken.
 */
export async function merge(imported) {
  const outcome = { gained: 0, differ: [] };
  await transact("readwrite", async (chats, messages) => {
    for (const { record, messages: offered } of imported) {
      const stored = await result(chats.get(record.id));
      const old = stored ? await result(messages.getAll(within(record.id))) : [];
      const present = new Map(old.map((each) => [each.id, each]));
      const taken = offered.filter((each) => !present.has(each.id) || isFurther(each, present.get(each.id)));
      const merged = stored ? newerRecord(stored, record) : record;
      chats.put(merged);
      for (const message of taken) messages.put({ ...message, chat: record.id });
      if (taken.length || merged.title !== stored?.title || merged.changed !== stored.changed) outcome.gained++;
      const clashes = (one, other) => other && !extendsText(one, other) && !extendsText(other, one);
      const hasClash = offered.some((each) => clashes(each, present.get(each.id)));
      if (hasClash || merged.title !== record.title) outcome.differ.push(merged.title);
    }
  });
  changed(null);
  return outcome;
}
