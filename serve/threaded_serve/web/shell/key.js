// Asks for the API key whenever the server wants one.

import { byId } from "../common/dom.js";
import { hasKey, setKey } from "../common/server.js";

export function askForKey(monitor) {
  const dialog = byId("key-dialog");
  const form = dialog.querySelector("form");
  const { key, remember } = form.elements;

  function show() {
    if (monitor.link !== "locked") {
      form.reset();
      dialog.close();
      return;
    }
    byId("key-refused").hidden = !hasKey();
    if (!dialog.open) dialog.showModal();
    key.select();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(key.value.trim(), remember.checked);
    monitor.poll();
  });
  dialog.addEventListener("close", show); // Escape would leave a page that can do nothing
  monitor.follow(show);
}
