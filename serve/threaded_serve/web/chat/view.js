// The Chat view.

import { byId, drawerFor, tell } from "../common/dom.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { ModelMenu } from "./models.js";
import { Settings } from "./settings.js";
import { Question, Reply } from "./turns.js";

const UNSAVED = "This browser does not let the page keep the conversation, so a reload will lose it.";

export async function startChat(monitor) {
  const scroller = byId("scroller");
  const drawSoon = drawerFor(scroller, draw);
  const settings = new Settings();
  const models = new ModelMenu(drawSoon);
  const conversation = new Conversation(drawSoon);
  const composer = new Composer({ send, stop: () => conversation.stop(), onChange: drawSoon });
  const views = new Map(); // by turn
  let cleared = []; // the turns that "New chat" took away

  function answer(turns) {
    const chosen = settings.read();
    if (!chosen) return false;
    conversation.answer(turns, { ...chosen, model: models.name });
    drawAtEnd();
    return true;
  }

  function send(turn) {
    return answer([...conversation.turns, turn]);
  }

  const actions = {
    regenerate: () => answer(conversation.turns.slice(0, -1)),
    edit() {
      composer.takeBack(conversation.turns.at(-2));
      conversation.replace(conversation.turns.slice(0, -2));
    },
  };

  function draw() {
    const { turns, writing, unsaved } = conversation;
    const busy = Boolean(writing);
    for (const [turn, view] of views) {
      if (turns.includes(turn)) continue;
      view.node.remove();
      views.delete(turn);
    }
    turns.forEach((turn, index) => {
      if (!views.has(turn)) {
        views.set(turn, new (turn.role === "user" ? Question : Reply)(turn, actions));
        byId("messages").append(views.get(turn).node);
      }
      const latest = index >= turns.length - 2;
      views.get(turn).update({ latest, busy, writing: turn === writing, metrics: monitor.metrics });
    });
    byId("welcome").hidden = turns.length > 0;
    byId("new-chat").disabled = !turns.length;
    byId("undo-new-chat").hidden = !cleared.length;
    document.querySelector('nav [href="#chat"]').classList.toggle("marked", busy);
    composer.update({ busy, takesImages: models.takesImages });
    tell(byId("chat-problem"), composer.problem || (unsaved && UNSAVED));
  }

  function drawAtEnd() {
    draw();
    composer.fitToText();
    scroller.scrollTop = scroller.scrollHeight;
  }

  byId("new-chat").addEventListener("click", () => {
    cleared = conversation.turns;
    conversation.replace([]);
    byId("prompt").focus();
  });
  byId("undo-new-chat").addEventListener("click", () => conversation.replace(cleared));
  for (const button of byId("suggestions").children) {
    button.addEventListener("click", () => send({ role: "user", text: button.textContent, images: [] }));
  }
  byId("chat-view").addEventListener("enter", drawAtEnd);
  monitor.follow(async () => {
    if (monitor.link === "up" && !byId("chat-view").hidden) await models.findAdapters(monitor.metrics);
    models.update(monitor.metrics);
    drawSoon();
  });
  await conversation.restore();
  drawAtEnd();
}
