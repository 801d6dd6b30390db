// What a model thought before it answered, folded away.

import { el } from "./dom.js";

const unfolded = new WeakSet(); // the answers whose thought is open, which a redraw must not close

/**
 * The view is hidden while there is no thought. Call `update` as the answer is written.
 * @param {import("./history.js").Turn} answer
 */
export function thoughtView(answer, writing = false) {
  const [label, text] = [el("summary", { class: "quiet" }), el("div", { class: "plain quiet" })];
  const view = el("details", { class: "thought", open: unfolded.has(answer) }, label, text);
  view.addEventListener("toggle", () => (view.open ? unfolded.add(answer) : unfolded.delete(answer)));
  const update = () => {
    view.hidden = !answer.reasoning_content;
    label.textContent = writing && !answer.content ? "Thinking…" : "Thoughts";
    text.textContent = answer.reasoning_content ?? "";
  };
  update();
  return { view, update };
}
