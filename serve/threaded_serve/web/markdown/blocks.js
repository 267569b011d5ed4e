// Splits Markdown into blocks. Half-written text is fine: a fence that is still open runs to the end.

const MAX_DEPTH = 12; // deeper quotes and lists stay text
const MAX_COLUMNS = 64;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})\s*(\S*)/s;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: +|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;

/** Each block has a `kind`, and its `source`. */
export function parseBlocks(text) {
  const lines = text
    .split(/\r\n?|\n/)
    .map((line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length)));
  return blocksOf(lines, 0);
}

function blocksOf(lines, depth) {
  const readers = [fence, heading, rule, ...(depth < MAX_DEPTH ? [quote, list] : []), table, paragraph];
  const blocks = [];
  for (let at = 0; at < lines.length;) {
    if (isBlank(lines[at])) {
      at += 1;
      continue;
    }
    let block;
    for (const read of readers) block ??= read(lines, at, depth);
    blocks.push({ ...block, source: lines.slice(at, block.end).join("\n") });
    at = block.end;
  }
  return blocks;
}

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => /^ */.exec(line)[0].length;
const dedented = (line, most) => line.slice(Math.min(indentOf(line), most));
const interrupts = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

/** The first line from `at` on that passes the test, or the end. */
function until(lines, at, test) {
  while (at < lines.length && !test(lines[at], at)) at += 1;
  return at;
}

// A reader gives the block that begins at `at`, with the line after it as `end`, or nothing.

function fence(lines, at) {
  const [, indent, marks, language] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return null;
  const last = until(lines, at + 1, (line) => line.trim().startsWith(marks) && /^(`+|~+)$/.test(line.trim()));
  const code = lines.slice(at + 1, last).map((line) => dedented(line, indent.length));
  return { kind: "code", language, text: code.join("\n"), end: last + 1 };
}

function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  return (
    match && {
      kind: "heading",
      level: match[1].length,
      text: match[2].trim().replace(/ #+$/, ""),
      end: at + 1,
    }
  );
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? { kind: "rule", end: at + 1 } : null;
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at ? { kind: "quote", blocks: blocksOf(inner, depth + 1), end } : null;
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  let end = at;
  while (end < lines.length) {
    const match = ITEM.exec(lines[end]);
    if (!match || Boolean(match[2]) !== Boolean(first[2]) || RULE.test(lines[end])) break;
    const start = end;
    // Models indent what belongs to an item by two spaces or more, whatever its marker's width.
    const outside = (line) => !isBlank(line) && indentOf(line) < match[1].length + 2;
    end = until(
      lines,
      start + 1,
      (line, index) => outside(line) && (interrupts(line) || isBlank(lines[index - 1])),
    );
    const rest = lines.slice(start + 1, end).map((line) => dedented(line, match[0].length));
    items.push(blocksOf([lines[start].slice(match[0].length), ...rest], depth + 1));
  }
  return { kind: "list", start: first[2] ? Number(first[2]) : null, items, end };
}

function table(lines, at) {
  const alignments = alignmentsUnder(lines, at);
  if (!alignments) return null;
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  return {
    kind: "table",
    alignments,
    head: cellsOf(lines[at]),
    rows: lines.slice(at + 2, end).map(cellsOf),
    end,
  };
}

function alignmentsUnder(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const marks = cellsOf(lines[at + 1]).map((cell) => ALIGNMENT.exec(cell));
  if (marks.includes(null) || marks.length > MAX_COLUMNS || marks.length !== cellsOf(lines[at]).length)
    return null;
  return marks.map(([, left, right]) => (right ? (left ? "center" : "right") : null));
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function paragraph(lines, at) {
  const end = until(
    lines,
    at + 1,
    (line, index) => isBlank(line) || interrupts(line) || alignmentsUnder(lines, index),
  );
  return { kind: "paragraph", text: lines.slice(at, end).join("\n").trim(), end };
}
