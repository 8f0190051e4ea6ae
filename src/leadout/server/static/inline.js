// The marks within a line of Markdown.
//
// Code spans are found first. A line's `mask` is its text with them blanked out, and every other
// mark is looked for there, so that none can begin or end inside code.

import { element } from "./dom.js";

const DEEPEST = 12;
// The search for marks is quadratic at worst, so a longer line stays plain.
const LONGEST_LINE = 5000;

const [MASKED_TICK, MASKED_CODE] = ["\x01", "\x02"];
// A letter, since no mark opens inside a word.
const MASKED_BACKSLASH = "x";
const ESCAPE_OR_SPAN = /\\[\\`]|(?<!`)(`+)(?!`)([^]*?[^`])\1(?!`)/g;
// A word that shows its backslashes to be text, as a Windows path or a pattern does, and the
// capitalised words after it, in which a folder's name may go on.
const PATH_START = /^[^\\\p{L}\p{N}]*(?:\\\\[\p{L}\p{N}?.]|(?:[A-Za-z]:|\.\.?)\\(?![\\*]))/u;
const NO_ESCAPE = /(?<!\\)(?:\\\\)*\\[\p{L}\p{N}]/u;
const PATH_GOES_ON = /^[\p{Lu}(]/u;
const WORD = /(?:\\\||[^\s|])+/g;
// A star after an operand or before one is arithmetic, as in x**2 + y**2.
const MARK = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|#~<>])/,
    /\x01*(?<code>\x02+)\x01*/,
    /!?\[(?<label>[^[\]]+)\]\((?<url>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
    /(?<![\w)\]/])\*\*(?=[^\s/])(?<strong>.*?\S)\*\*(?![\w*])/,
    /~~(?=\S)(?<del>.*?\S)~~/,
    /(?<![\w)\]/]|[\w)\]/]\*)(?<mark>[*_])(?![\s*_])(?<em>.*?[^\s*_])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gd",
);

/** With the backslashes that escape nothing blanked out. A table's pipe is always escaped. */
function withoutPaths(mask) {
  let pathEnd = null;
  return mask.replace(WORD, (word, at) => {
    const goesOn = pathEnd === at - 1 && mask[pathEnd] === " " && PATH_GOES_ON.test(word);
    if (!goesOn && !PATH_START.test(word) && !NO_ESCAPE.test(word)) return word;
    pathEnd = at + word.length;
    return word.replace(/\\(?!\|)/g, MASKED_BACKSLASH);
  });
}

/** The lines, each with its mask. A code span may go on from one to the next. */
export function masked(lines) {
  const masks = lines
    .map(({ text }) => text.replace(/[\x01\x02]/g, "?"))
    .join("\n")
    .replace(ESCAPE_OR_SPAN, (escape, ticks, code) => {
      if (!ticks) return escape;
      const edge = MASKED_TICK.repeat(ticks.length);
      return edge + code.replace(/[^\n]/g, MASKED_CODE) + edge;
    })
    .split("\n");
  return lines.map((line, index) => ({ ...line, mask: withoutPaths(masks[index]) }));
}

export function part({ text, mask, at }, start, end) {
  return { text: text.slice(start, end), mask: mask.slice(start, end), at: at + start };
}

/** The nodes for a masked line. */
export function inline(line, paint, depth = 0) {
  const nodes = new DocumentFragment();
  const painted = ({ text, at }) => paint(text, at);
  const plain = depth >= DEEPEST || line.text.length > LONGEST_LINE;
  let done = 0;
  for (const { 0: whole, index, groups, indices } of plain ? [] : line.mask.matchAll(MARK)) {
    nodes.append(painted(part(line, done, index)));
    done = index + whole.length;
    const kind = ["escaped", "code", "label", "strong", "del", "em"].find((name) => groups[name]);
    const inner = part(line, ...indices.groups[kind]);
    if (kind === "escaped") {
      nodes.append(painted(inner));
    } else if (kind === "code") {
      nodes.append(element("code", {}, painted(inner)));
    } else if (kind === "label") {
      const url = line.text.slice(...indices.groups.url);
      const link = { href: url, title: url, target: "_blank", rel: "noreferrer" };
      nodes.append(element("a", link, inline(inner, paint, depth + 1)));
    } else {
      nodes.append(element(kind, {}, inline(inner, paint, depth + 1)));
    }
  }
  nodes.append(painted(part(line, done)));
  return nodes;
}
