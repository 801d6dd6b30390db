// Two answers side by side. Which model wrote which is shown only after the choice.

import { asMessage, sendFeedback } from "./answer.js";
import { el, isComposing, reporting } from "./dom.js";

/** @import { Message, Turn } from "./history.js" */

/** @type {Record<string, string>} */
const SHORTCUTS = { ArrowLeft: "1", ArrowRight: "2" };

/**
 * @param {Message[]} context
 * @param {Turn[]} answers
 * @param {HTMLElement[]} panes They show the answers.
 * @param {boolean} ready Whether a choice can be made yet.
 * @param {(answer: Turn) => void} chosen Gets the answer that stays in the chat.
 */
export function duelView(context, answers, panes, ready, chosen) {
  /** @param {Turn} answer */
  const named = (answer) => (answers[0].model === answers[1].model ? "" : ` It was written by ${answer.model}.`);
  /** @type {(better: Turn, worse: Turn) => Promise<void>} */
  const prefer = async (better, worse) => {
    await sendFeedback(context, better, { rejected: asMessage(worse) });
    chosen({ ...better, note: `You chose this answer.${named(better)}` });
  };
  const dislikeBoth = async () => {
    await Promise.all(answers.map((answer) => sendFeedback(context, answer, { rating: "down" })));
    chosen({ ...answers[0], rating: "down" });
  };

  /** @type {(key: string, label: string, action: () => unknown) => HTMLElement} */
  const choice = (key, label, action) => {
    const once = async () => {
      if (!ready) return;
      ready = false;
      await Promise.resolve(action()).finally(() => (ready = true));
    };
    const attributes = { class: "outline", onclick: once, disabled: !ready, "aria-keyshortcuts": key };
    return el("button", attributes, label, el("kbd", { "aria-hidden": "true" }, key.toUpperCase()));
  };
  const sides = panes.map((pane, side) => {
    const button = choice(`${side + 1}`, `${"AB"[side]} is better`, () => prefer(answers[side], answers[1 - side]));
    return el("div", { class: "side" }, pane, button);
  });
  const neither = [choice("t", "Tie", () => chosen(answers[0])), choice("b", "Both are bad", dislikeBoth)];
  const view = el("div", { class: "duel", tabindex: -1 }, el("div", { class: "sides" }, sides));
  view.append(el("div", { class: "row spaced" }, neither));
  return view;
}

export const pressShortcut = reporting((/** @type {KeyboardEvent} */ event) => {
  const typing = (event.target instanceof Element && event.target.matches("textarea, input")) || isComposing(event);
  if (typing || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = SHORTCUTS[event.key] ?? event.key.toLowerCase();
  const buttons = [...document.querySelectorAll("#turns:not([hidden]) .duel [aria-keyshortcuts]")];
  const button = buttons.find((candidate) => candidate.getAttribute("aria-keyshortcuts") === key);
  if (!(button instanceof HTMLElement)) return;
  event.preventDefault();
  button.click();
});
