// A box in which a turn's text is rewritten. What is typed is stored as the turn's draft.

import { el } from "./dom.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Turn } from "./turns.js" */

/**
 * @param {Conversation} conversation
 * @param {string} key
 * @param {string | undefined} draft None closes the editor.
 */
const setDraft = (conversation, key, draft) => conversation.change(key, (turn) => ({ ...turn, draft }));

/**
 * @param {Conversation} conversation
 * @param {string} key
 * @param {string} text
 */
export function openEditor(conversation, key, text) {
  conversation.change(key, (turn) => ({ ...turn, draft: turn.draft ?? text }));
  const box = document.querySelector(`[data-key="${CSS.escape(key)}"] textarea`);
  if (box instanceof HTMLElement) box.focus();
}

/**
 * @param {Conversation} conversation
 * @param {Turn} turn
 * @param {{label: string, action: string}} names Of the box, and of the button that submits it.
 * @param {(text: string) => unknown} submit
 */
export function editorView(conversation, { key, draft }, { label, action }, submit) {
  const box = el("textarea", { rows: 5, "aria-label": label }, draft);
  box.addEventListener("input", () => setDraft(conversation, key, box.value));
  const buttons = [
    el("button", { class: "primary", onclick: () => submit(box.value) }, action),
    el("button", { onclick: () => setDraft(conversation, key, undefined) }, "Cancel"),
  ];
  return el("div", { class: "editor" }, box, el("div", { class: "row spaced" }, buttons));
}
