// The open chat: its turns, and the answers being written to its last one.

import { answerView } from "./answer.js";
import { modelNames, streamAnswer } from "./api.js";
import { byId, el, field, messageOf } from "./dom.js";
import { duelView } from "./duel.js";
import { saveChat } from "./history.js";
import { markdown } from "./markdown.js";
import { thoughtView } from "./thought.js";

/** @import { Chat, Turn } from "./history.js" */

const MIN_RESAMPLE_TEMPERATURE = 0.7; // below this, one model's second answer tends to repeat its first

export class Conversation {
  /** @type {Turn[]} One answer while it is written, or two until one is chosen. */
  drafts = [];
  /** @type {AbortController | null} Set while answers are written. */
  writing = null;
  /** @type {HTMLElement[]} */
  panes = [];
  /** @type {ReturnType<typeof thoughtView>[]} */
  thoughts = [];
  failure = "";
  closed = false;
  deleted = false;
  frame = 0; // the pending animation frame

  /**
   * @param {Chat} chat
   * @param {() => void} changed Called when anything outside the turns may need drawing.
   */
  constructor(chat, changed) {
    this.chat = chat;
    this.changed = changed;
  }

  /**
   * What the model was sent for the turn at `index`.
   * @param {number} index
   * @param {string} [system]
   */
  context(index, system) {
    /** @param {Turn} turn */
    const sent = ({ role, content, reasoning_content }) => ({ role, content, reasoning_content });
    const turns = this.chat.turns.slice(0, index).map(sent);
    return system ? [{ role: "system", content: system }, ...turns] : turns;
  }

  /** @param {string} content */
  say(content) {
    if (this.drafts.length) this.chat.turns.push(this.drafts[0]); // a comparison that was left undecided
    this.chat.turns.push({ role: "user", content });
    return this.answer();
  }

  async answer(resample = false) {
    const { chat } = this;
    const system = chat.system.trim();
    /** @returns {Turn} */
    const blank = () => ({ role: "assistant", content: "", finish_reason: "length", system });
    const drafts = byId("compare").ariaPressed === "true" ? [blank(), blank()] : [blank()];
    const writing = new AbortController();
    Object.assign(this, { drafts, writing, failure: "" });
    this.save();
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    try {
      const models = drafts.length > 1 ? await modelNames() : [""];
      if (Math.random() < 0.5) models.reverse();
      const mustDiffer = resample || drafts.length > models.length;
      const temperature = mustDiffer ? Math.max(chat.temperature ?? 0, MIN_RESAMPLE_TEMPERATURE) : chat.temperature;
      const body = { messages: this.context(chat.turns.length, system), temperature };
      /** @type {(draft: Turn, side: number) => Promise<void>} */
      const start = (draft, side) =>
        streamAnswer(draft, { ...body, model: models[side] ?? "" }, writing.signal, () => this.drawDraftsSoon());
      await Promise.all(drafts.map(start));
    } catch (error) {
      writing.abort();
      this.failure = messageOf(error);
    }
    this.writing = null;
    if (this.failure || drafts.some((draft) => !draft.id)) this.drafts = [];
    if (this.drafts.length === 1) chat.turns.push(...this.drafts.splice(0));
    this.save();
    const duel = document.querySelector(".duel");
    if (duel instanceof HTMLElement && !field("message").value) duel.focus({ preventScroll: true });
  }

  /** Stop writing, and never draw again: another chat is being opened. */
  close() {
    this.closed = true;
    this.writing?.abort();
  }

  save() {
    if (!this.deleted) saveChat(this.chat);
    if (!this.closed) withAutoScroll(() => this.draw());
    this.changed();
  }

  draw() {
    const { turns } = this.chat;
    const regenerate = () => {
      turns.pop();
      return this.answer(true);
    };
    const views = turns.map((turn, index) => {
      if (turn.role === "user") return el("div", { class: "user" }, turn.content);
      const last = index === turns.length - 1;
      return answerView(this.context(index, turn.system), turn, () => saveChat(this.chat), last && regenerate);
    });
    byId("turns").replaceChildren(...views, this.ending());
  }

  /** What follows the finished turns. */
  ending() {
    const { drafts, chat } = this;
    /** @param {Turn} draft */
    const pane = (draft) =>
      el("div", { class: "markdown", "aria-busy": Boolean(this.writing) }, markdown(draft.content));
    this.panes = drafts.map(pane);
    this.thoughts = drafts.map((draft) => thoughtView(draft, Boolean(this.writing)));
    const sides = this.panes.map((pane, side) => el("div", {}, this.thoughts[side].view, pane));
    if (drafts.length === 1) return el("article", { class: "answer" }, sides);
    if (drafts.length === 2) {
      /** @param {Turn} answer */
      const chosen = (answer) => {
        if (this.drafts !== drafts) return; // the chat went on while the choice was being sent
        chat.turns.push(answer);
        this.drafts = [];
        this.save();
        byId("message").focus();
      };
      return duelView(this.context(chat.turns.length, drafts[0].system), drafts, sides, !this.writing, chosen);
    }
    if (chat.turns.at(-1)?.role === "user") {
      const retry = el("button", { class: "outline", onclick: () => this.answer() }, "Try again");
      return el("div", {}, el("p", { class: "failure", role: "alert" }, this.failure), retry);
    }
    const advice = "Rate its answers, or write better ones. Then `tutelage improve` teaches the model from them.";
    return chat.turns.length
      ? ""
      : el("div", { class: "welcome markdown" }, markdown(`# Talk to your model\n${advice}`));
  }

  drawDraftsSoon() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      /** @type {(draft: Turn, side: number) => void} */
      const draw = (draft, side) => {
        this.thoughts[side].update();
        this.panes[side].replaceChildren(...markdown(draft.content));
      };
      withAutoScroll(() => this.drafts.forEach(draw));
    });
  }
}

/**
 * Makes a change and keeps the newest text in view, unless the reader has scrolled up.
 * @param {() => void} change
 */
function withAutoScroll(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd && !byId("turns").hidden) scroller.scrollTop = scroller.scrollHeight;
}
