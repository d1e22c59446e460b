// Holds one chat in memory, as a tree of messages and the branch that this tab shows.

import { complain } from "./dialogs.js";
import { byAge, newId } from "./format.js";
import * as store from "./store.js";

const TITLE_LENGTH = 60;

function titleOf({ content, files }) {
  const letters = [...(content.trim().slice(0, 400).split("\n")[0] || files[0].name)];
  return letters.length > TITLE_LENGTH ? `${letters.slice(0, TITLE_LENGTH).join("").trimEnd()}…` : letters.join("");
}

/** Quotes an attached file, inside a fence that is longer than any in the file. */
function quoted({ name, text }) {
  const fence = "`".repeat((text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length + 1), 3));
  return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

function forModel({ role, content, reasoning, files = [] }) {
  const text = [...files.filter(({ image }) => !image).map(quoted), content].filter(Boolean).join("\n\n");
  const images = files.flatMap(({ image }) => (image ? [{ type: "image_url", image_url: { url: image } }] : []));
  const parts = text ? [...images, { type: "text", text }] : images;
  return { role, content: images.length ? parts : text, reasoning_content: reasoning || undefined };
}

export class Conversation {
  record = { id: newId(), title: "", created: Date.now(), updated: Date.now() };
  messages = new Map();
  leaf = undefined;
  stored = false;
  reply = null; // the one that this tab is writing
  problem = null; // with the last one
  #own = new Set(); // ids of the messages made here, which are newer than their stored copies
  #unsaved = new Set();

  get id() {
    return this.record.id;
  }

  /** Takes in what the store has, and stays on this tab's branch. */
  absorb({ record, messages }) {
    for (const message of messages) if (!this.#own.has(message.id)) this.messages.set(message.id, message);
    [this.record, this.stored] = [record, true];
    this.follow(this.leaf ?? record.leaf);
  }

  /** Lists each message's answers, oldest first. First messages are under `undefined`. */
  children() {
    const children = new Map();
    for (const message of [...this.messages.values()].sort(byAge)) {
      if (!children.has(message.parent)) children.set(message.parent, []);
      children.get(message.parent).push(message);
    }
    return children;
  }

  /** Shows the newest branch through a message. */
  follow(id) {
    const children = this.children();
    this.leaf = this.messages.has(id) ? id : undefined;
    while (children.has(this.leaf)) this.leaf = children.get(this.leaf).at(-1).id;
  }

  path(end = this.leaf) {
    const path = [];
    for (let message = this.messages.get(end); message; message = this.messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** Says how many turns of a branch are left out. A branch too short for the dropped turns is sent whole. */
  dropped(path) {
    const starts = path.flatMap(({ role }, place) => (role === "user" ? [place] : []));
    const turns = this.record.dropped < starts.length ? this.record.dropped : 0;
    return { turns, firstKept: turns && starts[turns] };
  }

  /** Gives the messages that the model is sent, up to this one. */
  history(end) {
    const path = this.path(end);
    return path.slice(this.dropped(path).firstKept).map(forModel);
  }

  add(fields) {
    // Later than all the others even if the clock went back, since an export lists parents first.
    const created = [...this.messages.values()].reduce((time, each) => Math.max(time, each.created + 1), Date.now());
    const message = { ...fields, id: newId(), created };
    this.record.title ||= message.role === "user" ? titleOf(message) : "";
    this.messages.set(message.id, message);
    this.#own.add(message.id);
    this.leaf = message.id;
    return message;
  }

  /** Removes a reply that never began, and so was never saved. */
  discard(message, leaf) {
    this.messages.delete(message.id);
    this.follow(leaf);
  }

  /** Saves the chat and a message, with whatever an earlier save failed to write. */
  async save(message) {
    const added = [...this.#unsaved.add(message)];
    const changes = { updated: Date.now(), leaf: this.leaf };
    try {
      await store.save(this.id, { fresh: this.stored ? null : this.record, changes, added });
      this.stored = true;
      added.forEach((each) => this.#unsaved.delete(each));
    } catch (error) {
      complain(error);
    }
  }

  change(changes) {
    Object.assign(this.record, changes);
    return store.save(this.id, { changes }).catch(complain);
  }
}
