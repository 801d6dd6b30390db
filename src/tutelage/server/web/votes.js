// Sends what a person says about answers to the server, and then notes it in the chat.

import { call, deleteEntry } from "./api.js";
import { answersOf, contextOf } from "./turns.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Turn } from "./turns.js" */

/** @param {Turn} answer */
const asMessage = ({ role, content, reasoning_content, finish_reason }) => ({
  role,
  content,
  reasoning_content,
  finish_reason,
});

/**
 * The conversation goes with the feedback, so it works however long ago the answer was written.
 * @param {Conversation} conversation
 * @param {Turn} answer
 * @param {object} fields
 */
function post(conversation, answer, fields) {
  const messages = [...contextOf(conversation.chat.turns, answer), asMessage(answer)];
  return call("POST", "feedback", { completion_id: answer.id, model: answer.model, messages, ...fields });
}

/**
 * @param {Conversation} conversation
 * @param {Turn} answer
 * @param {Pick<Turn, "rating" | "correction">} fields
 */
export async function rate(conversation, answer, fields) {
  const { rating, correction } = await post(conversation, answer, fields);
  conversation.changeAnswer(answer, { rating, correction });
}

/**
 * Sending it once more gives the entry's id in the workspace that is served now. A stored id could be another's.
 * @param {Conversation} conversation
 * @param {Turn} answer
 * @param {"rating" | "correction"} part
 */
export async function withdraw(conversation, answer, part) {
  const { id } = await post(conversation, answer, { [part]: answer[part] });
  const { rating, correction } = await call("DELETE", `feedback/${id}/${part}`);
  conversation.changeAnswer(answer, { rating, correction });
}

/** @type {(other: Turn, vote: Turn["vote"]) => object} */
const comparison = (other, vote) => ({ rejected: asMessage(other), rejected_model: other.model, tie: vote === "tie" });

/**
 * Decides a comparison.
 * @param {Conversation} conversation
 * @param {Turn} kept The answer that stays in the chat.
 * @param {Turn} other
 * @param {"better" | "tie" | "bad"} vote
 */
export async function castVote(conversation, kept, other, vote) {
  if (vote === "bad") await Promise.all([kept, other].map((answer) => rate(conversation, answer, { rating: "down" })));
  else await post(conversation, kept, comparison(other, vote));
  conversation.change(kept.key, (turn) => {
    const { earlier, rival, ...first } = turn;
    if (rival?.id === kept.id && rival) return { ...rival, rival: first, earlier, vote };
    return turn.id === kept.id ? { ...turn, vote } : turn;
  });
}

/**
 * Removes all that a comparison's vote stored.
 * @param {Conversation} conversation
 * @param {Turn} turn
 */
export async function undoVote(conversation, turn) {
  if (turn.vote === "bad") {
    const disliked = answersOf(turn).filter((answer) => answer.rating === "down");
    await Promise.all(disliked.map((answer) => withdraw(conversation, answer, "rating")));
  } else if (turn.rival) {
    await deleteEntry((await post(conversation, turn, comparison(turn.rival, turn.vote))).id);
  }
  conversation.changeAnswer(turn, { vote: undefined });
}

/**
 * The fields of an answer that change when an entry is deleted.
 * @param {import("./feedback.js").Entry} entry
 * @param {Turn} answer
 * @returns {Partial<Turn> | false}
 */
export function afterDeleting({ completion_id: id, rejected }, answer) {
  if (rejected) return answer.id === id && { note: undefined, vote: answer.vote && "deleted" };
  const endsVote = answer.vote === "bad" && answersOf(answer).some((each) => each.id === id);
  return {
    ...(answer.id === id && { rating: undefined, correction: undefined }),
    ...(endsVote && { vote: "deleted" }),
  };
}
