const messages = [];
const box = document.querySelector("textarea");

function show(text) {
  document.querySelector("#log").appendChild(document.createElement("p")).textContent = text;
}

document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const asked = { role: "user", content: box.value };
  try {
    const body = JSON.stringify({ messages: [...messages, asked] });
    const reply = await (await fetch("v1/chat/completions", { method: "POST", body })).json();
    if (reply.error) return show(reply.error.message);
    messages.push(asked, reply.choices[0].message);
    messages.slice(-2).forEach((message) => show(message.content));
    box.value = "";
  } catch {
    show("The server does not answer. Check that it runs, and send again.");
  }
});
