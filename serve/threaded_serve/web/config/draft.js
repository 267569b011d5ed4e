// The user's text of the config, beside the one in force: checks it, applies it, and follows changes from elsewhere.

import { callForJson, callForText } from "../common/server.js";
import { kept } from "../common/storage.js";
import { changesBetween } from "./changes.js";
import { locate } from "./problems.js";

const BLANK = '{\n  "model": ""\n}';
const CHECK_AFTER_MS = 400;

export class Draft {
  /** The server's text of its config; null if it has none, and undefined until it has been asked. */
  inForce;
  /** The text that was in force before the latest apply. */
  previous = null;
  /** { problem }, { changes } that are pending, or { changes, seconds } that were applied. */
  verdict = {};
  applying = false;
  /** The config that the edits began from: as the server wrote it, and as the editor showed it. */
  #base = { inForce: undefined, text: "" };
  #store = kept("sessionStorage", "config");
  #editor;
  #onChange;
  #timer;
  #applies = 0;

  constructor(editor, onChange) {
    this.#editor = editor;
    this.#onChange = onChange;
    const stored = this.#store.get();
    if (stored) [this.#base, editor.text] = [stored.base, stored.text];
  }

  get edited() {
    return this.#editor.text !== this.#base.text;
  }

  /** Whether another config has come into force under the user's edits. */
  get overtaken() {
    return this.edited && !this.applying && Boolean(this.inForce) && this.inForce !== this.#base.inForce;
  }

  /** Asks the server what is in force. */
  async refresh() {
    const applies = this.#applies;
    const inForce = await callForText("admin/config").catch(({ status }) =>
      status === 503 ? null : this.inForce,
    );
    if (this.applying || applies !== this.#applies || inForce === this.inForce) return;
    this.inForce = inForce;
    this.previous = null;
    if (this.edited) this.#check();
    else if (inForce !== this.#base.inForce) this.discard();
    this.#onChange();
  }

  typed() {
    this.#save();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#check(), CHECK_AFTER_MS);
    this.#onChange();
  }

  discard() {
    // After an unload, the config that was there is the best start.
    this.#editor.text = this.inForce ?? (this.#base.text || BLANK);
    this.#rebase(this.#editor.text);
    this.#judge({});
  }

  /** Gives the verdict. */
  async apply() {
    const { text } = this.#editor;
    const start = performance.now();
    let verdict;
    clearTimeout(this.#timer);
    this.applying = true;
    this.#applies += 1;
    this.#onChange();
    try {
      const inForce = await callForText("admin/config", { method: "PUT", body: text });
      verdict = {
        changes: this.#changesTo(JSON.parse(inForce)),
        seconds: (performance.now() - start) / 1000,
      };
      if (verdict.changes.length && this.inForce) {
        this.previous = this.inForce === this.#base.inForce ? this.#base.text : this.inForce;
      }
      this.inForce = inForce;
      this.#rebase(text);
    } catch (error) {
      verdict = { problem: this.#problemOf(error), refused: error.status === 400 };
    }
    this.applying = false;
    this.#judge(verdict);
    return verdict;
  }

  async #check() {
    const { text } = this.#editor;
    const applies = this.#applies;
    const verdict = await callForJson("admin/config/check", { method: "POST", body: text }).then(
      (config) => ({ changes: this.#changesTo(config) }),
      (error) => ({ problem: this.#problemOf(error) }),
    );
    if (text === this.#editor.text && applies === this.#applies) this.#judge(this.edited ? verdict : {});
  }

  #problemOf({ status, message }) {
    return status === 400 ? locate(message, this.#editor.text) : { message };
  }

  #changesTo(config) {
    return changesBetween(JSON.parse(this.inForce ?? null), config);
  }

  #rebase(text) {
    this.#base = { inForce: this.inForce, text };
    this.#save();
  }

  #save() {
    this.#store.set({ base: this.#base, text: this.#editor.text });
  }

  #judge(verdict) {
    this.verdict = verdict;
    this.#editor.mark({
      problem: verdict.problem,
      changed: this.edited ? verdict.changes?.map(({ path }) => path) : [],
    });
    this.#onChange();
  }
}
