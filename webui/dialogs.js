// Shows dialogs and toasts.

import { button, byId, h, setText, tool } from "./dom.js";

const TOAST_MS = 5000;

/** Shows a toast. A problem stays until it is dismissed, or until a later toast's `settles` matches its start. */
export function toast(text, { problem = false, settles } = {}) {
  const shown = byId("toasts");
  for (const other of [...shown.children]) {
    const settled = settles && other.textContent.startsWith(settles);
    if (settled || other.textContent === text || !other.classList.contains("problem")) other.remove();
  }
  const close = tool("close", "Dismiss", () => element.remove());
  const element = h("div", { class: problem ? "toast problem" : "toast" }, h("span", {}, text), close);
  shown.append(element);
  if (!problem) setTimeout(() => element.remove(), TOAST_MS);
}

export const complain = (error) => toast(error.message, { problem: true });

export const announce = (text) => setText(byId("spoken"), text);

/** Makes a sentence of a server's message, which starts small, quotes with backticks and has no full stop. */
export const sentence = (text) =>
  text
    .replace(/^[a-z]/, (first) => first.toUpperCase())
    .replace(/`([^`]*)`/g, "“$1”")
    .replace(/[^.!?]$/, "$&.");

export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/**
 * Opens a dialog. If `act` throws, the dialog stays open with the message and with what was typed.
 * `act` gets a `signal` that closing the dialog aborts, and `say`, which shows what it is waiting for. The fields are
 * locked from then on, since it has read them.
 */
export function ask({ title, text, fields = [], confirm, danger = false, act }) {
  const problem = h("p", { class: "problem", role: "alert" });
  const status = h("p", { class: "warning", role: "status" });
  const go = h("button", { class: `button ${danger ? "danger" : "primary"}` }, confirm);
  const cancel = button("Cancel", () => dialog.close());
  const closing = new AbortController();
  function say(words) {
    setText(status, words);
    for (const input of dialog.querySelectorAll("input")) input.readOnly = Boolean(words);
    for (const select of dialog.querySelectorAll("select")) select.disabled = Boolean(words);
  }
  async function onsubmit(event) {
    event.preventDefault();
    if (go.ariaDisabled === "true") return;
    go.ariaDisabled = "true";
    problem.textContent = "";
    try {
      await act({ signal: closing.signal, say });
      dialog.close();
    } catch (error) {
      if (dialog.open) problem.textContent = error.message;
      else if (error.name !== "AbortError") complain(error);
    }
    say("");
    go.ariaDisabled = "false";
  }
  const body = [h("h2", {}, title), text && h("p", {}, text), ...fields, status, problem, h("footer", {}, cancel, go)];
  const dialog = h("dialog", { class: "question", "aria-label": title }, h("form", { onsubmit }, body));
  dialog.addEventListener("close", () => {
    closing.abort();
    dialog.remove();
  });
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input")?.select();
  return dialog;
}
