// The chat view: keeps the conversation, and sends, stops and repeats its turns.

import { listenForFiles, takeAttachments } from "./attachments.js";
import { byId } from "./dom.js";
import { checkSettings, requestFor, startSettings } from "./settings.js";
import { Turn } from "./turn.js";

const message = byId("message");
const scroller = byId("scroller");
const turns = [];
let running = null; // the AbortController of the answer that is streaming
let isFollowing = true;

export function startChat() {
  startSettings();
  listenForFiles();
  followTheEnd();
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  message.oninput = fitMessage;
  message.onkeydown = (event) => {
    // A phone has no Shift, so there Enter makes a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    send();
  };
  byId("stop").onclick = () => running?.abort();
  document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("new-chat").onclick = () => {
    running?.abort();
    for (const turn of turns.splice(0)) turn.node.remove();
    message.focus();
  };
  for (const starter of document.querySelectorAll(".starters button")) {
    starter.onclick = () => canAsk() && ask(starter.textContent, []);
  }
}

const canAsk = () => !running && checkSettings();

function send() {
  if (!canAsk()) return;
  const [text, attachments] = [message.value.trim(), takeAttachments()];
  if (!text && !attachments.length) return;
  message.value = "";
  fitMessage();
  ask(text, attachments);
}

async function ask(text, attachments) {
  const turn = new Turn(text, attachments, () => {
    if (!canAsk()) return;
    turns.pop().node.remove();
    ask(text, attachments);
  });
  const request = requestFor([...turns.flatMap((each) => each.messages), turn.question]);
  turns.push(turn);
  byId("turns").append(turn.node);
  isFollowing = true;
  setRunning(new AbortController());
  await turn.answer(request, running.signal);
  setRunning(null);
}

function setRunning(controller) {
  // The focus must not be lost with the button that held it.
  const wouldBeLost = [document.body, byId("send"), byId("stop")].includes(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (wouldBeLost && matchMedia("(pointer: fine)").matches) message.focus();
}

/** Keeps the end of the conversation in view, unless the reader has scrolled up. */
function followTheEnd() {
  let lastTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    isFollowing = scrollHeight - scrollTop - clientHeight < 2 || (isFollowing && scrollTop >= lastTop);
    lastTop = scrollTop;
  };
  const observer = new ResizeObserver(() => isFollowing && (scroller.scrollTop = scroller.scrollHeight));
  observer.observe(scroller);
  observer.observe(byId("turns"));
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}
