// One answer, and what a person can say about it.

import { call } from "./api.js";
import { copyButton, el, icon, iconButton, notify } from "./dom.js";
import { markdown } from "./markdown.js";
import { thoughtView } from "./thought.js";

/** @import { Message, Turn } from "./history.js" */

/** @param {Turn} answer */
export const asMessage = ({ content, reasoning_content, finish_reason }) => ({
  role: "assistant",
  content,
  reasoning_content,
  finish_reason,
});

/**
 * The conversation goes with the rating, so it works however long ago the answer was written.
 * @param {Message[]} context
 * @param {Turn} answer
 * @param {object} fields
 */
export function sendFeedback(context, answer, fields) {
  const about = { completion_id: answer.id, model: answer.model, messages: [...context, asMessage(answer)] };
  return call("POST", "feedback", { ...about, ...fields });
}

/**
 * @param {Message[]} context
 * @param {Turn} answer
 * @param {() => void} changed
 * @param {(() => unknown) | false} regenerate Only the last answer has one.
 */
export function answerView(context, answer, changed, regenerate) {
  const view = el("article", { class: "answer" });

  /** @param {Pick<Turn, "rating" | "correction">} entry */
  function update({ rating, correction }) {
    Object.assign(answer, { rating, correction });
    changed();
    draw();
  }

  /** @param {object} fields */
  const send = async (fields) => update(await sendFeedback(context, answer, fields));

  /**
   * Sending it once more gives the entry's id in the workspace that is served now. A stored id could be another's.
   * @param {"rating" | "correction"} part
   */
  async function withdraw(part) {
    const { id } = await sendFeedback(context, answer, { [part]: answer[part] });
    update(await call("DELETE", `feedback/${id}/${part}`));
  }

  /** @param {string} rating */
  const rate = (rating) => (answer.rating === rating ? withdraw("rating") : send({ rating }));

  function editor() {
    const text = el("textarea", { rows: 5, "aria-label": "A better answer" }, answer.correction ?? answer.content);
    const save = async () => {
      if (!text.value.trim() || text.value === answer.content) return notify("Change the answer first.");
      await send({ correction: text.value, rating: answer.rating ?? "down" });
    };
    const buttons = [
      el("button", { class: "primary", onclick: save }, "Save"),
      el("button", { onclick: draw }, "Cancel"),
    ];
    view.lastChild?.replaceWith(el("div", { class: "correction" }, text, el("div", { class: "row spaced" }, buttons)));
    text.focus();
  }

  function draw() {
    /** @type {(rating: string, label: string) => HTMLElement} */
    const thumb = (rating, label) =>
      iconButton(rating, label, () => rate(rating), {
        class: rating,
        "aria-pressed": String(answer.rating === rating),
      });
    const actions = [
      thumb("up", "Good answer"),
      thumb("down", "Bad answer"),
      copyButton(answer.content),
      regenerate && iconButton("again", "Regenerate", regenerate),
      el("button", { onclick: editor }, icon("pen"), "Write a better answer"),
      el("span", { class: "quiet" }, answer.note ?? (answer.finish_reason === "length" && "Cut short")),
    ];
    const remove = iconButton("bin", "Withdraw your better answer", () => withdraw("correction"));
    const better = [
      el("div", { class: "row quiet" }, "Your better answer", remove),
      el("div", { class: "plain" }, answer.correction),
    ];
    view.replaceChildren(
      answer.reasoning_content ? thoughtView(answer).view : "",
      el("div", { class: "markdown" }, markdown(answer.content)),
      answer.correction ? el("div", { class: "correction" }, better) : "",
      el("div", { class: "row" }, actions),
    );
  }

  draw();
  return view;
}
