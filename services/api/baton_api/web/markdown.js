// Markdown's blocks, as elements. The text may stop anywhere, since it is rendered while it streams.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 8;
const MAX_COLUMNS = 64;

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const INDENTED = /^(?: {4}|\t)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

// (does it start at this line?, its reader). A reader returns its element and the first line that it did not use.
const BLOCKS = [
  [(lines, at) => FENCE.test(lines[at]), readCode],
  [(lines, at) => HEADING.test(lines[at]), readHeading],
  [(lines, at) => RULE.test(lines[at]), (lines, at) => [element("hr"), at + 1]],
  [(lines, at) => QUOTE.test(lines[at]), readQuote],
  [(lines, at) => ITEM.test(lines[at]), readList],
  [startsTable, readTable],
];

export const renderMarkdown = (text) => readBlocks(text.split(/\r?\n/), 0);

function readBlocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", lines.join("\n"))];
  const blocks = [];
  for (let at = skip(lines, 0, isBlank); at < lines.length; ) {
    const [block, end] = (readerAt(lines, at) ?? readOther)(lines, at, depth);
    blocks.push(block);
    at = skip(lines, end, isBlank);
  }
  return blocks;
}

const readerAt = (lines, at) => BLOCKS.find(([starts]) => starts(lines, at))?.[1];
const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));

/** The first line from `at` on that fails the test. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

// Indented code is not in BLOCKS, since it cannot interrupt a paragraph.
const readOther = (lines, at) => (INDENTED.test(lines[at]) ? readIndentedCode : readParagraph)(lines, at);

function readParagraph(lines, at) {
  const end = skip(lines, at + 1, (line, index) => !isBlank(line) && !readerAt(lines, index));
  return [element("p", renderInline(lines.slice(at, end).join("\n"))), end];
}

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [element(`h${2 + Math.min(marks.length, 3)}`, renderInline(text)), at + 1]; // below the page's own h1 and h2
}

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = skip(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => unindent(line, indent.length)).join("\n");
  return [codeBlock(code, language.trim()), end + 1];
}

function readIndentedCode(lines, at) {
  const end = skip(lines, at, (line) => isBlank(line) || INDENTED.test(line));
  const code = lines.slice(at, end).map((line) => line.replace(INDENTED, "")).join("\n");
  return [codeBlock(code.trimEnd(), ""), end];
}

function codeBlock(code, language) {
  const header = element("header", element("span.note", language), copyButton("Copy", () => code));
  return element("div.code", header, element("pre", element("code", code)));
}

function readQuote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const quoted = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", readBlocks(quoted, depth + 1)), end];
}

function readList(lines, at, depth) {
  const [, indent, start] = ITEM.exec(lines[at]);
  const list = start ? element("ol", { start }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !start && !RULE.test(lines[at]); ) {
    // Models indent loosely, so any line that is two columns deeper than the list belongs to the item.
    const end = skip(lines, at + 1, (line) => isBlank(line) || indentOf(line) >= indent.length + 2);
    const width = item[0].length;
    const content = [lines[at].slice(width), ...lines.slice(at + 1, end).map((line) => unindent(line, width))];
    list.append(element("li", readBlocks(content, depth + 1)));
    at = end;
  }
  return [list, at];
}

const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[at + 1]);
  return rules.length <= MAX_COLUMNS && rules.every((cell) => /^:?-+:?$/.test(cell));
}

function readTable(lines, at) {
  const aligns = cellsOf(lines[at + 1]).map((rule) => (/^:.*:$/.test(rule) ? ".center" : /:$/.test(rule) ? ".right" : ""));
  const row = (tag, line) =>
    element("tr", cellsOf(line).map((cell, column) => element(tag + (aligns[column] ?? ""), renderInline(cell))));
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const body = element("tbody", lines.slice(at + 2, end).map((line) => row("td", line)));
  return [element("div.table", element("table", element("thead", row("th", lines[at])), body)), end];
}
