// Searches the stored chats, whatever their case and accents. Their texts are in memory only while someone searches.

import { byAge } from "./format.js";
import * as store from "./store.js";

const EXCERPT_BEFORE = 12;
const EXCERPT_LENGTH = 80;
// Latin, Greek and Cyrillic accents, and the vowel points of Hebrew and Arabic. In other scripts a mark is a letter.
const MARK = "(?:[\\u0300-\\u036f]|[\\u0591-\\u05bd]|[\\u064b-\\u0652])";
const MARKS = new RegExp(MARK, "g");
const LAST_ACCENTED = 0x2019;
const PLAIN = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ı: "i", ς: "σ", "’": "'" };

let index = null; // a promise of each chat's passages, by its id
let spellings = null; // the characters that stand for each plain letter, or pair of letters
const stale = new Set();

function plain(text) {
  const unaccented = text.toLowerCase().normalize("NFD").replace(MARKS, "").normalize("NFC");
  return [...unaccented].map((each) => PLAIN[each] ?? each).join("");
}

function findSpellings() {
  const found = new Map();
  for (let code = 0xc0; code <= LAST_ACCENTED; code++) {
    const [character, letter] = [String.fromCharCode(code), plain(String.fromCharCode(code))];
    if (letter !== character) found.set(letter, (found.get(letter) ?? "") + character);
  }
  return found;
}

function patternOf(letters) {
  const others = spellings.get(letters) ?? "";
  if ([...letters].length > 1) return `(?:[${others}]${MARK}*|${[...letters].map(patternOf).join("")})`;
  return `[\\u{${letters.codePointAt(0).toString(16)}}${others}]${MARK}*`;
}

/** Gives a pattern for each word of a query, which matches it however it is accented. The texts need no change then. */
export function wordsOf(query) {
  spellings ??= findSpellings();
  const words = plain(query).split(/\s+/).filter(Boolean);
  return words.map((word) => new RegExp(word.match(/ss|ae|oe|./gu).map(patternOf).join(""), "iu"));
}

function passagesOf({ id, created, content, files = [] }) {
  const texts = [content, ...files.flatMap(({ name, text }) => (text ? [name, text] : [name]))];
  return texts.map((text) => ({ id, created, text }));
}

async function readAll() {
  const passages = new Map();
  stale.clear();
  await store.scan((message) => {
    if (!passages.has(message.chat)) passages.set(message.chat, []);
    passages.get(message.chat).push(...passagesOf(message));
  });
  return passages;
}

export const closeIndex = () => (index = null);

/** Starts to read the chats, unless that has been done. */
export const openIndex = () =>
  (index ??= readAll().catch((error) => {
    closeIndex();
    throw error;
  }));

store.onChange((id) => (id === null ? closeIndex() : stale.add(id)));

/** Picks the passage that has the most words, and of those the oldest. */
function bestOf(passages, words) {
  const scored = passages.map((passage) => [words.filter((word) => word.test(passage.text)).length, passage]);
  const [count, best] = scored.sort(([most, one], [more, other]) => more - most || byAge(one, other))[0] ?? [];
  if (!count) return {};
  const at = best.text.search(words.find((word) => word.test(best.text)));
  const before = Math.max(0, at - EXCERPT_BEFORE);
  const toWord = best.text.slice(before - 1, at).search(/\s(?!\s)/);
  const start = before && before + Math.max(0, toWord);
  return { hit: best.id, excerpt: (start ? "…" : "") + best.text.slice(start, start + EXCERPT_LENGTH) };
}

/** Finds the chats that have every word. If one is in a message, `hit` is that message and `excerpt` quotes it. */
export async function search(query) {
  const [words, chats] = [wordsOf(query), await openIndex()];
  for (const id of [...stale]) {
    stale.delete(id);
    chats.set(id, (await store.load(id))?.messages.flatMap(passagesOf) ?? []);
  }
  return (await store.list()).flatMap((record) => {
    const passages = chats.get(record.id) ?? [];
    const has = (word) => word.test(record.title) || passages.some(({ text }) => word.test(text));
    return words.every(has) ? [{ ...record, ...bestOf(passages, words) }] : [];
  });
}
