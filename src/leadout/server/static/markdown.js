// The Markdown that models write, built as DOM nodes. HTML in it stays text, and no image loads.
//
// Each piece of text keeps its offset in the source, so that it can be coloured by its token.
// A line is {text, at}, and `paint(text, at)` gives the node for a piece.

import { copyButton } from "./copy.js";
import { element, update } from "./dom.js";
import { inline, masked, part } from "./inline.js";

const DEEPEST = 12;
// The columns that make a line code, which are also those of a tab.
const CODE_INDENT = 4;

const FENCE = /^[ \t]*(?:`{3,}(?=[^`]*$)|~{3,})/;
// A fence may open on the line of a list's marker.
const FENCE_PARTS = /^((?:[ \t]|[-*+] |\d{1,9}[.)] )*)(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const LANGUAGE = /^\s*[\w+#.-]*\s*$/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
// Three marks and a space are Python's prompt.
const QUOTE = /^ {0,3}(?!>>> )> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)])(?: {1,4}(?! )| )/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const CELL = /(?:\\.?|[^|\\])+|(?<=\|)(?=\|)/g;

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
    const nodes = update(this.node, nodesOf(this.#open), nodesOf(blocks));
    this.#open = blocks.map(({ at }, index) => ({ at, node: nodes[index] })).slice(-2);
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
    if (FENCE.test(first.text)) {
      const end = closingFence(lines, start);
      const [, indent, fence, info] = FENCE_PARTS.exec(first.text);
      const code = outdented(lines.slice(start + 1, end), columns(indent));
      const isLanguage = LANGUAGE.test(info);
      if (!isLanguage) code.unshift(after(first, indent.length + fence.length));
      return [this.#code(code, isLanguage ? info.trim() : ""), end + 1];
    }
    if (isIndented(first)) {
      let end = until((line) => !isBlank(line) && !isIndented(line));
      while (isBlank(lines[end - 1])) end -= 1;
      // The indent stays, as it may be the body of an unmarked `def` on the line above.
      return [this.#code(lines.slice(start, end)), end];
    }
    if ((match = HEADING.exec(first.text))) {
      // The page's own headings take the first two levels.
      const heading = element(`h${Math.min(match[1].length + 2, 6)}`);
      const [title] = masked([after(first, match[0].length)]);
      heading.append(inline(title, this.#paint));
      return [heading, start + 1];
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
      const numbers = [];
      let end = start;
      while ((match = ITEM.exec(lines[end]?.text ?? "")) && !match[2] === !number) {
        const inner = itemLines(lines, end, match[0].length, indent.length);
        list.append(this.#nest(element("li"), inner, depth));
        numbers.push(Number(match[2]));
        end += inner.length;
      }
      // Numbers may be data, so they stay. Only a 1 on every item asks for them to be counted.
      if (number && numbers.some((each) => each !== 1)) {
        numbers.forEach((each, index) => (list.children[index].value = each));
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
        isIndented(line) ||
        startsTable(lines, index) ||
        [FENCE, HEADING, RULE, QUOTE, ITEM].some((opener) => opener.test(line.text)),
    );
    const paragraph = element("p");
    for (const line of masked(lines.slice(start, end))) {
      if (line.at !== first.at) paragraph.append(element("br"));
      paragraph.append(inline(line, this.#paint));
    }
    return [paragraph, end];
  }

  #code(lines, language = "") {
    const code = element("code");
    for (const { text, at } of lines) code.append(this.#paint(text, at), "\n");
    // With its last line break, a command would run as soon as it is pasted.
    const button = copyButton("Copy code", () => code.textContent.trimEnd());
    const bar = element("div", { className: "bar" }, button);
    bar.dataset.language = language;
    return element("div", { className: "listing" }, bar, element("pre", {}, code));
  }

  #nest(parent, lines, depth) {
    for (const { node } of this.#blocks(lines, depth + 1)) parent.append(node);
    return parent;
  }

  #row(tag, line) {
    const row = element("tr");
    const [inner] = masked([after(line, indentOf(line).length)]);
    for (const { 0: text, index } of inner.mask.trimEnd().matchAll(CELL)) {
      row.append(element(tag, {}, inline(part(inner, index, index + text.length), this.#paint)));
    }
    return row;
  }
}

const nodesOf = (blocks) => blocks.map(({ node }) => node);
const isBlank = (line) => !line.text.trim();
const indentOf = (line) => /^[ \t]*/.exec(line.text)[0];
const columns = (indent) => indent.replaceAll("\t", " ".repeat(CODE_INDENT)).length;
const isIndented = (line) => columns(indentOf(line)) >= CODE_INDENT;
const after = (line, count) => ({ text: line.text.slice(count), at: line.at + count });

/** Without up to `most` columns of the indent that all share, so that code keeps its shape. */
function outdented(lines, most) {
  const indents = lines.filter((line) => !isBlank(line)).map(indentOf);
  let shared = "";
  for (const next of indents[0] ?? "") {
    if (columns(shared) >= most || !indents.every((each) => each.startsWith(shared + next))) break;
    shared += next;
  }
  return lines.map((line) => after(line, Math.min(shared.length, line.text.length)));
}

/** The index of the line that closes a fence, or the number of lines. */
function closingFence(lines, start) {
  const [, indent, fence] = FENCE_PARTS.exec(lines[start].text);
  let open = 1;
  for (let index = start + 1; index < lines.length; index += 1) {
    if (!FENCE.test(lines[index].text)) continue;
    const [, itsIndent, itsFence, info] = FENCE_PARTS.exec(lines[index].text);
    const isCode = columns(itsIndent) >= columns(indent) + CODE_INDENT;
    if (isCode || !itsFence.startsWith(fence)) continue;
    // Models quote a fenced block without making the outer fence longer.
    open += info.trim() ? 1 : -1;
    if (!open) return index;
  }
  return lines.length;
}

/** The lines of a list's item, without the `width` of its marker. */
function itemLines(lines, start, width, listIndent) {
  const inner = [];
  const next = () => lines[start + inner.length];
  const takeLine = () =>
    inner.push(inner.length ? outdented([next()], width)[0] : after(next(), width));
  do {
    const index = start + inner.length;
    takeLine();
    if (FENCE_PARTS.test(lines[index].text)) {
      // Fenced code belongs to the item even where the model did not indent it.
      const code = lines.slice(index + 1, closingFence(lines, index));
      for (const line of outdented(code, width)) inner.push(line);
      if (next()) takeLine();
    }
  } while (next() && (isBlank(next()) || columns(indentOf(next())) > listIndent + 1));
  return inner;
}

function startsTable(lines, index) {
  return lines[index].text.includes("|") && DIVIDER.test(lines[index + 1]?.text ?? "");
}
