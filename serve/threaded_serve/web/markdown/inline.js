// Markdown within a line, as nodes. HTML stays text, an image becomes a link, and a link leads to the web or to mail.

import { element } from "../common/dom.js";

const MAX_OPEN_MARKS = 16;

// Every repeat that can fail is bounded, so that no text takes long.
const PIECE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){0,2000})(?: "[^"]{0,500}")?\)/,
    /<(?<enclosed>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`]|\([^\s()]{0,200}\)){0,2000}(?:[\w/=#-]|\([^\s()]{0,200}\)))/,
    /(?<lineBreak><br ?\/?>)/,
    /(?<marks>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inline(text, inLink = false) {
  const emphasis = new Emphasis();
  let at = 0;
  for (const match of text.matchAll(PIECE)) {
    emphasis.add(text.slice(at, match.index));
    at = match.index + match[0].length;
    if (match.groups.marks) emphasis.mark(match[0], text[match.index - 1] ?? " ", text[at] ?? " ");
    else emphasis.add(nodeOf(match, inLink));
  }
  emphasis.add(text.slice(at));
  return emphasis.nodes;
}

function nodeOf(match, inLink) {
  const { escaped, code, label, target, enclosed, bare, lineBreak } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code.replace(/^ (.+) $/s, "$1"));
  if (lineBreak) return element("br");
  const address = target ?? enclosed ?? bare;
  if (inLink || !/^(https?:\/\/|mailto:)/i.test(address)) return match[0];
  const attributes = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", attributes, label ? inline(label, true) : address);
}

/** Pairs runs of `*`, `_` and `~` as they come. One that finds no partner stays text. */
class Emphasis {
  nodes = [];
  #open = []; // where in `nodes` the runs stand that wait for a partner

  add(node) {
    this.nodes.push(node);
  }

  mark(run, before, after) {
    const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
    const isMark = run[0] === "~" ? run.length === 2 : run.length <= 3;
    // Between two letters, `_` is part of a name, and a lone `*` is more often a product than emphasis.
    const inWord = (run[0] === "_" || run === "*") && isWord(before) && isWord(after);
    if (!isMark || inWord) return this.add(run);
    const rest = /\S/.test(before) && !(run[0] === "_" && isWord(after)) ? this.#close(run) : run;
    const opens = rest && /\S/.test(after) && !(run[0] === "_" && isWord(before));
    if (opens) this.#open = [...this.#open.slice(1 - MAX_OPEN_MARKS), this.nodes.length];
    this.add(rest);
  }

  /** Gives what is left of the run. */
  #close(run) {
    const place = this.#open.findLastIndex((index) => this.nodes[index][0] === run[0]);
    if (!run || place < 0) return run;
    const index = this.#open[place];
    const width = Math.min(2, run.length, this.nodes[index].length);
    const tag = run[0] === "~" ? "s" : width === 2 ? "strong" : "em";
    this.add(element(tag, {}, this.nodes.splice(index + 1)));
    this.nodes[index] = this.nodes[index].slice(width);
    this.#open.length = this.nodes[index] ? place + 1 : place;
    return this.#close(run.slice(width));
  }
}
