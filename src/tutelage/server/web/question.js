// One of the person's own messages.

import { el, iconButton, notify } from "./dom.js";
import { editorView, openEditor } from "./editor.js";

/**
 * @param {import("./conversation.js").Conversation} conversation
 * @param {import("./turns.js").Turn} question
 */
export function questionView(conversation, question) {
  /** @param {string} text */
  const submit = (text) =>
    text.trim() ? conversation.reword(question, text.trim()) : notify("Write something first.");
  const edit = iconButton("pen", "Edit", () => openEditor(conversation, question.key, question.content));
  const contents =
    question.draft === undefined
      ? [edit, el("div", { class: "user" }, question.content)]
      : editorView(conversation, question, { label: "Your new wording", action: "Ask again" }, submit);
  return el("div", { class: "question" }, contents);
}
