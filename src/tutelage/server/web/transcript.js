// Draws the open chat. A turn's view is rebuilt only if the turn has changed, so focus, selections and editors last.

import { answerView, writingView } from "./answer.js";
import { byId, el, keepingFocus, setChildren } from "./dom.js";
import { duelView } from "./duel.js";
import { openEditor } from "./editor.js";
import { markdown } from "./markdown.js";
import { questionView } from "./question.js";
import { mapAnswers } from "./turns.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Turn } from "./turns.js" */

/**
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(turn: Turn) => void} [update] Shows more of a turn that is being written.
 */

export class Transcript {
  /** @type {Map<string, View & {state: string}>} By key. `state` is all that the view was built from. */
  views = new Map();

  /** @param {Conversation} conversation */
  constructor(conversation) {
    this.conversation = conversation;
  }

  draw() {
    const { chat, failure, overflowed } = this.conversation;
    const last = chat.turns.at(-1);
    const start = chat.turns.findLast((turn) => turn.role === "assistant")?.from;
    const elements = chat.turns.flatMap((turn) => {
      // An editor holds its own text, so a keystroke is no reason to rebuild it.
      const shown = turn.writing
        ? Boolean(turn.rival)
        : mapAnswers(turn, ({ draft }) => ({ draft: draft?.slice(0, 0) }));
      const view = this.cached(turn.key, [shown, turn === last], () => this.turnView(turn, turn === last));
      view.update?.(turn);
      return turn.key === start ? [this.cached("start", [], startView).element, view.element] : [view.element];
    });
    const ending = this.cached("ending", [last?.key, failure, overflowed], () => ({ element: this.endingView() }));
    withAutoScroll(() => keepingFocus(() => setChildren(byId("turns"), [...elements, ending.element])));
  }

  /**
   * @param {string} key
   * @param {unknown[]} inputs
   * @param {() => View} build
   */
  cached(key, inputs, build) {
    const state = JSON.stringify(inputs);
    let view = this.views.get(key);
    if (view?.state !== state) {
      view = { ...build(), state };
      view.element.dataset.key = key;
      this.views.set(key, view);
    }
    return view;
  }

  /**
   * @param {Turn} turn
   * @param {boolean} last
   * @returns {View}
   */
  turnView(turn, last) {
    if (turn.role === "user") return { element: questionView(this.conversation, turn) };
    if (turn.rival && (turn.writing || (last && !turn.vote))) return duelView(this.conversation, turn);
    return turn.writing ? writingView(turn) : { element: answerView(this.conversation, turn, last) };
  }

  /** What follows the turns: a welcome, or the ways on from a failure. */
  endingView() {
    const { conversation } = this;
    const { chat, failure, overflowed } = conversation;
    const last = chat.turns.at(-1);
    if (!last) {
      const advice = "Rate its answers, or write better ones. Then `tutelage improve` teaches the model from them.";
      return el("div", { class: "welcome markdown" }, markdown(`# Talk to your model\n${advice}`));
    }
    if (!failure && last.role !== "user") return el("div");
    /** @type {(label: string, onclick: () => unknown) => HTMLElement} */
    const button = (label, onclick) => el("button", { class: "outline", onclick }, label);
    const shorten = () => conversation.answerShortened();
    const edit = () => openEditor(conversation, last.key, last.content);
    const ways = [
      overflowed && conversation.shorterStart() && button("Leave out the oldest messages", shorten),
      overflowed && last.role === "user" && button("Edit my message", edit),
      button("Try again", () => conversation.answer()),
    ];
    return el(
      "div",
      {},
      el("p", { class: "failure", role: "alert" }, failure),
      el("div", { class: "row spaced" }, ways),
    );
  }
}

const startView = () => ({
  element: el("p", { class: "start quiet" }, "The model no longer sees the messages above."),
});

/**
 * Makes a change and keeps the newest text in view, unless the reader has scrolled up or is editing.
 * @param {() => void} change
 */
function withAutoScroll(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  const editing = document.activeElement?.matches("#turns textarea");
  if (atEnd && !editing && !byId("turns").hidden) scroller.scrollTop = scroller.scrollHeight;
}
