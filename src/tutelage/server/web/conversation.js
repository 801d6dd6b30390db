// The open chat, and the changes that can be made to it. Each is stored at once.

import { ApiError, listModels, streamAnswer } from "./api.js";
import { messageOf } from "./dom.js";
import { addChat, newChat, saveTurn, updateChat } from "./history.js";
import { BEFORE, comparedModels } from "./pickers.js";
import { answersOf, contextOf, mapAnswers, nextKey, settled, withTurn } from "./turns.js";

/** @import { Chat } from "./history.js" */
/** @import { Turn } from "./turns.js" */

const MIN_RESAMPLE_TEMPERATURE = 0.7; // below this, one model's second answer tends to repeat its first

export class Conversation {
  /** @type {AbortController | null} Set while this tab receives an answer. */
  writing = null;
  failure = "";
  overflowed = false; // whether the failure is that the model's context is full

  /**
   * @param {Chat} chat
   * @param {object} page
   * @param {() => boolean} page.comparing Whether the next message gets two answers.
   * @param {(streaming: boolean) => void} page.changed
   * @param {() => void} page.titled Called when the chat gets its title, or another.
   * @param {(chat: Chat) => Conversation} page.open
   */
  constructor(chat, page) {
    this.chat = chat;
    this.page = page;
  }

  /** Whether an answer is being written, in this tab or another. */
  get busy() {
    return Boolean(this.writing) || this.chat.turns.some((turn) => turn.writing);
  }

  /**
   * @param {string} key
   * @param {Turn | undefined} turn None removes it.
   */
  save(key, turn, streaming = false) {
    this.chat.turns = withTurn(this.chat.turns, key, turn);
    saveTurn(this.chat.id, key, turn);
    this.page.changed(streaming);
  }

  /**
   * @param {string} key
   * @param {(turn: Turn) => Turn} change Gets the turn as it is now, which may be newer than a view's.
   */
  change(key, change) {
    const turn = this.chat.turns.find((each) => each.key === key);
    if (turn) this.save(key, change(turn));
  }

  /**
   * Finds the answer by its completion's id, because it may have been regenerated while a request was under way.
   * @param {Turn} answer
   * @param {Partial<Turn>} fields
   */
  changeAnswer({ key, id }, fields) {
    this.change(key, (turn) => mapAnswers(turn, (answer) => answer.id === id && fields));
  }

  /** @param {string} content */
  say(content) {
    const question = { key: nextKey(this.chat.turns), role: "user", content };
    if (!this.chat.turns.length) addChat({ ...this.chat, turns: [question] });
    this.save(question.key, question);
    this.page.titled();
    return this.answer();
  }

  /**
   * Asks again in other words. If the chat went on after the question, it is kept, and a new one branches off.
   * @param {Turn} question
   * @param {string} content
   */
  reword({ key }, content) {
    const { chat } = this;
    if (chat.turns.at(-1)?.key === key) {
      if (chat.turns.length === 1) updateChat(chat.id, { title: content.slice(0, 80) });
      this.save(key, { key, role: "user", content });
      this.page.titled();
      return this.answer();
    }
    this.change(key, (turn) => ({ ...turn, draft: undefined }));
    const turns = [...chat.turns.filter((turn) => turn.key < key), { key, role: "user", content }];
    const branch = { ...newChat(chat), turns };
    addChat(branch);
    return this.page.open(branch).answer();
  }

  /** @param {string} key */
  showPreviousAnswer(key) {
    this.change(key, ({ earlier = [], ...shown }) => ({
      ...earlier[earlier.length - 1],
      earlier: [shown, ...earlier.slice(0, -1)],
    }));
  }

  /** Where the model's view of the chat would start without the older half of its questions, if there are several. */
  shorterStart(from = this.chat.turns.findLast((turn) => turn.role === "assistant")?.from ?? "") {
    const questions = this.chat.turns.filter((turn) => turn.role === "user" && turn.key >= from);
    return questions.length > 1 ? questions[Math.floor(questions.length / 2)].key : undefined;
  }

  /** Answers the last question, and leaves out more of the oldest turns until the rest fits. */
  async answerShortened() {
    for (let from = this.shorterStart(); from && this.overflowed; from = this.shorterStart(from)) {
      await this.answer(from);
    }
  }

  /**
   * Answers the last question. An answer that it already has is kept among the new one's `earlier`.
   * @param {string} [from] The key of the first turn to send. By default, it is the same as for the latest answer.
   */
  async answer(from = this.chat.turns.findLast((turn) => turn.role === "assistant")?.from) {
    if (this.busy) return;
    const { chat } = this;
    const { earlier = [], ...last } = chat.turns[chat.turns.length - 1];
    const regenerating = last.role === "assistant";
    const key = regenerating ? last.key : `${last.key}-answer`;
    const blank = { key, role: "assistant", content: "", finish_reason: "length", system: chat.system.trim(), from };
    /** @type {Turn} */
    const turn = { ...blank, writing: true, earlier: regenerating ? [...earlier, last] : [] };
    if (this.page.comparing()) Object.assign(turn, { side: 0, rival: { ...blank, side: 1 } });
    if (turn.rival && chat.against === chat.model + BEFORE) {
      Object.assign(turn, { side: 1, label: "After", rival: { ...blank, side: 0, label: "Before" } });
    }

    const writing = new AbortController();
    Object.assign(this, { writing, failure: "", overflowed: false });
    const finish = () => {
      this.writing = null;
      this.save(key, settled(turn));
    };
    writing.signal.addEventListener("abort", finish); // at once, since the page may be closing
    this.save(key, turn);
    try {
      await this.stream(turn, writing.signal, regenerating);
    } catch (error) {
      if (writing.signal.aborted) return;
      this.failure = messageOf(error);
      this.overflowed = error instanceof ApiError && error.code === "context_length_exceeded";
    }
    writing.abort();
  }

  /**
   * Fills a turn's answer, and its rival's. A comparison's two models take their sides at random, unless those are labelled.
   * @param {Turn} turn
   * @param {AbortSignal} signal
   * @param {boolean} resample
   */
  async stream(turn, signal, resample) {
    const { turns, temperature, maxTokens } = this.chat;
    const answers = answersOf(turn);
    const models = turn.rival ? [...new Set(comparedModels(this.chat, await listModels()))] : [this.chat.model];
    if (!turn.label && Math.random() < 0.5) models.reverse();
    const mustDiffer = resample || answers.length > models.length;
    const body = {
      messages: contextOf(turns, turn),
      temperature: mustDiffer ? Math.max(temperature ?? 0, MIN_RESAMPLE_TEMPERATURE) : temperature,
      max_tokens: maxTokens,
    };
    const changed = () => signal.aborted || this.save(turn.key, turn, true);
    await Promise.all(
      answers.map((answer, side) =>
        streamAnswer(answer, { ...body, model: models[side] ?? models[0] }, signal, changed),
      ),
    );
  }

  stop() {
    this.writing?.abort();
  }
}
