// Runs the chat page: it decides which chat is shown, and what each action does to it.

import * as composer from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, ask, complain, field, toast } from "./dialogs.js";
import { button, byId, h, isComposing, isTouchOnly, setChildren, setText } from "./dom.js";
import { counted, whole } from "./figures.js";
import { MessageView } from "./message.js";
import { models } from "./models.js";
import { Reply } from "./reply.js";
import { scrollToEnd, startScrolling } from "./scroll.js";
import { server } from "./server.js";
import { openSettings, requestFor } from "./settings.js";
import { exportChats, markCurrent } from "./sidebar.js";
import * as store from "./store.js";
import { hideCard } from "./tokens.js";

const NEW = "new";
const FIGURES_MS = 1000; // faster is unreadable, and repaints far more than the line that grew
const opened = new Map(); // chats that hold something the store does not: a reply under way, or a problem
const views = new Map();
let chat = new Conversation();
let visit = 0;
let noticeFor = null;

function obstacle() {
  if (chat.reply) return "A reply is being written. Wait for it, or stop it first.";
  if (server.state === "loading") return "Not sent: the model is still loading. Your message is kept here.";
  if (server.state !== "ready") return "Not sent: there is no connection to the server. Your message is kept here.";
  if (!models.name) return "Not sent: no model is chosen. Your message is kept here.";
}

const actions = {
  regenerate: (message) => answer(message.parent),
  resume: (message) => answer(message.parent, message),
  follow(message, label) {
    chat.follow(message.id);
    chat.problem = null;
    chat.change({ leaf: chat.leaf });
    draw();
    viewOf(message).focusTool(label);
  },
  edit({ role, parent, files, reasoning, model }, content, close) {
    if (!content.trim() && !files?.length) return "The message is empty. Write something, or cancel.";
    const problem = (role === "user" || chat.reply) && obstacle();
    if (problem) return problem;
    close();
    const message = chat.add({
      role,
      parent,
      content,
      ...(role === "user" ? { files } : { reasoning, model, ending: "edited" }),
    });
    chat.problem = null;
    chat.save(message);
    if (role === "user") answer(message.id);
    else draw();
    focusInput();
  },
};

function focusInput() {
  if (!isTouchOnly() && !document.querySelector("dialog[open]")) byId("input").focus();
}

function viewOf(message) {
  const key = `${chat.id}/${message.id}`; // imported chats may use the same ids
  if (!views.has(key)) views.set(key, new MessageView(message, actions));
  return views.get(key);
}

function send(content, files) {
  const problem = obstacle();
  if (problem) return problem;
  const message = chat.add({ role: "user", parent: chat.leaf, content, files: files.length ? files : undefined });
  composer.clearDraft();
  chat.save(message);
  if (!message.parent) {
    history.pushState(null, "", `#/chat/${chat.id}`);
    composer.openDraft(chat.id);
    markCurrent();
  }
  answer(message.id);
}

async function answer(parent, resumed) {
  const own = chat;
  if (own.reply) return;
  const request = () => requestFor(own.history(resumed?.id ?? parent));
  const reply = new Reply(own, parent, resumed);
  const view = viewOf(reply.message);
  [own.reply, own.problem] = [reply, null];
  opened.set(own.id, own);
  draw();
  scrollToEnd();
  if (document.activeElement === document.body) focusInput();
  announce("Writing a reply.");
  let figuresDue = 0;
  try {
    await reply.write(request, (news) => {
      view.grow(news);
      if (performance.now() < figuresDue) return;
      figuresDue = performance.now() + FIGURES_MS;
      view.drawStats();
      if (own === chat) drawContext();
    });
    announce(`Reply: ${reply.message.content.slice(0, 1000)}`);
    if (reply.message.ending === "window") {
      await offerRoom(own, "The reply filled the context.", parent, reply.message.content ? reply.message : undefined);
    }
  } catch (error) {
    const { type, n_prompt_tokens: tokens, n_ctx: contextLength } = error.details ?? {};
    const begun = own.messages.has(reply.message.id) && reply.message.content;
    if (type === "exceed_context_size_error") {
      const count = `${error.message.includes("(at least ") ? "at least " : ""}${whole(tokens)}`;
      const cause = `This chat has ${count} tokens, and the context holds ${whole(contextLength)}.`;
      await offerRoom(own, cause, parent, resumed);
    } else {
      const choices = begun ? [] : [["Try again", () => answer(parent, resumed)]];
      if (error.code === 400 || error.code === undefined) choices.push(["Open settings", openSettings]);
      own.problem = (error.code === 400 && refusedImage(own, error.message, request)) || {
        text: error.code === 400 ? `The server refused the request. ${error.message}` : error.message,
        choices,
      };
    }
  }
  own.reply = null;
  if (!own.problem && own.stored) opened.delete(own.id);
  draw();
}

