// Chats, kept in this browser alone. Each has its own key, so two tabs do not overwrite each other's.

import { notify } from "./dom.js";

/**
 * @typedef {object} Message
 * @property {string} role
 * @property {string} content
 * @property {string} [reasoning_content]
 * @property {string} [finish_reason]
 * @property {{function: object}[]} [tool_calls]
 */

/**
 * What the page stores with an answer.
 * @typedef {object} AnswerDetails
 * @property {string} [id] The completion's id.
 * @property {string} [model]
 * @property {string} [system] The system prompt that it was written with.
 * @property {string | null} [rating]
 * @property {string | null} [correction]
 * @property {string} [note]
 */

/** @typedef {Message & AnswerDetails} Turn */

/**
 * @typedef {object} Chat
 * @property {number} version
 * @property {string} id
 * @property {string} system
 * @property {number | null} temperature Null leaves it to the model.
 * @property {Turn[]} turns
 */

const PREFIX = "tutelage-chat-";
const VERSION = 1;

/**
 * @param {Partial<Chat>} settings
 * @returns {Chat}
 */
export function newChat({ system = "", temperature = null } = {}) {
  return {
    version: VERSION,
    id: `${Date.now()}-${Math.random().toString(36).slice(2)}`,
    system,
    temperature,
    turns: [],
  };
}

/** @returns {Chat[]} */
export function savedChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys
    .sort()
    .reverse()
    .map((key) => JSON.parse(localStorage[key]));
}

/** @param {Chat} chat */
export function saveChat(chat) {
  try {
    if (chat.turns.length) localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
  } catch {
    notify("This browser has no room for the chat. Delete some older ones.", 8);
  }
}

/** @param {Chat} chat */
export const deleteChat = (chat) => localStorage.removeItem(PREFIX + chat.id);
