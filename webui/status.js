// Shows the state of the connection, and asks for the key.

import { ask, field } from "./dialogs.js";
import { button, byId, h } from "./dom.js";
import { server } from "./server.js";

const STATES = {
  loading: ["Loading", "The model is loading. You can write your message meanwhile."],
  locked: ["Locked", "This server needs an API key."],
  offline: ["Offline", "The server does not answer. Reconnecting; what you typed is kept."],
  unknown: [
    "Blocked",
    "This server has no key, so it answers only under names that it knows. Start llmsrv with " +
      `--allowed-hosts ${location.hostname}`,
  ],
  blocked: [
    "Blocked",
    "The server answers, but its WebSocket is refused. Let your proxy pass WebSockets, or start llmsrv with " +
      `--cors-origins ${location.origin}`,
  ],
};
let keyDialog = null;

export function askForKey() {
  if (keyDialog?.open) return;
  const key = h("input", { type: "password", required: true, autocomplete: "off" });
  const remember = h("input", { type: "checkbox", checked: true });
  const refused = server.key && server.state === "locked";
  keyDialog = ask({
    title: "Enter the API key",
    text: refused ? "The server refused the saved key." : "This server answers only with one of its --api-key keys.",
    fields: [field("API key", key), h("label", { class: "check" }, remember, "Remember it in this browser")],
    confirm: "Connect",
    act: () => server.useKey(key.value.trim(), remember.checked),
  });
}

function show() {
  const { state } = server;
  const [label, text] = STATES[state] ?? [server.props.model_alias];
  Object.assign(byId("model"), { title: label }).dataset.state = state;
  byId("model-name").textContent = state === "ready" ? label.split("/").pop() : label;
  const action = state === "locked" && button("Enter the key", askForKey);
  byId("banner").replaceChildren(...(text ? [h("p", { class: state }, text, action)] : []));
  if (state === "locked") askForKey();
}

export function startStatus() {
  server.addEventListener("change", show);
  addEventListener("online", () => server.state === "offline" && server.connect());
  server.connect();
}
