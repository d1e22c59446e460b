// Follows a reply as it is generated. The reply goes on, and is saved, while the tab shows another chat.

import { models } from "./models.js";
import { server } from "./server.js";
import { saveOnLeaving } from "./store.js";

const SAVE_MS = 3000;

export class Reply {
  #job;
  #savedAt = 0;

  /** Prepares a reply. With `resumed`, a stored message, it starts as a copy of it. */
  constructor(chat, parent, resumed) {
    this.chat = chat;
    this.leafBefore = chat.leaf;
    this.resumed = resumed;
    this.message = chat.add({ role: "assistant", parent, content: "", model: models.name });
  }

  stop() {
    this.#job?.stop();
  }

  /** Generates the reply, and keeps whatever arrived before a failure. */
  async write(request, onNews) {
    const { chat, message } = this;
    const saveNow = () => this.#hasText && chat.stored && saveOnLeaving(chat.id, message);
    addEventListener("pagehide", saveNow);
    let unwatch = models.areSeveral ? models.watch() : null; // the request may have to load its model
    try {
      this.#job = server.start("chat", request(), (news) => {
        unwatch?.();
        unwatch = null;
        this.#take(news);
        onNews(news);
      });
      message.ending = (await this.#job.done).ending;
    } finally {
      unwatch?.();
      removeEventListener("pagehide", saveNow);
      if (this.#hasText || (message.ending && message.ending !== "stopped")) await chat.save(message);
      else chat.discard(message, this.leafBefore);
    }
  }

  get #hasText() {
    return Boolean(this.message.stats?.written && (this.message.content || this.message.reasoning));
  }

  #take(news) {
    const { message, resumed } = this;
    if (!message.stats && resumed?.reasoning) message.reasoning = resumed.reasoning;
    if (news.content) message.content += news.content.text;
    if (news.reasoning) message.reasoning = (message.reasoning ?? "") + news.reasoning.text;
    // Tokens that would not spell the whole text are not kept.
    if (news.tokens.length && (!resumed || resumed.tokens)) {
      message.tokens = (message.tokens ?? resumed?.tokens ?? []).concat(news.tokens);
    }
    message.stats = news.stats;
    if (this.#hasText && Date.now() > this.#savedAt + SAVE_MS) {
      this.#savedAt = Date.now();
      this.chat.save(message);
    }
  }
}
