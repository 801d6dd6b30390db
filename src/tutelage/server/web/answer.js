// One answer, and what a person can say about it.

import { copyButton, el, icon, iconButton, notify } from "./dom.js";
import { editorView, openEditor } from "./editor.js";
import { markdown } from "./markdown.js";
import { sourceViews } from "./sources.js";
import { thoughtView } from "./thought.js";
import { rate, undoVote, withdraw } from "./votes.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Turn } from "./turns.js" */

/**
 * An answer's thought and text. Call `update` as more of it is written.
 * @param {Turn} answer
 * @param {boolean} writing
 */
export function textView(answer, writing) {
  const [thought, text] = [thoughtView(answer, writing), el("div", { class: "markdown", "aria-busy": writing })];
  /** @param {Turn} latest */
  const update = (latest) => {
    thought.update(latest);
    text.replaceChildren(...markdown(latest.content));
  };
  update(answer);
  return { element: el("div", {}, thought.element, text, sourceViews(answer.sources ?? [])), update };
}

/** @param {Turn} answer */
export function writingView(answer) {
  const { element, update } = textView(answer, true);
  return { element: el("article", { class: "answer" }, element), update };
}

/**
 * @param {Conversation} conversation
 * @param {Turn} answer
 * @param {boolean} last Only the last answer can be replaced.
 */
export function answerView(conversation, answer, last) {
  /** @param {string} correction */
  const correct = async (correction) => {
    if (!correction.trim() || correction.trim() === answer.content.trim()) return notify("Change the answer first.");
    await rate(conversation, answer, { correction, rating: "down" });
    conversation.changeAnswer(answer, { draft: undefined });
  };
  const names = { label: "A better answer", action: "Save" };
  const below =
    answer.draft === undefined
      ? [correctionView(conversation, answer), actionsView(conversation, answer, last), voteView(conversation, answer)]
      : el("div", { class: "correction" }, editorView(conversation, answer, names, correct));
  return el("article", { class: "answer" }, textView(answer, false).element, below);
}

/** @type {(conversation: Conversation, answer: Turn) => HTMLElement | false} */
function correctionView(conversation, answer) {
  if (!answer.correction) return false;
  const remove = () => confirm("Delete your better answer for good?") && withdraw(conversation, answer, "correction");
  return el(
    "div",
    { class: "correction" },
    el("div", { class: "row quiet" }, "Your better answer", iconButton("bin", "Withdraw your better answer", remove)),
    el("div", { class: "plain" }, answer.correction),
  );
}

/** @type {(conversation: Conversation, answer: Turn, last: boolean) => HTMLElement} */
function actionsView(conversation, answer, last) {
  /** @param {string} rating */
  const press = (rating) => {
    if (answer.rating === rating)
      return answer.vote === "bad" && rating === "down"
        ? undoVote(conversation, answer)
        : withdraw(conversation, answer, "rating");
    if (rating === "up" && answer.correction) return notify("Withdraw your better answer first.", 4);
    return rate(conversation, answer, { rating });
  };
  /** @type {(rating: string, label: string) => HTMLElement} */
  const thumb = (rating, label) =>
    iconButton(rating, label, () => press(rating), { class: rating, "aria-pressed": String(answer.rating === rating) });
  const edit = () => openEditor(conversation, answer.key, answer.correction ?? answer.content);
  const hasEarlier = last && Boolean(answer.earlier?.length);
  return el("div", { class: "row" }, [
    thumb("up", "Good answer"),
    thumb("down", "Bad answer"),
    copyButton(answer.content),
    last && iconButton("again", "Regenerate", () => conversation.answer()),
    hasEarlier && iconButton("back", "Previous answer", () => conversation.showPreviousAnswer(answer.key)),
    el("button", { onclick: edit }, icon("pen"), "Write a better answer"),
    el("span", { class: "quiet" }, answer.note ?? (answer.finish_reason === "length" && "Cut short")),
  ]);
}

/**
 * How the answer's comparison was decided. This is where the models are first named.
 * @type {(conversation: Conversation, answer: Turn) => HTMLElement | false}
 */
function voteView(conversation, answer) {
  const { vote, rival, model } = answer;
  if (!rival || !vote || vote === "deleted") return false;
  const said = { better: "You chose this answer.", tie: "You called it a tie.", bad: "You found both answers bad." };
  const authors = model !== rival.model && ` It was written by ${model}, and the other by ${rival.model}.`;
  const undo = el("button", { onclick: () => undoVote(conversation, answer) }, "Undo vote");
  return el("p", { class: "vote quiet", role: "status" }, said[vote], authors, " ", undo);
}
