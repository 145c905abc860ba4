// Markdown within a paragraph: code, links and emphasis. Whatever matches no rule, HTML included, stays text.

import { element } from "./dom.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const MAX_DEPTH = 6;

// Each rule is tried where one of these starts. Every span is bounded, so that unclosed marks cannot hang the page.
const START = /[\\!\[<*~]|(?<!`)`|(?<![\p{L}\p{N}])_|https?:\/\//gu;
const RULES = [
  [/\\([\\`*_~|#<>!.+-])/y, ([, character]) => character], // \( and \[ are left alone: models write LaTeX with them
  [/(`{1,3})(?!`)(.{1,1000}?)(?<!`)\1(?!`)/sy, ([, , code]) => element("code", code)],
  [
    /(!?)\[([^\[\]]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y,
    // A picture becomes a link, since loading it would tell another host what the model said.
    ([all, picture, text, url], inner) => link(url, picture ? `Image: ${text || url}` : inner(text || url)) ?? all,
  ],
  [/<(https?:\/\/[^\s<>]{1,2000})>/y, ([all, url]) => link(url, url) ?? all],
  [/https?:\/\/(?:\([^\s()]{0,200}\)|[^\s<>"`()]){1,2000}(?<![.,;:!?'\]*_])/y, ([url]) => link(url, url) ?? url],
  [/\*\*\*(?=[^\s*])(.{1,1000}?)(?<=\S)\*\*\*/sy, ([, text], inner) => element("strong", element("em", inner(text)))],
  [/(\*\*|__)(?=\S)(.{1,1000}?)(?<=\S)\1(?![*_])/sy, ([, , text], inner) => element("strong", inner(text))],
  [/(?<![\w*])\*(?=[^\s*])(.{1,1000}?)(?<=[^\s*])\*(?![\w*])/sy, ([, text], inner) => element("em", inner(text))],
  [/_(?=[^\s_])(.{1,1000}?)(?<=[^\s_])_(?!\w)/sy, ([, text], inner) => element("em", inner(text))],
  [/~~(?=[^\s~])(.{1,1000}?)~~/sy, ([, text], inner) => element("del", inner(text))],
];

/** A list of nodes and strings. */
export function renderInline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const inner = (part) => renderInline(part, depth + 1);
  const nodes = [];
  let done = 0;
  for (const { index } of text.matchAll(START)) {
    if (index < done) continue;
    for (const [pattern, render] of RULES) {
      pattern.lastIndex = index;
      const match = pattern.exec(text);
      if (!match) continue;
      nodes.push(text.slice(done, index), render(match, inner));
      done = index + match[0].length;
      break;
    }
  }
  return [...nodes, text.slice(done)];
}

/** Null unless the address is whole and its scheme is safe. */
function link(address, content) {
  if (!URL.canParse(address)) return null;
  const { protocol, href } = new URL(address);
  if (!SAFE_SCHEMES.includes(protocol)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}
