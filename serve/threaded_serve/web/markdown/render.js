// Draws Markdown that grows as it streams.

import { element } from "../common/dom.js";
import { copyButton } from "../common/icons.js";
import { parseBlocks } from "./blocks.js";
import { inline } from "./inline.js";

export class Markdown {
  node = element("div", { class: "markdown" });
  #text = "";
  #sources = [];

  /** Blocks that have not changed keep their nodes, and so the reader's selection. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    const blocks = parseBlocks(text);
    const changed = this.#sources.findIndex((source, index) => source !== blocks[index]?.source);
    const kept = changed < 0 ? this.#sources.length : changed;
    for (let count = this.#sources.length; count > kept; count -= 1) this.node.lastChild.remove();
    for (const block of blocks.slice(kept)) this.node.append(draw(block));
    this.#sources = blocks.map((block) => block.source);
  }
}

const draw = (block) => DRAWERS[block.kind](block);

const DRAWERS = {
  paragraph: ({ text }) => element("p", { dir: "auto" }, inline(text)),
  heading: ({ level, text }) => element(`h${level}`, { dir: "auto" }, inline(text)),
  rule: () => element("hr"),
  quote: ({ blocks }) => element("blockquote", {}, blocks.map(draw)),

  list({ start, items }) {
    const drawn = items.map((blocks) => element("li", {}, blocks.map(draw)));
    return element(start === null ? "ul" : "ol", { start }, drawn);
  },

  code({ language, text }) {
    const caption = element(
      "figcaption",
      {},
      element("span", {}, language),
      copyButton("Copy the code", () => text),
    );
    return element("figure", {}, caption, element("pre", {}, element("code", {}, text)));
  },

  table({ alignments, head, rows }) {
    const row = (tag, cells) =>
      element(
        "tr",
        {},
        cells.map((cell, index) => element(tag, { class: alignments[index] }, inline(cell))),
      );
    const body = element(
      "tbody",
      {},
      rows.map((cells) => row("td", cells)),
    );
    return element("table", {}, element("thead", {}, row("th", head)), body);
  },
};
