// Every key of the server's schema, with the value in force. Choosing one puts the caret on it.

import { byId, element, fill } from "../common/dom.js";
import { shortened } from "../common/format.js";
import { flatten } from "./changes.js";
import { insertion, keysOf } from "./syntax.js";

export class Reference {
  #editor;
  #keys = [];
  #search = byId("key-search");

  constructor(editor) {
    this.#editor = editor;
    this.#search.addEventListener("input", () => this.#draw());
  }

  /** `complete` is the config in force, with every value filled in. */
  show(schema, complete) {
    const values = flatten(complete);
    this.#keys = describe(schema.properties).map((key) => ({ ...key, value: values.get(key.path) }));
    this.#draw();
  }

  #draw() {
    const words = this.#search.value.toLowerCase().split(/\s+/);
    const found = this.#keys.filter(({ path, about }) =>
      words.every((word) => `${path} ${about}`.toLowerCase().includes(word)),
    );
    const row = (key) =>
      element(
        "button",
        { click: () => this.#choose(key) },
        element("b", {}, key.path),
        element("code", {}, shortened(key.value ?? "", 40)),
        element("span", {}, key.about),
      );
    fill(
      byId("keys"),
      found.length ? found.map(row) : element("p", { class: "invitation" }, "No key matches."),
    );
  }

  #choose({ path, value, example }) {
    const find = () => keysOf(this.#editor.text).find((key) => key.path === path);
    if (!find()) this.#editor.edit(insertion(this.#editor.text, path, value ?? JSON.stringify(example)));
    if (find()) this.#editor.select(find().value);
  }
}

function describe(properties, prefix = "") {
  return Object.entries(properties).flatMap(
    ([
      name,
      {
        description,
        anyOf: [rule],
      },
    ]) => {
      if (name === "$schema" || description.startsWith("MLC-LLM's")) return []; // accepted, but they do nothing
      if (rule.properties) return describe(rule.properties, `${name}.`);
      const about = rule.enum ? `${description} One of ${rule.enum.join(", ")}.` : description;
      const example =
        rule.enum?.[0] ?? { boolean: true, object: {}, array: [], string: "" }[rule.type] ?? null;
      return { path: prefix + name, about, example };
    },
  );
}
