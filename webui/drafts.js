// Keeps the attachments of unsent messages, so that they outlast a reload.
// They are too large for the tab's own storage, which therefore has only their ids.

import { newId } from "./format.js";
import { thisTab } from "./local.js";
import * as store from "./store.js";

const known = new Map(); // attachments by id

const idsOf = (draft) => thisTab.get(`attached.${draft}`) ?? [];
const setIds = (draft, ids) => thisTab.set(`attached.${draft}`, ids.length ? ids : null);

export const attachedTo = (draft) => idsOf(draft).flatMap((id) => known.get(id) ?? []);

export const isRestored = (draft) => idsOf(draft).every((id) => known.has(id));

/** Reads a draft's attachments from the store, and returns how many of them are gone. */
export async function restore(draft) {
  const unknown = idsOf(draft).filter((id) => !known.has(id));
  for (const { id, file } of await store.loadUnsent(unknown).catch(() => [])) known.set(id, file);
  const kept = idsOf(draft).filter((id) => known.has(id));
  const gone = idsOf(draft).length - kept.length;
  setIds(draft, kept);
  return gone;
}

/** Adds an attachment. If the store refuses it, this throws, and the attachment lasts until a reload. */
export async function attach(draft, file) {
  const id = newId();
  known.set(id, file);
  setIds(draft, [...idsOf(draft), id]);
  await store.saveUnsent(id, file);
}

export function detach(draft, files) {
  const ids = idsOf(draft).filter((id) => files.includes(known.get(id)));
  if (!ids.length) return;
  setIds(
    draft,
    idsOf(draft).filter((id) => !ids.includes(id)),
  );
  ids.forEach((id) => known.delete(id));
  store.removeUnsent(ids).catch(() => {}); // what is left there expires
}

export function move(from, to) {
  setIds(to, [...idsOf(to), ...idsOf(from)]);
  setIds(from, []);
}
