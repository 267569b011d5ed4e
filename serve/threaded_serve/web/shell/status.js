// Says how the server is: in a word in the bar, and in a banner when it cannot answer.

import { byId, element, refill } from "../common/dom.js";
import { loadsOf, progressOf } from "../common/loads.js";

const LINK_STATES = { gone: "offline", locked: "locked" };

export function showStatus(monitor) {
  const status = byId("status");
  const banner = byId("banner");
  monitor.follow(() => {
    const state = LINK_STATES[monitor.link] ?? monitor.metrics.state;
    const word = state[0].toUpperCase() + state.slice(1);
    status.dataset.state = document.body.dataset.state = state;
    status.title = word;
    refill(status, element("span", {}, word));

    const [tone, ...content] = news(state, monitor.metrics);
    banner.hidden = !tone;
    banner.className = `notice ${tone}`;
    refill(banner, content);
  });
}

function news(state, metrics) {
  const say = (headline, rest) => element("p", {}, element("strong", {}, headline), " ", rest);
  const toConfig = element("a", { href: "#config" }, "Apply a config to load one.");
  switch (state) {
    case "offline":
      return ["bad", say("The server is not answering.", "This page keeps trying.")];
    case "loading":
      return [
        "warn",
        say("The model is loading.", "A message sent now waits for it."),
        loadsOf(metrics).map(progressOf),
      ];
    case "unloaded":
      return ["warn", say("No model is loaded.", toConfig)];
    case "failed":
      return ["bad", say("The model failed.", [metrics.error, " ", toConfig])];
    default:
      return [""];
  }
}
