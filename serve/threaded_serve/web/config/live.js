// A stream to watch while the config changes: one request after another, to the default model.

import { complete } from "../common/completion.js";
import { byId, drawerFor, element, fill, refill } from "../common/dom.js";
import { duration } from "../common/format.js";

const SUBJECTS = ["a lighthouse keeper", "a clockmaker", "a night train", "a mapmaker", "an old orchard"];
const MAX_TOKENS = 400;
const MAX_REQUESTS = 50; // it ends by itself if it is forgotten

export class LiveStream {
  #area = byId("live-text");
  #toggle = byId("live-toggle");
  #drawSoon = drawerFor(this.#area, () => this.#draw());
  #stopper = null;
  /** Each is { model, pieces, done, error }. A piece is text, or a mark's element. */
  #requests = [];
  #longestPause = 0; // in seconds, between two pieces of one request

  constructor() {
    this.#toggle.addEventListener("click", () => (this.#stopper ? this.stop() : this.#run()));
    document.addEventListener("visibilitychange", () => document.hidden && this.stop());
  }

  stop() {
    this.#stopper?.abort();
  }

  /** Marks this moment in the text. */
  mark(tone, label) {
    if (!this.#stopper) return;
    this.#requests.at(-1).pieces.push(element("mark", { class: tone }, label), "");
    this.#drawSoon();
  }

  async #run() {
    const { signal } = (this.#stopper = new AbortController());
    this.#requests = [];
    this.#longestPause = 0;
    this.#area.replaceChildren();
    try {
      while (!signal.aborted && this.#requests.length < MAX_REQUESTS) await this.#request(signal);
    } catch (error) {
      this.#requests.at(-1).error = error.message;
    }
    this.#stopper = null;
    this.#drawSoon();
  }

  async #request(signal) {
    const content = `Tell a long story about ${SUBJECTS[this.#requests.length % SUBJECTS.length]}.`;
    const request = { pieces: [""] };
    let latest = null;
    this.#requests.push(request);
    this.#drawSoon();
    for await (const chunk of complete(
      { messages: [{ role: "user", content }], max_tokens: MAX_TOKENS },
      signal,
    )) {
      const now = performance.now() / 1000;
      this.#longestPause = Math.max(this.#longestPause, now - (latest ?? now));
      latest = now;
      request.pieces.push(request.pieces.pop() + chunk.thinking + chunk.text);
      Object.assign(request, { model: chunk.model, done: Boolean(chunk.usage) });
      this.#drawSoon();
    }
  }

  #draw() {
    // Only the last section that was drawn can have grown.
    for (let index = Math.max(0, this.#area.children.length - 1); index < this.#requests.length; index += 1) {
      const { model, pieces, error } = this.#requests[index];
      fill(
        this.#area.children[index] ?? this.#area.appendChild(element("section")),
        element("h3", {}, `Request ${index + 1}`, model && ` · ${model}`),
        element("p", {}, pieces),
        error && element("p", { class: "notice bad" }, error),
      );
    }
    const done = this.#requests.filter((request) => request.done).length;
    refill(byId("live-figures"), `${done} done · longest pause ${duration(this.#longestPause)}`);
    refill(this.#toggle, this.#stopper ? "Stop" : "Start");
  }
}
