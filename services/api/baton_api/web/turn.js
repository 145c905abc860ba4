// One question and its answer: streams the answer, and shows both with the speed.

import { asContentPart, preview } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { element, say, update } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { contextOf, describeWait } from "./models.js";
import { chatAsCurl, streamChat } from "./server.js";

const DRAW_MS = 60;
const ENDINGS = { length: "reached Max tokens", full: "the model's context is full", stopped: "stopped" };

export class Turn {
  /** All that is saved: { text, attachments, answer, reasoning, facts, problem, isDropped }. */
  saved;
  #request;
  #run = null; // what has come of the answer that is streaming

  #thoughts = element("details.reasoning", { hidden: "" }, element("summary", "Reasoning"), element("div"));
  #answer = element("div.answer");
  #problem = element("p.problem", { role: "alert", hidden: "" });
  #remedy = element("button.remedy", { hidden: "" });
  #leftOut = element("p.left-out.note", { hidden: "" });
  #speed = element("span.speed.note");
  #curl = copyButton("Copy as curl", () => chatAsCurl(this.#request));

  constructor(saved, askAgain) {
    this.saved = { answer: "", reasoning: "", facts: "", problem: "", ...saved };
    const again = element("button.quiet.again", "Try again");
    again.onclick = askAgain;
    const copyText = element("span.copy-text", copyButton("Copy", () => this.saved.answer));
    this.node = element(
      "article.turn",
      element("div.question", saved.attachments.map(preview), saved.text),
      this.#thoughts,
      this.#answer,
      this.#problem,
      this.#remedy,
      this.#leftOut,
      element("footer", this.#speed, element("div.actions", again, copyText, this.#curl)),
    );
    this.#draw();
  }

  /** Those that are sent. */
  get attachments() {
    return this.saved.attachments.filter(({ isLeftOut }) => !isLeftOut);
  }

  get question() {
    const [{ text }, attachments] = [this.saved, this.attachments];
    if (!attachments.length) return { role: "user", content: text };
    return { role: "user", content: [...attachments.map(asContentPart), ...(text ? [{ type: "text", text }] : [])] };
  }

  /** Whether later requests repeat it. A turn with no answer is left out, or a refused picture would spoil them all. */
  get isKept() {
    return Boolean(this.saved.answer) && !this.saved.isDropped;
  }

  get messages() {
    return [this.question, { role: "assistant", content: this.saved.answer }];
  }

  change(changes) {
    Object.assign(this.saved, changes);
    this.#draw();
  }

  leaveOut(attachment) {
    attachment.isLeftOut = true;
    this.#draw();
  }

  /** Shows a button under the problem, or with no label hides it. */
  offer(label, act) {
    say(this.#remedy, label);
    this.#remedy.onclick = act;
  }

  /** Resolves to the error that ended it, if one did. An earlier answer stays until the new one begins. */
  async answer(request, signal) {
    const run = { tokens: 0, drawnTokens: 0, sentAt: performance.now() };
    [this.#request, this.#run] = [request, run];
    this.offer("");
    this.change({ problem: "" });
    const timer = setInterval(() => (!run.tokens || run.tokens > run.drawnTokens) && this.#draw(), DRAW_MS);
    let failure = null;
    try {
      for await (const chunk of streamChat(request, signal)) {
        if (chunk) this.#take(chunk, run);
        else run.tokens = 0; // The next token then takes the place of the answer so far.
      }
    } catch (error) {
      if (signal.aborted) run.ending = "stopped";
      else failure = error;
    }
    clearInterval(timer);
    if (run.ending === "length" && run.totalTokens >= contextOf(request.model)) run.ending = "full";
    if (run.tokens || !this.saved.answer) this.saved.facts = facts(run);
    this.#run = null;
    this.change({ problem: failure?.message ?? "" });
    return failure;
  }

  #take({ choices: [choice], usage }, run) {
    run.ending ??= choice?.finish_reason;
    if (usage?.completion_tokens > run.tokens) {
      if (!run.tokens) Object.assign(this.saved, { answer: "", reasoning: "", facts: "interrupted" });
      [run.tokens, run.totalTokens, run.lastAt] = [usage.completion_tokens, usage.total_tokens, performance.now()];
      run.firstAt ??= run.lastAt;
    }
    this.saved.answer += choice?.delta.content ?? "";
    this.saved.reasoning += choice?.delta.reasoning ?? "";
  }

  #draw() {
    const [run, { answer, reasoning, problem }] = [this.#run, this.saved];
    if (run) run.drawnTokens = run.tokens;
    this.node.setAttribute("aria-busy", Boolean(run)); // A screen reader waits for the whole answer.
    this.#thoughts.hidden = !reasoning;
    update(this.#thoughts.lastChild, [document.createTextNode(reasoning.trim())]);
    update(this.#answer, renderMarkdown(answer));
    say(this.#problem, problem);
    say(this.#leftOut, run ? "" : this.#whatIsLeftOut());
    this.#curl.hidden = !this.#request;
    this.#speed.textContent = !run ? this.saved.facts : run.tokens ? facts(run) : progress(run, this.#request.model);
  }

  #whatIsLeftOut() {
    if (this.saved.isDropped) return "Left out of the conversation, to make room.";
    if (!this.saved.answer) return "Left out of the conversation, as it has no answer.";
    const names = this.saved.attachments.filter(({ isLeftOut }) => isLeftOut).map(({ name }) => name);
    return names.length ? `Left out of the conversation: ${names.join(", ")}.` : "";
  }
}

function progress({ sentAt }, model) {
  const seconds = Math.floor((performance.now() - sentAt) / 1000);
  return seconds ? `${describeWait(model)} · ${seconds} s` : describeWait(model);
}

function facts({ tokens, sentAt, firstAt, lastAt, ending }) {
  const seconds = (lastAt - firstAt) / 1000;
  const all = [
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    seconds > 0.05 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`, // One burst has no rate.
    tokens && `first in ${Math.round(firstAt - sentAt)} ms`,
    ENDINGS[ending],
  ];
  return all.filter(Boolean).join(" · ");
}
