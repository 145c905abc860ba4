// The pictures and recordings that wait to be sent, whether picked, dropped or pasted.

import { byId, element, say } from "./dom.js";

const MAX_MEGABYTES = 45; // as base64, what the server's default --max-body-bytes holds

let waiting = []; // each is { name, kind: "image" or "audio", url }

export function listenForFiles() {
  const picker = byId("files");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    add([...picker.files]);
    picker.value = "";
  };
  document.addEventListener("paste", (event) => {
    // Office programs offer a picture of the text along with the text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    add([...files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("composer").classList.toggle("dropping", type === "dragover");
      if (type === "drop") add([...event.dataTransfer.files]);
    });
  }
}

export function takeAttachments() {
  const taken = waiting;
  show([]);
  say(byId("composer-problem"), "");
  return taken;
}

export const putBack = (attachments) => show([...attachments, ...waiting]);

export const asContentPart = ({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } });

export function preview({ name, kind, url }) {
  if (kind === "image") return element("img", { src: url, alt: name });
  return element("audio", { src: url, controls: "", "aria-label": name });
}

async function add(files) {
  const problems = [];
  for (const file of files) {
    try {
      const attachment = await read(file);
      show([...waiting, attachment]);
    } catch (error) {
      problems.push(error.message);
    }
  }
  say(byId("composer-problem"), problems.join(" "));
  byId("message").focus();
}

async function read(file) {
  // Browsers call a recording in WebM or MP4 a video, and some have no type for a phone's HEIC pictures.
  const kind = /\.hei[cf]$/i.test(file.name) ? "image" : file.type.split("/")[0].replace("video", "audio");
  if (!["image", "audio"].includes(kind)) throw new Error(`${file.name} is not a picture or a recording.`);
  if (file.type === "image/svg+xml") throw new Error(`${file.name} is a drawing, which no model reads. Save it as PNG.`);
  if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`${file.name} is larger than ${MAX_MEGABYTES} MB.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${file.name} cannot be read.`);
  return { name: file.name, kind, url: reader.result };
}

function show(attachments) {
  waiting = attachments;
  byId("attachments").replaceChildren(...attachments.map(chip));
}

function chip(attachment) {
  const remove = element("button.quiet", { type: "button", "aria-label": `Remove ${attachment.name}` }, "×");
  remove.onclick = () => {
    show(waiting.filter((each) => each !== attachment));
    byId("message").focus();
  };
  return element("li", attachment.kind === "image" && preview(attachment), element("span", attachment.name), remove);
}
