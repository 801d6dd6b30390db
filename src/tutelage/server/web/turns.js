// What a chat is made of: turns, each with a key that it keeps through every change.

/**
 * @typedef {object} Message
 * @property {string} role
 * @property {string} content
 * @property {string} [reasoning_content]
 * @property {string} [finish_reason]
 * @property {{function: object}[]} [tool_calls]
 */

/**
 * What the page stores with a message.
 * @typedef {object} Details
 * @property {string} key Turns are sorted by it.
 * @property {string} [draft] The text in its editor, while that is open.
 * @property {boolean} [writing] Whether some tab is still receiving it.
 * @property {string} [id] The completion's id.
 * @property {string} [model]
 * @property {import("./sources.js").Source[]} [sources]
 * @property {string} [system] The system prompt that it was written with.
 * @property {string} [from] The key of the first turn that the model was sent, if that is not the chat's first.
 * @property {string | null} [rating]
 * @property {string | null} [correction]
 * @property {Turn[]} [earlier] The answers that it was regenerated from, oldest first.
 * @property {Turn} [rival] The answer that it is compared with.
 * @property {string} [label] What is shown above it, in a comparison that is not blind.
 * @property {number} [side] 0 for a comparison's A, and 1 for its B.
 * @property {"better" | "tie" | "bad" | "deleted"} [vote] How it fared against its rival.
 * @property {string} [note] What a chat of version 1 has in place of `rival` and `vote`.
 */

/** @typedef {Message & Details} Turn */

/**
 * A key that sorts after every turn's, even if the clock was set back, and that no other tab will choose.
 * @param {Turn[]} turns
 */
export function nextKey(turns) {
  const time = Math.max(Date.now(), Number.parseInt(turns.at(-1)?.key ?? "0", 10) + 1);
  return `${time}-${Math.random().toString(36).slice(2)}`;
}

/**
 * The turns with `turn` under `key`, or with that key removed if there is no turn.
 * @param {Turn[]} turns
 * @param {string} key
 * @param {Turn | undefined} turn
 */
export const withTurn = (turns, key, turn) =>
  [...turns.filter((each) => each.key !== key), ...(turn ? [turn] : [])].sort((a, b) => (a.key < b.key ? -1 : 1));

/**
 * What the model is sent, or was sent, for this answer.
 * @param {Turn[]} turns
 * @param {Turn} answer
 * @returns {Message[]}
 */
export function contextOf(turns, { key, system, from = "" }) {
  const sent = turns
    .filter((turn) => from <= turn.key && turn.key < key)
    .map(({ role, content, reasoning_content }) => ({ role, content, reasoning_content }));
  return system ? [{ role: "system", content: system }, ...sent] : sent;
}

/** @param {Turn} turn */
export const answersOf = (turn) => (turn.rival ? [turn, turn.rival] : [turn]);

/**
 * What is left of a turn when its writing ends, however early: the answers that had begun, or else the one before.
 * @param {Turn} turn
 * @returns {Turn | undefined}
 */
export function settled(turn) {
  if (!turn.writing) return turn;
  /** @param {Turn} answer */
  const begun = (answer) => answer.content || answer.reasoning_content || answer.finish_reason !== "length";
  const [[first, rival], earlier = []] = [answersOf(turn).filter(begun), turn.earlier];
  if (first) return { ...first, rival, earlier, writing: undefined };
  return earlier.length ? { ...earlier[earlier.length - 1], earlier: earlier.slice(0, -1) } : undefined;
}

/**
 * Applies `change` to a turn, and to each rival and earlier answer in it.
 * @param {Turn} turn
 * @param {(answer: Turn) => Partial<Turn> | false} change Gives the fields to replace.
 * @returns {Turn}
 */
export const mapAnswers = (turn, change) => ({
  ...turn,
  rival: turn.rival && mapAnswers(turn.rival, change),
  earlier: turn.earlier?.map((answer) => mapAnswers(answer, change)),
  ...change(turn),
});
