// Shows a download or a load that is under way.

import { element } from "./dom.js";
import { bytes } from "./format.js";

/** The progress of each, from the engine's metrics. */
export function loadsOf(metrics) {
  return Object.values(metrics.models).flatMap((own) => own.loading ?? []);
}

export function progressOf({ model, stage, done, total }) {
  const doing = `${stage === "download" ? "Downloading" : "Loading"} ${model}`;
  return element(
    "div",
    { class: "load" },
    element("span", {}, doing),
    total > 0 && element("span", { class: "amount" }, `${bytes(done)} of ${bytes(total)}`),
    element("progress", { "aria-label": doing, max: total || null, value: done || null }),
  );
}
