// Draws the turns of a conversation.

import { element, refill, tell } from "../common/dom.js";
import { counted, duration, number } from "../common/format.js";
import { copyButton, iconButton } from "../common/icons.js";
import { loadsOf, progressOf } from "../common/loads.js";
import { Markdown } from "../markdown/render.js";

const SHORTEST_TIMED_SECONDS = 0.02; // a reply that came in one piece has no pace of its own

export class Question {
  #edit;

  constructor({ text, images }, { edit }) {
    this.#edit = iconButton("edit", "Edit", edit);
    this.node = element(
      "article",
      { class: "question", "aria-label": "You" },
      element(
        "div",
        { class: "images" },
        images.map((src) => element("img", { src, alt: "An attached image" })),
      ),
      element("div", { class: "row" }, this.#edit, text && element("p", { dir: "auto" }, text)),
    );
  }

  update({ latest, busy }) {
    this.#edit.hidden = !latest || busy;
  }
}

export class Reply {
  #turn;
  #regenerate;
  #drawn = false;
  #answer = new Markdown();
  #thinking = new Markdown();
  #summary = element("summary");
  #fold = element("details", { class: "thinking" }, this.#summary, this.#thinking.node);
  #waiting = element("div", { class: "waiting", role: "status", "aria-label": "Waiting for the model" });
  #error = element("p", { class: "notice bad", role: "alert" });
  #figures = element("span", { class: "figures" });
  #footer;

  constructor(turn, { regenerate }) {
    this.#turn = turn;
    this.#regenerate = iconButton("redo", "Regenerate", regenerate);
    this.#footer = element(
      "footer",
      {},
      copyButton("Copy the answer", () => turn.text),
      this.#regenerate,
      this.#figures,
    );
    const parts = [this.#fold, this.#waiting, this.#answer.node, this.#error, this.#footer];
    this.node = element("article", { class: "reply", "aria-label": "The model" }, parts);
  }

  update({ latest, writing, metrics }) {
    const { text, thinking, error, usage } = this.#turn;
    this.#regenerate.hidden = !latest;
    if (this.#drawn) return;
    this.#drawn = !writing;

    this.node.ariaBusy = writing;
    this.#footer.hidden = writing;
    this.#waiting.hidden = !writing || Boolean(text || thinking);
    refill(this.#waiting, metrics.state !== "loading" && loadsOf(metrics).map(progressOf));

    const thought = usage?.completion_tokens_details.reasoning_tokens;
    this.#fold.hidden = !thinking.trim();
    this.#fold.classList.toggle("active", writing && !text);
    refill(this.#summary, thought ? `Thought for ${counted(thought, "token")}` : "Thinking");
    this.#thinking.show(thinking);
    this.#answer.show(text);
    tell(this.#error, error);
    refill(
      this.#figures,
      figuresOf(this.#turn).map((figure) => figure && element("span", {}, figure)),
    );
  }
}

function figuresOf({ model, finish, error, usage, waited, wrote }) {
  if (!usage) return [!error && "Stopped", model];
  const tokens = usage.completion_tokens;
  const pace =
    wrote > SHORTEST_TIMED_SECONDS && tokens > 1 ? (tokens - 1) / wrote : tokens / (waited + wrote);
  return [
    finish === "length" && "Cut off at the token limit",
    `${number(pace)} tokens/s`,
    counted(tokens, "token"),
    `first in ${duration(waited)}`,
    `${number(usage.prompt_tokens_details.cached_tokens)} of ${number(usage.prompt_tokens)} cached`,
    model,
  ];
}
