// One question and its answer: streams the answer, and shows both with the speed.

import { asContentPart, preview } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { element, say, update } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { chatAsCurl, streamChat } from "./server.js";

const DRAW_MS = 60;
const ENDINGS = { length: "reached the token limit", stopped: "stopped" };

export class Turn {
  #request;
  #text = "";
  #reasoning = "";
  #tokens = 0;
  #drawnTokens = 0;
  #ending = null; // the finish reason, "stopped" or "failed"
  #sentAt;
  #firstAt;
  #lastAt;

  #thoughts = element("details.reasoning", { hidden: "" }, element("summary", "Reasoning"), element("div"));
  #answer = element("div.answer");
  #problem = element("p.problem", { role: "alert", hidden: "" });
  #speed = element("span.speed.note", "Waiting for the first token");

  constructor(text, attachments, askAgain) {
    const parts = [...attachments.map(asContentPart), ...(text ? [{ type: "text", text }] : [])];
    this.question = { role: "user", content: attachments.length ? parts : text };
    const again = element("button.quiet.again", "Try again");
    again.onclick = askAgain;
    const copyText = element("span.copy-text", copyButton("Copy", () => this.#text));
    const copyCurl = copyButton("Copy as curl", () => chatAsCurl(this.#request));
    this.node = element(
      "article.turn",
      { "aria-busy": "true" }, // A screen reader waits for the whole answer.
      element("div.question", attachments.map(preview), text),
      this.#thoughts,
      this.#answer,
      this.#problem,
      element("footer", this.#speed, element("div.actions", again, copyText, copyCurl)),
    );
  }

  /** What later requests repeat. A turn with no answer is left out, or a refused picture would spoil them all. */
  get messages() {
    return this.#text ? [this.question, { role: "assistant", content: this.#text }] : [];
  }

  async answer(request, signal) {
    this.#request = request;
    this.#sentAt = performance.now();
    const timer = setInterval(() => this.#tokens > this.#drawnTokens && this.#draw(), DRAW_MS);
    let problem = "";
    try {
      for await (const chunk of streamChat(request, signal)) this.#take(chunk);
    } catch (error) {
      this.#ending = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) problem = error.message;
    }
    clearInterval(timer);
    this.#draw();
    say(this.#problem, problem);
    this.node.setAttribute("aria-busy", "false");
  }

  #take({ choices: [choice], usage }) {
    this.#text += choice?.delta.content ?? "";
    this.#reasoning += choice?.delta.reasoning ?? "";
    this.#ending ??= choice?.finish_reason;
    if (usage?.completion_tokens > this.#tokens) {
      this.#tokens = usage.completion_tokens;
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
    }
  }

  #draw() {
    this.#drawnTokens = this.#tokens;
    this.#thoughts.hidden = !this.#reasoning;
    this.#thoughts.lastChild.textContent = this.#reasoning.trim();
    update(this.#answer, renderMarkdown(this.#text));
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    const facts = [
      this.#tokens && `${this.#tokens} token${this.#tokens === 1 ? "" : "s"}`,
      seconds > 0.05 && `${((this.#tokens - 1) / seconds).toFixed(1)} tokens/s`, // One burst has no rate.
      this.#tokens && `first in ${Math.round(this.#firstAt - this.#sentAt)} ms`,
      ENDINGS[this.#ending],
    ];
    this.#speed.textContent = facts.filter(Boolean).join(" · ");
  }
}
