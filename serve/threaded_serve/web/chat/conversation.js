// The conversation: its turns, the reply that is being written, and its copy in the browser.

import { complete } from "../common/completion.js";
import { keptLarge } from "../common/storage.js";

const SAVE_EVERY_MS = 1000;

/**
 * A user's turn is { role, text, images }. A reply is { role, text, thinking, model, finish, error, usage,
 * waited, wrote }, where the last two are the seconds before and after its first token.
 */
export class Conversation {
  turns = [];
  /** The reply that is being written. */
  writing = null;
  /** Whether the browser refused to keep it. */
  unsaved = false;
  #store = keptLarge("conversation");
  #otherTabs = new BroadcastChannel("threaded-engine.conversation");
  #stopper;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#otherTabs.onmessage = () => this.restore();
    window.addEventListener("beforeunload", () => this.writing && this.#save());
  }

  async restore() {
    const turns = await this.#store.get().catch(() => null);
    if (!this.writing) this.turns = turns ?? [];
    this.#onChange();
  }

  /** Also stops a reply. */
  replace(turns) {
    this.stop();
    this.turns = turns;
    this.#changed();
  }

  stop() {
    this.#stopper?.abort();
  }

  /** Makes these the turns, and answers the last. `settings` are a request's fields, and `system`. */
  async answer(turns, { system, ...settings }) {
    const messages = [{ role: "system", text: system }, ...turns].filter(saysSomething).map(asMessage);
    const reply = { role: "assistant", text: "", thinking: "", model: settings.model };
    this.writing = reply;
    this.replace([...turns, reply]);
    this.#stopper = new AbortController();
    const saving = setInterval(() => this.#save(), SAVE_EVERY_MS);
    try {
      await this.#write(reply, complete({ ...settings, messages }, this.#stopper.signal));
    } catch (error) {
      reply.error = error.message;
    }
    clearInterval(saving);
    if (this.writing === reply) this.writing = null;
    this.#changed();
  }

  async #write(reply, chunks) {
    const start = performance.now();
    for await (const { model, text, thinking, finish, usage } of chunks) {
      const seconds = (performance.now() - start) / 1000;
      reply.waited ??= seconds;
      reply.text += text;
      reply.thinking += thinking;
      Object.assign(reply, { model, usage, finish: finish ?? reply.finish, wrote: seconds - reply.waited });
      this.#onChange();
    }
  }

  async #changed() {
    this.#onChange();
    await this.#save();
    if (!this.writing) this.#otherTabs.postMessage("saved");
  }

  async #save() {
    this.unsaved = await this.#store.set(this.turns).then(
      () => false,
      () => true,
    );
    this.#onChange();
  }
}

const saysSomething = ({ text, images }) => text.trim() || images?.length;

function asMessage({ role, text, images }) {
  if (!images?.length) return { role, content: text };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: text ? [...parts, { type: "text", text }] : parts };
}
