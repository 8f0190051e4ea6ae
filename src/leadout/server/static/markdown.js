// The Markdown that models write, built as DOM nodes. HTML in it stays text, and no image loads.
//
// Each piece of text keeps its offset in the source, so that it can be coloured by its token.
// A line is {text, at}, and `paint(text, at)` gives the node for a piece.

import { element } from "./dom.js";

const DEEPEST = 12;
// The search for inline marks is quadratic at worst, so a longer line stays plain.
const LONGEST_LINE = 5000;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const CELL = /(?:\\.?|[^|\\])+|(?<=\|)(?=\|)/g;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|#~<>])/,
    /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
    /!?\[(?<label>[^[\]]+)\]\((?<url>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
    /\*\*(?=\S)(?<strong>.*?\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.*?\S)~~/,
    /(?<!\w)(?<mark>[*_])(?![\s*_])(?<em>.*?[^\s*_])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gd",
);

export class Markdown {
  node = element("div", { className: "markdown" });
  #paint;
  // Text that is added can change only the last two blocks, so only they are built again.
  #open = [];

  constructor(paint = (text) => text) {
    this.#paint = paint;
  }

  /** `source` only ever grows. */
  show(source) {
    let at = this.#open[0]?.at ?? 0;
    const lines = source.slice(at).split("\n").map((text) => {
      const line = { text: text.replace(/\r$/, ""), at };
      at += text.length + 1;
      return line;
    });
    const blocks = this.#blocks(lines, 0);
    for (const { node } of this.#open) node.remove();
    for (const { node } of blocks) this.node.append(node);
    this.#open = blocks.slice(-2);
  }

  #blocks(lines, depth) {
    const blocks = [];
    for (let index = 0; index < lines.length; ) {
      if (isBlank(lines[index])) {
        index += 1;
        continue;
      }
      const [node, end] = this.#block(lines, index, depth);
      blocks.push({ node, at: lines[index].at });
      index = end;
    }
    return blocks;
  }

  /** The block that starts at a line, and the index after its last. */
  #block(lines, start, depth) {
    const first = lines[start];
    const until = (ends, from = start + 1) => {
      let end = from;
      while (end < lines.length && !ends(lines[end], end)) end += 1;
      return end;
    };
    let match;
    if ((match = FENCE.exec(first.text))) {
      const [, indent, fence] = match;
      const closes = new RegExp(`^ *${fence}${fence[0]}* *$`);
      const end = until((line) => closes.test(line.text));
      const code = element("code");
      for (const line of lines.slice(start + 1, end).map((l) => dedented(l, indent.length))) {
        code.append(this.#paint(line.text, line.at), "\n");
      }
      return [element("pre", {}, code), end + 1];
    }
    if ((match = HEADING.exec(first.text))) {
      // The page's own headings take the first two levels.
      const heading = element(`h${Math.min(match[1].length + 2, 6)}`);
      return [this.#inline(heading, after(first, match[0].length)), start + 1];
    }
    if (RULE.test(first.text)) return [element("hr"), start + 1];
    if (depth < DEEPEST && QUOTE.test(first.text)) {
      const end = until((line) => !QUOTE.test(line.text));
      const inner = lines.slice(start, end).map((l) => after(l, QUOTE.exec(l.text)[0].length));
      return [this.#nest(element("blockquote"), inner, depth), end];
    }
    if (depth < DEEPEST && (match = ITEM.exec(first.text))) {
      const [, indent, number] = match;
      const list = number ? element("ol", { start: Number(number) }) : element("ul");
      let end = start;
      while ((match = ITEM.exec(lines[end]?.text ?? "")) && !match[2] === !number) {
        const [item, width] = [end, match[0].length];
        end = until((line) => !isBlank(line) && indentOf(line) <= indent.length + 1, item + 1);
        const rest = lines.slice(item + 1, end).map((line) => dedented(line, width));
        list.append(this.#nest(element("li"), [after(lines[item], width), ...rest], depth));
      }
      return [list, end];
    }
    if (startsTable(lines, start)) {
      const end = until((line) => !line.text.includes("|"), start + 2);
      const table = element("table", {}, this.#row("th", first));
      for (const line of lines.slice(start + 2, end)) table.append(this.#row("td", line));
      return [element("div", { className: "table" }, table), end];
    }
    const end = until(
      (line, index) =>
        isBlank(line) ||
        startsTable(lines, index) ||
        [FENCE, HEADING, RULE, QUOTE, ITEM].some((opener) => opener.test(line.text)),
    );
    const paragraph = element("p");
    for (const line of lines.slice(start, end)) {
      if (line !== first) paragraph.append(element("br"));
      this.#inline(paragraph, line);
    }
    return [paragraph, end];
  }

  #nest(parent, lines, depth) {
    for (const { node } of this.#blocks(lines, depth + 1)) parent.append(node);
    return parent;
  }

  #row(tag, line) {
    const row = element("tr");
    const inner = after(line, indentOf(line));
    for (const { 0: text, index } of inner.text.trimEnd().matchAll(CELL)) {
      row.append(this.#inline(element(tag), { text, at: inner.at + index }));
    }
    return row;
  }

  #inline(parent, { text, at }, depth = 0) {
    let done = 0;
    const plain = depth >= DEEPEST || text.length > LONGEST_LINE;
    for (const match of plain ? [] : text.matchAll(INLINE)) {
      parent.append(this.#paint(text.slice(done, match.index), at + done));
      done = match.index + match[0].length;
      const { groups, indices } = match;
      const kind = ["escaped", "code", "label", "strong", "del", "em"].find((name) => groups[name]);
      const inner = { text: groups[kind], at: at + indices.groups[kind][0] };
      if (kind === "escaped") {
        parent.append(this.#paint(inner.text, inner.at));
      } else if (kind === "code") {
        parent.append(element("code", {}, this.#paint(inner.text, inner.at)));
      } else {
        const link = { href: groups.url, title: groups.url, target: "_blank", rel: "noreferrer" };
        const node = kind === "label" ? element("a", link) : element(kind);
        parent.append(this.#inline(node, inner, depth + 1));
      }
    }
    parent.append(this.#paint(text.slice(done), at + done));
    return parent;
  }
}

const isBlank = (line) => !line.text.trim();
const indentOf = (line) => line.text.search(/[^ ]|$/);
const after = (line, count) => ({ text: line.text.slice(count), at: line.at + count });
const dedented = (line, most) => after(line, Math.min(indentOf(line), most));

function startsTable(lines, index) {
  return lines[index].text.includes("|") && DIVIDER.test(lines[index + 1]?.text ?? "");
}
