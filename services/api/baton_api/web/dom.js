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

/** Replaces only the children that differ, so that a selection or the focus in the others survives. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

/** Shows the text, or hides the node if there is none. */
export function say(node, text) {
  node.textContent = text;
  node.hidden = !text;
}
