// Reads the files that people choose, and gives them files to keep.

import { h } from "./dom.js";
import { size } from "./figures.js";

export async function readBytes(file) {
  const unreadable = () => Promise.reject(new Error("cannot be read. Choose a file, not a folder."));
  return new Uint8Array(await file.arrayBuffer().catch(unreadable));
}

/** Reads a file as text. An error's message is worded to follow the file's name. */
export async function readText(file, mostBytes) {
  if (file.size > mostBytes) throw new Error(`is ${size(file.size)}, and the limit is ${size(mostBytes)}. Split it.`);
  const bytes = await readBytes(file);
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  const notText = new Error("is not text in UTF-8. Save it as that, or choose another file.");
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw notText;
  }
  if (text.includes("\0")) throw notText;
  return text.replace(/\r\n?/g, "\n");
}

export function onChosen(input, take) {
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = ""; // or the same file could not be chosen twice
    take(files);
  });
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
