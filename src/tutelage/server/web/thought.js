// What a model thought before it answered, folded away.

import { el } from "./dom.js";

/** @import { Turn } from "./turns.js" */

const unfolded = new Set(); // the ids of the answers whose thought is open, which a redraw must not close

/**
 * The view is hidden while there is no thought. `update` fills it.
 * @param {Turn} answer
 * @param {boolean} writing
 */
export function thoughtView({ id }, writing) {
  const [label, text] = [el("summary", { class: "quiet" }), el("div", { class: "plain quiet" })];
  const element = el("details", { class: "thought", open: unfolded.has(id) }, label, text);
  element.addEventListener("toggle", () => (element.open ? unfolded.add(id) : unfolded.delete(id)));
  /** @param {Turn} latest */
  const update = (latest) => {
    id = latest.id; // an answer has none until its first token
    element.hidden = !latest.reasoning_content;
    label.textContent = writing && !latest.content ? "Thinking…" : "Thoughts";
    text.textContent = latest.reasoning_content ?? "";
  };
  return { element, update };
}
