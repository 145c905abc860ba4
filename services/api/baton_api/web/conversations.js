// The list of saved conversations, and which of them this tab shows.

import { byId, element, say, update } from "./dom.js";
import { deleteConversation, loadConversations, recall, remember, saveConversation } from "./store.js";

const TITLE_LENGTH = 60;

const picker = byId("conversations");
let titles = []; // each is { id, title }, the latest first
let currentId = recall("sessionStorage", "conversation") ?? newId();

/** `show` gets the saved turns of the conversation that is to be shown: now, and whenever another is chosen. */
export async function startConversations(show) {
  const open = async (id) => {
    const all = await loadConversations().catch(() => []);
    titles = all.map((each) => ({ id: each.id, title: each.title }));
    show(all.find((each) => each.id === id)?.turns ?? []);
    choose(id);
  };
  picker.onchange = () => open(picker.value || newId());
  byId("delete-chat").onclick = async () => {
    const id = currentId;
    show([]);
    await deleteConversation(id).catch(() => null);
    await open(newId());
  };
  await open(currentId);
}

export const startNewConversation = () => choose(newId());

export async function save(turns) {
  const id = currentId;
  const title = turns.length ? (turns[0].text || turns[0].attachments[0].name).slice(0, TITLE_LENGTH) : null;
  titles = [...(title ? [{ id, title }] : []), ...titles.filter((each) => each.id !== id)];
  choose(id);
  try {
    await (title ? saveConversation({ id, title, savedAt: Date.now(), turns }) : deleteConversation(id));
  } catch {
    say(byId("composer-problem"), "This browser does not store the conversation, so a reload will lose it.");
  }
}

function choose(id) {
  currentId = id;
  remember("sessionStorage", "conversation", id);
  const isSaved = titles.some((each) => each.id === id);
  const options = titles.map((each) => element("option", { value: each.id }, each.title));
  update(picker, [element("option", { value: "" }, "A new one"), ...options]);
  picker.value = isSaved ? id : "";
  byId("delete-chat").hidden = !isSaved;
}

/** `crypto.randomUUID` is missing on plain HTTP. */
function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
