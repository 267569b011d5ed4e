// Light or dark. The page follows the system, unless the user has switched away from it.

import { byId } from "../common/dom.js";
import { kept } from "../common/storage.js";

export function startTheme() {
  const choice = kept("localStorage", "theme");
  const { style } = document.documentElement;
  style.colorScheme = choice.get() ?? "";
  byId("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (style.colorScheme || system) === "dark" ? "light" : "dark";
    style.colorScheme = next === system ? "" : next;
    choice.set(style.colorScheme || null);
  });
}