/** Words a refusal of an image with its file's name, and offers to remove it. Any other refusal gives nothing. */
function refusedImage(own, refusal, request) {
  const [, place, part, cause] = refusal.match(/^“messages\[(\d+)\]\.content\[(\d+)\]” (.*?)\.?$/) ?? [];
  const url = cause && request().messages[place]?.content[part]?.image_url?.url;
  const isRefused = ({ image }) => url && image === url;
  const message = own.path().findLast(({ files }) => files?.some(isRefused));
  if (!message) return;
  return {
    text: `“${message.files.find(isRefused).name}” ${cause}. To go on without it, edit its message and remove it.`,
    choices: [["Edit that message", () => viewOf(message).edit()]],
  };
}

/** Offers to leave out the oldest whole turns. They stay in the chat. */
async function offerRoom(own, cause, parent, resumed) {
  const end = resumed?.id ?? parent;
  const asked = async () => server.start("fit", requestFor(own.history(end))).done;
  const { turns } = await asked().catch(() => ({}));
  if (!turns) {
    const hint =
      "There is no older turn whose dropping would make room. Shorten the message, or start llmsrv with a larger -c.";
    own.problem =
      turns === undefined
        ? { text: cause, choices: [["Try again", () => answer(parent, resumed)]] }
        : { text: `${cause} ${hint}`, choices: [] };
    return;
  }
  async function drop() {
    await own.change({ dropped: own.dropped(own.path(end)).turns + turns });
    if (own === chat) answer(parent, resumed);
  }
  const label = `Drop the oldest ${turns === 1 ? "turn" : counted(turns, "turn")} and go on`;
  own.problem = {
    text: `${cause} Dropped turns stay on this page, but the model no longer sees them.`,
    choices: [[label, drop]],
  };
}

function drawContext() {
  const { prompt = 0, written = 0, shifted = 0 } = chat.path().findLast(({ stats }) => stats)?.stats ?? {};
  composer.showContext(prompt + written - shifted, models.props?.default_generation_settings.n_ctx);
}

function drawNotice(last) {
  const unanswered = last?.role === "user" && !chat.reply;
  const subject = chat.problem ?? (unanswered ? last.id : null);
  if (subject === noticeFor) return;
  noticeFor = subject;
  const { text, choices } = chat.problem ?? {
    text: "This message has no reply yet.",
    choices: [["Get a reply", () => answer(last.id)]],
  };
  const buttons = h(
    "span",
    { class: "buttons" },
    choices.map(([label, act]) => button(label, act)),
  );
  const notice = h("div", { class: chat.problem ? "notice failed" : "notice" }, h("span", {}, text), buttons);
  byId("notice").replaceChildren(...(subject ? [notice] : []));
}

function divider(turns) {
  async function undo() {
    await chat.change({ dropped: 0 });
    draw();
    focusInput();
  }
  const text = `The model does not see the ${turns === 1 ? "turn" : counted(turns, "turn")} above`;
  return h("div", { class: "divider" }, text, button("Undo", undo, { class: "button small" }));
}

