// An answer's Markdown, as elements. markdown-it parses it, but only the elements named here are ever made from it.

import { copyButton } from "./clipboard.js";
import { colourCode } from "./code.js";
import { element } from "./dom.js";
import markdownIt from "./vendor/markdown-it.js";

const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;
const LINE_BREAK = /^<br\s*\/?>$/i; // A table's cell has no other way to start a line.
const PLAIN_TAGS = ["p", "ul", "li", "blockquote", "em", "strong", "s", "table", "thead", "tbody", "tr"];

// Tags are parsed so that <br> can be told from the rest, which is shown as text.
const parser = markdownIt({ html: true, linkify: true, maxNesting: 24 }).disable("html_block");
parser.validateLink = (address) => SAFE_ADDRESS.test(address);
parser.linkify.set({ fuzzyLink: false }); // or main.py and README.md would be links

export function renderMarkdown(text) {
  const root = element("div");
  build(parser.parse(text, {}), root);
  for (const table of root.querySelectorAll("table")) {
    const scroller = element("div.table");
    table.replaceWith(scroller);
    scroller.append(table);
  }
  return [...root.childNodes];
}

/** The tokens are a flat list, in which each one opens an element, closes one, or is a leaf. */
function build(tokens, root) {
  const open = [root];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.type === "inline") build(token.children, open.at(-1));
    else open.at(-1).append(leaf(token));
  }
}

function container(token) {
  const { tag } = token;
  if (tag === "a") return link(token.attrGet("href"));
  if (tag === "ol") return element("ol", { start: token.attrGet("start") ?? 1 });
  if (/^h\d$/.test(tag)) return element(`h${Math.min(5, Number(tag[1]) + 2)}`); // The page has the first two levels.
  if (tag === "th" || tag === "td") {
    const side = /center|right/.exec(token.attrGet("style"));
    return element(side ? `${tag}.${side[0]}` : tag);
  }
  return element(PLAIN_TAGS.includes(tag) ? tag : "span");
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return element("code", token.content);
    case "image": // Loading it would tell its host whatever the model had put in the address.
      return link(token.attrGet("src"), `Image: ${token.content}`);
    case "hr":
      return element("hr");
    case "softbreak":
    case "hardbreak":
      return element("br");
    default:
      return token.type === "html_inline" && LINE_BREAK.test(token.content) ? element("br") : token.content;
  }
}

function link(href, text) {
  if (!SAFE_ADDRESS.test(href)) return element("span", text);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}

function codeBlock(code, language) {
  // The button outlives this draw of a growing block, so it reads the code when it is clicked.
  const copy = copyButton("Copy", (button) => button.closest(".code").querySelector("code").textContent);
  const header = element("header", element("span.note", language), copy);
  return element("div.code", header, element("pre", element("code", colourCode(code, language))));
}
