// Two answers side by side. Unless they are labelled, which model wrote which is shown only after the vote.

import { textView } from "./answer.js";
import { el } from "./dom.js";
import { answersOf } from "./turns.js";
import { castVote } from "./votes.js";

/** @import { Turn } from "./turns.js" */

// No key that types a character votes, because the person may be starting their next message.
const SHORTCUTS = [
  { key: "ArrowLeft", symbol: "←" },
  { key: "ArrowRight", symbol: "→" },
];

/** @param {Turn} turn */
const sidesOf = (turn) => (turn.side ? answersOf(turn).reverse() : answersOf(turn));

/**
 * @param {import("./conversation.js").Conversation} conversation
 * @param {Turn} turn One that has a rival.
 */
export function duelView(conversation, turn) {
  const [answers, writing] = [sidesOf(turn), Boolean(turn.writing)];
  let sending = false;
  /** @type {(label: string, side: number, vote: "better" | "tie" | "bad") => HTMLElement} */
  const choice = (label, side, vote) => {
    const onclick = async () => {
      if (sending) return;
      sending = true;
      await castVote(conversation, answers[side], answers[1 - side], vote).finally(() => (sending = false));
    };
    const shortcut = vote === "better" ? SHORTCUTS[side] : undefined;
    const attributes = { class: "outline", onclick, disabled: writing, "aria-keyshortcuts": shortcut?.key ?? false };
    return el("button", attributes, label, shortcut && el("kbd", { "aria-hidden": "true" }, shortcut.symbol));
  };
  const texts = answers.map((answer) => textView(answer, writing));
  const sides = answers.map(({ label }, side) => {
    const better = choice(`${label ?? "AB"[side]} is better`, side, "better");
    return el("div", { class: "side" }, label && el("h2", { class: "quiet" }, label), texts[side].element, better);
  });
  const neither = el("div", { class: "row spaced" }, choice("Tie", 0, "tie"), choice("Both are bad", 0, "bad"));
  /** @param {Turn} latest */
  const update = (latest) => {
    for (const [side, answer] of sidesOf(latest).entries()) texts[side].update(answer);
  };
  const element = el("div", { class: "duel" }, el("div", { class: "sides" }, sides), neither);
  return { element, update: writing ? update : undefined };
}

/**
 * Votes, if a comparison is open and the key is one of its shortcuts.
 * @param {KeyboardEvent} event
 */
export function pressShortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.shiftKey || event.repeat) return;
  const button = document.querySelector(`.duel [aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (button instanceof HTMLElement) button.click();
}
