// Builds elements. A string is always a text node, so nothing that a model or a server says can become markup.

export const byId = (id) => document.getElementById(id);

/** `element("a.quiet", { href }, "text", child)`. The attributes may be left out, and false children are skipped. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/** Changes the nodes in place, so that a selection, the focus and a button that is being pressed all survive. */
export function update(parent, children) {
  const olds = [...parent.childNodes];
  children.forEach((child, index) => (olds[index] ? patch(olds[index], child) : parent.append(child)));
  for (const old of olds.slice(children.length)) old.remove();
}

function patch(old, wanted) {
  if (old.nodeName !== wanted.nodeName) return old.replaceWith(wanted);
  if (old.isEqualNode(wanted) || old.nodeName === "BUTTON") return; // A button keeps its "Copied".
  if (old instanceof Text) {
    if (wanted.data.startsWith(old.data)) old.appendData(wanted.data.slice(old.length));
    else old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
  update(old, [...wanted.childNodes]);
}

/** Shows the text, or hides the node if there is none. */
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}
