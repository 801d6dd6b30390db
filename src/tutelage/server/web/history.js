// Chats, kept in this browser alone. Each turn has its own storage key, so two tabs can add to one chat at once.

import { notify } from "./dom.js";
import { mapAnswers, settled, withTurn } from "./turns.js";

/** @import { Turn } from "./turns.js" */

/**
 * @typedef {object} Settings
 * @property {string} system
 * @property {number | null} temperature Null leaves it to the model.
 * @property {number | null} [maxTokens]
 * @property {string} [model] If it is empty, the server chooses.
 * @property {string} [against] The second model of a comparison. If it is empty, that of `--compare`, or else the first.
 */

/**
 * @typedef {object} Contents
 * @property {number} version
 * @property {string} id
 * @property {string} [title]
 * @property {Turn[]} turns Version 1 stored them in the chat's record. They stay there, and stored turns override them.
 */

/** @typedef {Settings & Contents} Chat */

const CHAT = "tutelage-chat-";
const VERSION = 2;

/** @param {string} id */
const turnPrefix = (id) => `tutelage-turn-${id}/`;

/** @param {string} prefix */
const keysWith = (prefix) => Object.keys(localStorage).filter((key) => key.startsWith(prefix));

/** @param {string} key */
const read = (key) => JSON.parse(localStorage.getItem(key) ?? "null") ?? undefined;

/**
 * @param {string} key
 * @param {object} value
 */
function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    notify("This browser has no room for the chat. Delete some older ones.", 8);
  }
}

/**
 * @param {Partial<Settings>} settings
 * @returns {Chat}
 */
export function newChat({ system = "", temperature = null, maxTokens = null, model = "", against = "" } = {}) {
  const id = `${Date.now()}-${Math.random().toString(36).slice(2)}`;
  return { version: VERSION, id, system, temperature, maxTokens, model, against, turns: [] };
}

/** Each stored chat's id and title, newest first. */
export const savedChats = () =>
  keysWith(CHAT)
    .sort()
    .reverse()
    .map(read)
    .map((/** @type {Chat} */ { id, title, turns }) => ({ id, title: title ?? turns[0].content.slice(0, 80) }));

/**
 * An answer that was being written comes back as far as it had got.
 * @param {string} id
 * @returns {Chat | undefined}
 */
export function loadChat(id) {
  /** @type {Chat | undefined} */
  const chat = read(CHAT + id);
  if (!chat) return;
  const digits = String(Date.now()).length; // so that these keys sort before those of `nextKey`
  let turns = chat.turns.map((turn, index) => ({ ...turn, key: String(index).padStart(digits, "0") }));
  for (const turn of keysWith(turnPrefix(id)).map(read)) turns = withTurn(turns, turn.key, settled(turn));
  return { ...chat, turns };
}

/**
 * Stores a chat that is not stored yet, with its turns.
 * @param {Chat} chat
 */
export function addChat(chat) {
  write(CHAT + chat.id, { ...chat, version: VERSION, title: chat.turns[0].content.slice(0, 80), turns: [] });
  for (const turn of chat.turns) saveTurn(chat.id, turn.key, turn);
}

/**
 * Like `saveTurn`, this does nothing to a chat that has no turns yet, or was deleted.
 * @param {string} id
 * @param {Partial<Chat>} fields
 */
export function updateChat(id, fields) {
  if (CHAT + id in localStorage) write(CHAT + id, { ...read(CHAT + id), ...fields });
}

/**
 * @param {string} id
 * @param {string} key
 * @param {Turn | undefined} turn None removes it.
 */
export function saveTurn(id, key, turn) {
  if (!turn) localStorage.removeItem(turnPrefix(id) + key);
  else if (CHAT + id in localStorage) write(turnPrefix(id) + key, turn);
}

/** @param {string} id */
export function deleteChat(id) {
  for (const key of [CHAT + id, ...keysWith(turnPrefix(id))]) localStorage.removeItem(key);
}

/**
 * Applies `change` to every answer of every stored chat.
 * @param {Parameters<typeof mapAnswers>[1]} change
 */
export function changeSavedAnswers(change) {
  for (const { id } of savedChats()) {
    for (const turn of loadChat(id)?.turns ?? []) {
      const changed = mapAnswers(turn, change);
      if (JSON.stringify(changed) !== JSON.stringify(turn)) saveTurn(id, turn.key, changed);
    }
  }
}

/**
 * Reports what other tabs store and remove.
 * @param {(id: string, chat: Chat | undefined) => void} chatChanged
 * @param {(id: string, key: string, turn: Turn | undefined) => void} turnChanged
 */
export function watchOtherTabs(chatChanged, turnChanged) {
  addEventListener("storage", ({ key }) => {
    const [, id, turnKey] = key?.match(/^tutelage-(?:chat|turn)-([^/]+)(?:\/(.+))?$/) ?? [];
    if (key && id) turnKey ? turnChanged(id, turnKey, read(key)) : chatChanged(id, read(key));
  });
}
