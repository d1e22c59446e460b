// Converts the chats that llama-server's page exports. Each is a `conv` and its `messages`, which form a tree.

import { checkedChat, damaged, isImage, isObject } from "./format.js";

const INLINE_REASONING = /^\s*(?:<think>|<<<reasoning_content_start>>>)(.*?)(?:<\/think>|<<<reasoning_content_end>>>)/s;

export const isLlamaChat = (value) => isObject(value?.conv) && Array.isArray(value.messages);

/** Gathers the chats of a JSON Lines export, in which a session's line is followed by those of its messages. */
export function sessionsOf(records) {
  const chats = [];
  for (const record of records) {
    if (record?.type === "session") chats.push({ conv: record, messages: [] });
    else if (record?.type === "message" || record?.message) chats.at(-1).messages.push(record.message);
  }
  return chats;
}

function filesOf(extra, leftOut) {
  const { name = "attachment", content, base64Url, images, processedAsImages } = extra ?? {};
  const pictures = processedAsImages && Array.isArray(images) ? images : [base64Url];
  if (pictures.length && pictures.every(isImage)) return pictures.map((image) => ({ name, image }));
  if (typeof content === "string") return [{ name, text: content }];
  leftOut.push(name);
  return [];
}

function statsOf({ timings }) {
  if (!isObject(timings)) return undefined;
  const amount = (name) => (Number.isFinite(timings[name]) ? Math.max(0, timings[name]) : 0);
  return {
    prompt: amount("cache_n") + amount("prompt_n"),
    reused: amount("cache_n"),
    written: amount("predicted_n"),
    wait: amount("prompt_ms") / 1000,
    seconds: amount("predicted_ms") / 1000,
  };
}

/** Gives a reply's fields. This page calls no tools, so calls and their results become text. */
function replyOf(message) {
  const { role, content, toolCalls, model } = message;
  if (typeof content !== "string") return { content };
  const indented = (text) => text.replace(/^/gm, "    ");
  if (role === "tool") return { content: `The tool answered:\n\n${indented(content)}`, ending: "eos" };
  const [marked = "", inline] = content.match(INLINE_REASONING) ?? [];
  const calls = typeof toolCalls === "string" ? toolCalls : toolCalls?.length && JSON.stringify(toolCalls);
  const text = marked ? content.slice(marked.length).trimStart() : content;
  const parts = [text, calls && `Tool calls:\n\n${indented(calls)}`];
  const reasoning = message.reasoningContent || message.thinking || inline?.trim();
  return { content: parts.filter(Boolean).join("\n\n"), reasoning, model, ending: "eos", stats: statsOf(message) };
}

/** Lists messages with each after its parent. Those with no `parent` at all are from before branches. */
function inOrder(messages, where) {
  if (messages.some((each) => each?.id == null)) throw damaged(where, "has a message with no “id”");
  const ids = new Set(messages.map(({ id }) => id));
  if (ids.size < messages.length) throw damaged(where, "has two messages with one “id”");
  const children = new Map();
  let previous;
  for (const message of messages.toSorted((one, other) => one.timestamp - other.timestamp)) {
    const named = "parent" in message ? message.parent : previous;
    const parent = ids.has(named) ? named : null;
    if (!children.has(parent)) children.set(parent, []);
    children.get(parent).push({ ...message, parent });
    previous = message.id;
  }
  const ordered = children.get(null) ?? [];
  for (const { id } of ordered) ordered.push(...(children.get(id) ?? []));
  if (ordered.length < messages.length) throw damaged(where, "has messages that answer each other");
  return ordered;
}

/** Converts a chat, and adds to `leftOut` the names of the attachments that this page cannot hold. */
export function fromLlama({ conv, messages }, place, leftOut) {
  if (!Number.isFinite(conv.lastModified)) throw damaged(`chat ${place + 1}`, "has a wrong “lastModified”");
  const converted = [];
  const ends = new Map(); // for each message, the last converted one on its branch, and the system prompt there
  for (const message of inOrder(messages, `chat ${place + 1}`)) {
    const { last, system } = ends.get(message.parent) ?? {};
    if (message.role === "system" || message.type === "root") {
      ends.set(message.id, { last, system: message.content || system });
      continue;
    }
    const files = (Array.isArray(message.extra) ? message.extra : []).flatMap((extra) => filesOf(extra, leftOut));
    const fields =
      message.role === "user"
        ? { role: "user", content: message.content, files: files.length ? files : undefined }
        : { role: message.role === "tool" ? "assistant" : message.role, ...replyOf(message) };
    if (message.role !== "user") leftOut.push(...files.map(({ name }) => name));
    const created = Math.max(message.timestamp, last ? last.created + 1 : 0);
    converted.push({ ...fields, id: String(message.id), parent: last?.id, created });
    ends.set(message.id, { last: converted.at(-1), system });
  }
  const { last, system } = ends.get(conv.currNode) ?? [...ends.values()].at(-1) ?? {};
  const chat = {
    id: conv.id,
    title: conv.name ?? "",
    created: converted[0]?.created ?? conv.lastModified,
    updated: converted.reduce((time, { created }) => Math.max(time, created), conv.lastModified), // which may lag
    leaf: last?.id,
    settings: system ? { system } : undefined,
    messages: converted,
  };
  return checkedChat(chat, place);
}
