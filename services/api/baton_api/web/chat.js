// The chat view: keeps the conversation, and sends, stops and repeats its turns.

import { listenForFiles, putBack, takeAttachments } from "./attachments.js";
import { save, startConversations, startNewConversation } from "./conversations.js";
import { byId, say } from "./dom.js";
import { findRemedy } from "./remedies.js";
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
  // Send and Stop take each other's place, so the second click of a double click would land on the other.
  byId("send").onclick = (event) => event.detail < 2;
  byId("stop").onclick = (event) => event.detail < 2 && running?.abort();
  document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("new-chat").onclick = () => {
    showTurns([]);
    startNewConversation();
    takeAttachments();
    setMessage("");
    message.focus();
  };
  for (const starter of document.querySelectorAll(".starters button")) {
    starter.onclick = () => canAsk() && ask(addTurn({ text: starter.textContent, attachments: [] }));
  }
  for (const type of ["beforeunload", "pagehide"]) window.addEventListener(type, () => running && saveTurns());
  // Nothing may be asked before the saved turns are back, or it would take their place.
  startConversations(showTurns).then(() => (message.readOnly = false));
}

const canAsk = () => !running && !message.readOnly && checkSettings();
const saveTurns = () => save(turns.map((turn) => turn.saved));

function send() {
  if (!canAsk()) return;
  const [text, attachments] = [message.value.trim(), takeAttachments()];
  if (!text && !attachments.length) return;
  setMessage("");
  ask(addTurn({ text, attachments }));
}

function addTurn(saved) {
  const turn = new Turn(saved, () => canAsk() && ask(turn));
  turns.push(turn);
  byId("turns").append(turn.node);
  return turn;
}

/** Puts another conversation in the place of this one, which is saved as far as it has come. */
function showTurns(saved) {
  if (running) saveTurns();
  running?.abort();
  for (const turn of turns.splice(0)) turn.node.remove();
  saved.forEach(addTurn);
  isFollowing = true;
}

/** The turn is the last one. */
async function ask(turn) {
  const earlier = turns.filter((each) => each !== turn && each.isKept);
  const request = requestFor([...earlier.flatMap((each) => each.messages), turn.question]);
  isFollowing = true;
  saveTurns();
  setRunning(new AbortController());
  const error = await turn.answer(request, running.signal);
  const remedy = error && (await findRemedy(error, request, earlier, turn));
  setRunning(null);
  if (!turns.includes(turn)) return;
  if (remedy) showRemedy(turn, remedy);
  saveTurns();
}

function showRemedy(turn, { problem, label = "", mend, isTooLong }) {
  if (isTooLong && !turn.saved.answer && !message.value) {
    turns.pop().node.remove();
    setMessage(turn.saved.text);
    putBack(turn.attachments);
    say(byId("composer-problem"), problem);
    return;
  }
  turn.change({ problem });
  turn.offer(label, () => {
    if (!canAsk()) return;
    mend();
    ask(turn);
  });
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

function setMessage(text) {
  message.value = text;
  fitMessage();
}
