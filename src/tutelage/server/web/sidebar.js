// The list of chats. One that was deleted in this tab can be brought back until the page is left.

import { byId, el, iconButton, keepingFocus } from "./dom.js";
import { addChat, deleteChat, loadChat, savedChats } from "./history.js";

/** @import { Chat } from "./history.js" */

/** @type {Map<string, Chat>} */
const deleted = new Map();

/**
 * @param {object} page
 * @param {string} page.current The id of the chat that is shown, if one is.
 * @param {(id: string) => void} page.open
 * @param {(id: string) => void} page.deleted
 */
export function drawChats(page) {
  /** @param {{id: string, title?: string}} chat */
  const item = ({ id, title }) => {
    const remove = () => {
      const chat = loadChat(id);
      if (chat) deleted.set(id, chat);
      deleteChat(id);
      page.deleted(id);
      byId(`undo-${id}`)?.focus();
    };
    const restore = () => {
      const chat = deleted.get(id);
      if (chat) addChat(chat);
      deleted.delete(id);
      page.open(id);
    };
    const contents = deleted.has(id)
      ? [el("span", { class: "quiet" }, "Chat deleted."), el("button", { id: `undo-${id}`, onclick: restore }, "Undo")]
      : [
          el("button", { class: "open", onclick: () => page.open(id) }, title),
          iconButton("bin", "Delete chat", remove, { class: "delete" }),
        ];
    return el("li", { class: id === page.current && "current", "data-key": id }, contents);
  };
  const chats = [...savedChats(), ...deleted.values()].sort((a, b) => (a.id < b.id ? 1 : -1));
  keepingFocus(() => byId("history").replaceChildren(...chats.map(item)));
}
