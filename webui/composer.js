// Runs the box that people type in, with its draft, its attachments and the context meter.

import { byId, fitHeight, h, isSendKey, setText, tool } from "./dom.js";
import { whole } from "./figures.js";
import { onChosen, readText } from "./files.js";
import { thisTab } from "./local.js";
import { fileLabel } from "./message.js";

const MOST_FILE_BYTES = 4 << 20;
const input = byId("input");
let draftName = null;
let files = [];

export const showProblem = (text) => setText(byId("composer-problem"), text);

function textChanged() {
  thisTab.set(`draft.${draftName}`, input.value || null);
  byId("send").ariaDisabled = String(!input.value.trim() && !files.length);
  fitHeight(input);
}

function setFiles(chosen) {
  files = chosen;
  thisTab.set(`files.${draftName}`, files.length ? files : null);
  const chips = files.map((file) => {
    const remove = tool("close", `Remove ${file.name}`, () => {
      setFiles(files.filter((other) => other !== file));
      input.focus();
    });
    return h("span", { class: "file" }, fileLabel(file), remove);
  });
  byId("attached").replaceChildren(...chips);
  textChanged();
}

async function attach(chosen) {
  const problems = [];
  for (const file of chosen) {
    try {
      const text = await readText(file, MOST_FILE_BYTES);
      setFiles([...files, { name: file.name, text }]);
    } catch (error) {
      problems.push(`“${file.name}” ${error.message}`);
    }
  }
  showProblem(problems.join(" "));
  input.focus();
}

/** Opens a chat's draft. Each chat has its own, which outlasts a reload. */
export function openDraft(name) {
  draftName = name;
  input.value = thisTab.get(`draft.${name}`) ?? "";
  setFiles(thisTab.get(`files.${name}`) ?? []);
  showProblem("");
}

/** Moves a draft to another chat, when its own is gone. */
export function moveDraft(from, to) {
  const [texts, lists] = ["draft", "files"].map((kind) => [to, from].map((name) => thisTab.get(`${kind}.${name}`)));
  thisTab.set(`draft.${to}`, texts.filter(Boolean).join("\n\n") || null);
  thisTab.set(
    `files.${to}`,
    lists.flatMap((list) => list ?? []),
  );
  for (const kind of ["draft", "files"]) thisTab.set(`${kind}.${from}`, null);
}

export function clearDraft() {
  input.value = "";
  setFiles([]);
}

export function showBusy(busy) {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  if (byId("send").hidden === busy) return;
  [byId("send").hidden, byId("stop").hidden] = [busy, !busy];
  if (hadFocus) byId(busy ? "stop" : "send").focus();
  showProblem("");
}

export function showContext(used, contextLength) {
  byId("context").hidden = !contextLength;
  if (!contextLength) return;
  const meter = byId("context-meter");
  const shown = Math.min(used, contextLength);
  setText(byId("context-text"), `${whole(shown)} / ${whole(contextLength)} tokens`);
  Object.assign(meter, { ariaValueNow: shown, ariaValueMax: contextLength });
  meter.style.setProperty("--share", shown / contextLength);
  meter.classList.toggle("high", shown > 0.85 * contextLength);
}

/** Connects the box's controls. `send` takes the draft, or returns why it cannot. */
export function startComposer({ send, stop, editLast }) {
  function submit(event) {
    event.preventDefault();
    if (input.value.trim() || files.length) showProblem(send(input.value, files) ?? "");
  }
  function takeFiles(event, transfer) {
    if (!transfer?.files.length) return;
    event.preventDefault();
    attach([...transfer.files]);
  }
  byId("composer").addEventListener("submit", submit);
  byId("stop").addEventListener("click", stop);
  input.addEventListener("input", textChanged);
  input.addEventListener("keydown", (event) => {
    if (isSendKey(event)) submit(event);
    if (event.key === "ArrowUp" && !input.value && editLast()) event.preventDefault();
  });
  // An office program puts a picture of copied text beside the text.
  input.addEventListener(
    "paste",
    (event) => event.clipboardData.getData("text") || takeFiles(event, event.clipboardData),
  );
  const page = byId("chat-page");
  page.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  page.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  byId("attach").addEventListener("click", () => byId("attach-file").click());
  onChosen(byId("attach-file"), attach);
  addEventListener("resize", () => fitHeight(input));
}