function draw() {
  const [path, children] = [chat.path(), chat.children()];
  const { turns, firstKept } = chat.dropped(path);
  const elements = path.map((message, place) => {
    const view = viewOf(message);
    const state = { live: chat.reply?.message === message, busy: chat.reply !== null, last: place === path.length - 1 };
    view.update(message, { siblings: children.get(message.parent), ...state });
    return view.element;
  });
  if (turns) elements.splice(firstKept, 0, divider(turns));
  setChildren(byId("thread"), elements);
  const live = [...opened.values()].map(({ reply }) => reply?.message);
  for (const [key, view] of views) {
    if (view.element.isConnected || view.isEditing || live.includes(view.message)) continue;
    view.release();
    views.delete(key);
  }
  hideCard();
  drawNotice(path.at(-1));
  drawContext();
  composer.showBusy(chat.reply !== null);
  byId("chat-page").classList.toggle("blank", !path.length);
  if (byId("chat-page").hidden) return;
  byId("chat-tools").hidden = !path.length;
  setText(byId("title"), chat.record.title || "New chat");
  document.title = chat.record.title ? `${chat.record.title} · llmsrv` : "llmsrv";
}

/** Shows the chat with this id, or a new chat if there is no id. */
export async function showChat(id) {
  const turn = ++visit;
  const next = opened.get(id) ?? new Conversation();
  const found = id && (await store.load(id).catch(complain));
  if (turn !== visit) return;
  if (found) next.absorb(found);
  else if (id && !opened.has(id)) {
    toast("That chat is not in this browser. It was deleted, or begun in another.");
    return leave(id);
  }
  chat = next;
  composer.openDraft(id ?? NEW);
  draw();
  scrollToEnd();
  focusInput();
}

function leave(id) {
  composer.moveDraft(id, NEW);
  if (location.hash === `#/chat/${id}`) location.replace("#/");
}

async function onStoreChange(changedId, elsewhere) {
  for (const each of new Set([chat, ...opened.values()])) {
    if (!each.stored || (changedId !== null && (changedId !== each.id || !elsewhere))) continue;
    const found = await store.load(each.id).catch(() => null);
    if (found) each.absorb(found);
    if (found && each === chat) draw();
    if (found === undefined && each === chat) toast("This chat was deleted in another tab.");
    if (found === undefined) forget(each);
  }
}

function forget(gone) {
  gone.reply?.stop();
  opened.delete(gone.id);
  leave(gone.id);
}

function rename() {
  const own = chat;
  const name = h("input", { value: own.record.title, required: true, maxlength: 200, dir: "auto" });
  async function act() {
    if (!name.value.trim()) throw new Error("The name is empty. Write one, or cancel.");
    await own.change({ title: name.value.trim() });
    draw();
  }
  ask({ title: "Rename this chat", fields: [field("Name", name)], confirm: "Rename", act });
}

function remove() {
  const own = chat;
  const text = `“${own.record.title}” and all its versions will be gone from this browser.`;
  ask({
    title: "Delete this chat?",
    text,
    confirm: "Delete",
    danger: true,
    act: () => store.remove(own.id).then(() => forget(own)),
  });
}

function editLast() {
  const message = !chat.reply && chat.path().findLast(({ role }) => role === "user");
  if (message) viewOf(message).edit();
  return Boolean(message);
}

function showModel() {
  if (server.state !== "ready" || !models.name) return;
  const state = models.isLoaded ? "is ready" : "is not loaded yet";
  setText(byId("welcome-note"), `${models.name.split("/").pop()} ${state}. Chats stay in this browser.`);
  composer.showProblem("");
  drawContext();
}

export function startChat() {
  const stop = () => chat.reply?.stop();
  composer.startComposer({ send, stop, editLast });
  startScrolling();
  store.onChange(onStoreChange);
  addEventListener("looks", draw);
  server.addEventListener("change", showModel);
  models.addEventListener("change", showModel);
  byId("chat-page").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event) && !event.target.closest(".editor, .tokens")) stop();
  });
  byId("rename").addEventListener("click", rename);
  byId("delete").addEventListener("click", remove);
  byId("export").addEventListener("click", () =>
    exportChats([{ record: chat.record, messages: chat.messages.values() }], chat.record.title),
  );
  addEventListener(
    "beforeunload",
    (event) => [...views.values()].some((view) => view.isEditing) && event.preventDefault(),
  );
}
