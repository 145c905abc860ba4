// Colours code with highlight.js. The page may parse no HTML, so the spans that it writes are read back here.

import { element } from "./dom.js";
import hljs from "./vendor/highlight.js";

const MAX_CHARACTERS = 20_000; // A longer block stays plain, since it is coloured again at each draw.
const MAX_REMEMBERED = 64;
const PIECE = /<span class="([^"]*)">|<\/span>|[^<]+/g;
const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

const remembered = new Map(); // for the blocks that have stopped growing

/** Nodes whose text is exactly the code. */
export function colourCode(code, language) {
  if (code.length > MAX_CHARACTERS || !hljs.getLanguage(language)) return [code];
  const open = [element("code")];
  for (const [piece, classes] of highlighted(code, language).matchAll(PIECE)) {
    if (classes !== undefined) open.push(open.at(-1).appendChild(element("span", { class: classes })));
    else if (piece === "</span>") open.pop();
    else open.at(-1).append(piece.replace(/&[#\w]+;/g, (escape) => ESCAPES[escape]));
  }
  return [...open[0].childNodes];
}

function highlighted(code, language) {
  const key = `${language}\n${code}`;
  const html = remembered.get(key) ?? hljs.highlight(code, { language }).value;
  remembered.delete(key);
  remembered.set(key, html);
  if (remembered.size > MAX_REMEMBERED) remembered.delete(remembered.keys().next().value);
  return html;
}
