// The box in which a message is written, and its images.

import { byId, element, fill } from "../common/dom.js";
import { iconButton } from "../common/icons.js";
import { kept } from "../common/storage.js";
import { readImage } from "./images.js";

const TEXT_ONLY = "This model reads text only. Choose a vision model to send an image.";

export class Composer {
  /** What went wrong with the message, if anything. */
  problem = "";
  #images = [];
  #takesImages = true;
  #busy = false;
  #box = byId("prompt");
  #draft = kept("sessionStorage", "message");
  #onChange;

  /** `send` gets the user's turn, and says whether it took it. */
  constructor({ send, stop, onChange }) {
    this.#onChange = onChange;
    this.#box.value = this.#draft.get() ?? "";
    this.#box.addEventListener("input", () => this.#edited());
    this.#box.addEventListener("keydown", (event) => {
      // A phone's keyboard has no other way to begin a line.
      if (
        event.key !== "Enter" ||
        event.shiftKey ||
        event.isComposing ||
        matchMedia("(pointer: coarse)").matches
      )
        return;
      event.preventDefault();
      this.#submit(send);
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(send);
    });
    byId("stop").addEventListener("click", stop);
    this.#acceptFiles();
  }

  /** Puts a turn back, before whatever has been typed since. */
  takeBack({ text, images }) {
    this.#box.value = [text, this.#box.value].filter(Boolean).join("\n\n");
    this.#setImages([...images, ...this.#images]);
    this.#box.focus();
  }

  update({ busy, takesImages }) {
    this.#busy = byId("send").hidden = busy;
    this.#takesImages = takesImages;
    byId("stop").hidden = !busy;
    byId("attach").hidden = !takesImages;
    byId("send").disabled = this.#empty;
  }

  fitToText() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }

  get #empty() {
    return !this.#box.value.trim() && !this.#images.length;
  }

  #submit(send) {
    if (this.#busy || this.#empty) return;
    if (this.#images.length && !this.#takesImages) return this.#complain(TEXT_ONLY);
    if (!send({ role: "user", text: this.#box.value.trim(), images: this.#images })) return;
    this.#box.value = "";
    this.#setImages([]);
  }

  #acceptFiles() {
    const chooser = byId("image-files");
    const takeFrom = (event, transfer) => {
      if (!transfer.files.length) return;
      event.preventDefault();
      this.#attach([...transfer.files]);
    };
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", (event) => {
      takeFrom(event, chooser);
      chooser.value = "";
    });
    // Office programs copy a picture of the text along with it.
    this.#box.addEventListener("paste", (event) => {
      if (!event.clipboardData.types.includes("text/plain")) takeFrom(event, event.clipboardData);
    });
    byId("chat-view").addEventListener("dragover", (event) => event.preventDefault());
    byId("chat-view").addEventListener("drop", (event) => takeFrom(event, event.dataTransfer));
  }

  async #attach(files) {
    if (!this.#takesImages) return this.#complain(TEXT_ONLY);
    const results = await Promise.allSettled(files.map(readImage));
    this.#setImages([...this.#images, ...results.flatMap(({ value }) => value ?? [])]);
    this.#complain(results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
  }

  #setImages(images) {
    this.#images = images;
    const thumbnail = (src, index) => {
      const remove = iconButton("close", "Remove the image", () =>
        this.#setImages(images.toSpliced(index, 1)),
      );
      return element("div", {}, element("img", { src, alt: "An image to send" }), remove);
    };
    fill(byId("attachments"), images.map(thumbnail));
    this.#edited();
  }

  #edited() {
    this.#draft.set(this.#box.value || null);
    this.fitToText();
    this.#complain("");
  }

  #complain(problem) {
    this.problem = problem;
    this.#onChange();
  }
}
