// Words a refusal in terms of the conversation that the reader sees, and finds what would let it go on.

import { postJson } from "./server.js";
import { requestFor } from "./settings.js";

const PART = /^messages\[(\d+)\]\.content\[(\d+)\]/;
const SHARE_TO_KEEP = 0.75; // of the context, when turns are dropped; the rest is for the next answers

/**
 * `earlier` are the turns that `request` repeated before `turn`. Resolves to { problem, label, mend }, where `mend`
 * changes the turns so that asking again can succeed. `isTooLong` says that no such change would do.
 */
export async function findRemedy(error, request, earlier, turn) {
  const [, message, part] = PART.exec(error.param ?? "") ?? [];
  if (message) {
    const index = (message - (request.messages[0].role === "system" ? 1 : 0)) / 2;
    return withoutAttachment(error, [...earlier, turn][index], part, turn);
  }
  if (error.code !== "context_length_exceeded") return { problem: error.message };
  if (!earlier.length || (await shareOfContext([], turn)) >= 1) {
    const sizes = error.message.replace(/^prompt is too long: /, "").replace(/ Please reduce .*/, "");
    return { problem: `This message is too long for the model. ${sizes}`, isTooLong: true };
  }
  const oldest = earlier.slice(0, await numberToDrop(earlier, turn));
  return {
    problem: "The conversation is full: the model's context has no room for this message.",
    label: oldest.length === 1 ? "Drop the oldest turn" : `Drop the oldest ${oldest.length} turns`,
    mend: () => oldest.forEach((each) => each.change({ isDropped: true })),
  };
}

function withoutAttachment(error, owner, part, turn) {
  const attachment = owner?.attachments[part];
  if (!attachment) return { problem: error.message };
  const { name } = attachment;
  const problem = `${name}${owner === turn ? "" : ", from an earlier message"}${error.message.replace(PART, "")}`;
  if (owner === turn && !turn.saved.text && turn.attachments.length === 1) return { problem }; // Nothing would be left.
  return { problem, label: `Go on without ${name}`, mend: () => owner.leaveOut(attachment) };
}

/** The fewest that leave room, found by bisection. */
async function numberToDrop(earlier, turn) {
  let [low, high] = [1, earlier.length];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if ((await shareOfContext(earlier.slice(middle), turn)) <= SHARE_TO_KEEP) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** A server that cannot count gives 0, and asking again then shows its error. */
async function shareOfContext(earlier, turn) {
  const { model, messages } = requestFor([...earlier.flatMap((each) => each.messages), turn.question]);
  try {
    const counted = await postJson("tokenize", { model, messages });
    return counted.count / counted.max_model_len;
  } catch (error) {
    return error.code === "context_length_exceeded" ? Infinity : 0;
  }
}
