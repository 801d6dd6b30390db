// How a job's model did on the rows that it was not trained on.

import { el, table } from "./dom.js";
import { sampleView } from "./preview.js";

/** @typedef {{prompt: string, expected: string, answer: string, against: string | null}} Sample */

/**
 * @typedef {object} Verdict
 * @property {string} outcome
 * @property {string | null} task
 * @property {string} headline
 * @property {string[]} summary
 * @property {string[][][]} tables
 * @property {string[]} notes
 * @property {Sample[]} samples
 * @property {Sample[]} mistakes
 */

const OPEN_MISTAKES = 10; // a longer list starts folded

/** @param {Verdict} verdict */
export function outcomeView({ outcome, headline, summary }) {
  const tone = { better: "up", worse: "down" }[outcome] ?? "";
  const sentences = summary.map((sentence) => el("p", {}, sentence));
  return el("div", { class: `outcome ${tone}` }, el("p", {}, el("strong", {}, headline)), sentences);
}

/** @param {Verdict} verdict */
export function evidenceViews({ task, tables, notes, samples, mistakes }) {
  /** @type {(title: string, open: boolean, contents: HTMLElement[]) => HTMLElement | false} */
  const section = (title, open, contents) =>
    contents.length > 0 && el("details", { open }, el("summary", {}, el("strong", {}, title)), contents);
  const wrong = task === "free text" ? "Answers that differ from yours" : "Wrong answers";
  const figures = tables.map((rows) => table("Figures", rows));
  return [
    section(`${wrong} (${mistakes.length})`, mistakes.length <= OPEN_MISTAKES, mistakes.map(answersView)),
    section("Answers before and after", false, samples.map(answersView)),
    section("Figures", false, [...figures, ...notes.map((note) => el("p", { class: "quiet" }, note))]),
  ];
}

/** @param {Sample} sample */
function answersView({ prompt, expected, answer, against }) {
  const before = against === null ? [] : [["Before", against]];
  return sampleView([["Question", prompt], ...before, ["It answered", answer], ["In your file", expected]]);
}
