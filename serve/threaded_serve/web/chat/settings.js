// The panel with the system prompt and the sampling. A field's name is its name in a request.

import { byId } from "../common/dom.js";
import { kept } from "../common/storage.js";

export class Settings {
  #form = byId("settings");
  #opener = byId("open-settings");
  #store = kept("localStorage", "settings");

  constructor() {
    const stored = this.#store.get() ?? {};
    for (const field of this.#form.querySelectorAll("[name]")) field.value = stored[field.name] ?? "";
    this.#remember(stored);
    this.#form.addEventListener("input", () => this.#remember(this.#typed()));
    this.#form.addEventListener("reset", () => this.#remember({}));
    this.#form.addEventListener("keydown", ({ key }) => key === "Escape" && this.#show(false));
    this.#opener.addEventListener("click", () => this.#show(this.#form.hidden));
    byId("close-settings").addEventListener("click", () => this.#show(false));
  }

  /** Gives nothing, and points at the field, if one is wrong. */
  read() {
    if (!this.#form.checkValidity()) {
      this.#show(true);
      this.#form.reportValidity();
      return null;
    }
    const { system = "", ...numbers } = this.#typed();
    return {
      system,
      ...Object.fromEntries(Object.entries(numbers).map(([name, text]) => [name, Number(text)])),
    };
  }

  #typed() {
    return Object.fromEntries([...new FormData(this.#form)].filter(([, text]) => text !== ""));
  }

  #remember(typed) {
    this.#store.set(typed);
    this.#opener.classList.toggle("marked", Object.keys(typed).length > 0);
  }

  #show(open) {
    this.#form.hidden = !open;
    this.#opener.ariaExpanded = open;
    if (!open) this.#opener.focus();
  }
}
