// Finds the place in a config's text that the server's complaint is about.

import { keysOf } from "./syntax.js";

/** Gives { message, line, fix }. The last two may be missing. A fix is an edit, and the word that it writes. */
export function locate(complaint, source) {
  const keys = keysOf(source);
  const [, stated, message = complaint] = /^line (\d+)(?:, column \d+)?: (.*)/s.exec(complaint) ?? [];
  const line = stated
    ? Math.min(Number(stated), source.split("\n").length)
    : culprit(message, keys)?.key.line;
  return { message, line, fix: fixFor(message, keys) };
}

/** What fails only in a load has no line. Its message names a key or quotes a value; the first is the cause. */
function culprit(message, keys) {
  const entry = keys.find(({ path }) => message.startsWith(`${path}: `));
  const scope = entry ? `${entry.path}.` : "";
  const words = message
    .slice(scope.length)
    .split(/[\s,;'"()]+/)
    .map((word) => word.replace(/[.:]$/, ""));
  const own = keys.filter(
    ({ path }) => path.startsWith(scope) && !path.slice(scope.length).startsWith("models."),
  );
  const named = (word) =>
    own.find(({ path, value }) => value.text === `"${word}"` || (word !== "model" && path === scope + word));
  return words.map(named).find(Boolean) ?? entry ?? own.find(({ path }) => path === "model");
}

function fixFor(message, keys) {
  const word = /did you mean '([\w.-]+)'\?/.exec(message)?.[1];
  const found = keys.find(({ path }) => message.startsWith(`${path} `));
  if (!word || !found) return null;
  const { start, text } = message.includes("is not a known key") ? found.key : found.value;
  return { word, start, end: start + text.length, text: `"${word}"` };
}
