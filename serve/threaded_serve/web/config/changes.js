// What differs between two configs.

import { element } from "../common/dom.js";
import { shortened } from "../common/format.js";

/** Maps the dotted path of each value to its JSON. */
export function flatten(config, prefix = "") {
  const isObject = (value) => value?.constructor === Object;
  const entries = Object.entries(config ?? {}).flatMap(([key, value]) =>
    isObject(value) ? [...flatten(value, `${prefix}${key}.`)] : [[prefix + key, JSON.stringify(value)]],
  );
  return new Map(entries);
}

/** Each is { path, from, to }. A value that is unset is undefined. */
export function changesBetween(before, after) {
  const [old, next] = [flatten(before), flatten(after)];
  const paths = [...new Set([...next.keys(), ...old.keys()])];
  return paths
    .map((path) => ({ path, from: old.get(path), to: next.get(path) }))
    .filter(({ from, to }) => from !== to);
}

export function changeList(changes) {
  const value = (tag, json) => (json ? element(tag, {}, shortened(json, 80)) : element("i", {}, "unset"));
  const item = ({ path, from, to }) =>
    element("li", {}, element("b", {}, path), " ", value("del", from), " → ", value("ins", to));
  return changes.length > 0 && element("ul", { class: "changes" }, changes.map(item));
}
