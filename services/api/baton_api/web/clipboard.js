// A button that copies text.

import { element } from "./dom.js";

const CONFIRM_MS = 1500;

export function copyButton(label, getText) {
  const button = element("button.quiet", { type: "button" }, label);
  button.onclick = async () => {
    button.textContent = (await copy(getText(button))) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = label), CONFIRM_MS);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP has no navigator.clipboard, unless it is on localhost.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    const copied = document.execCommand("copy");
    document.oncopy = null;
    return copied;
  }
}
