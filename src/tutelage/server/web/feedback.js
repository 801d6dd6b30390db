// Stored feedback, newest first: everyone's, or only this browser's if the server wants its admin key for more.

import { askForAdminKey, call, deleteEntry } from "./api.js";
import { byId, el, iconButton, keepingFocus } from "./dom.js";

/** @import { Child } from "./dom.js" */
/** @import { Message } from "./turns.js" */

/**
 * @typedef {object} Entry
 * @property {number} id
 * @property {number} created
 * @property {string} model
 * @property {string | null} completion_id
 * @property {Message[]} messages
 * @property {Message | null} answer
 * @property {Message | null} rejected
 * @property {string | null} rejected_model
 * @property {boolean} tie
 * @property {"up" | "down" | null} rating
 * @property {string | null} correction
 */

const COUNTS = { up: "Good", down: "Bad", corrections: "Corrections", comparisons: "Comparisons" };

/** @param {(entry: Entry) => void} deleted Called for each entry that the person deletes. */
export async function showFeedback(deleted) {
  keepingFocus(() => byId("feedback").replaceChildren(el("div", { id: "counts", class: "counts" })));
  await showMore("", deleted);
}

/**
 * @param {string} query
 * @param {(entry: Entry) => void} deleted
 */
async function showMore(query, deleted) {
  const { data, has_more, counts, scope } = await call("GET", `feedback${query}`);
  showCounts(counts);
  if (!query && scope === "own") {
    const unlock = async () => (await askForAdminKey()) && showFeedback(deleted);
    const button = el("button", { class: "outline", onclick: unlock }, "Show everyone's");
    byId("feedback").append(
      el("p", { class: "row spaced quiet" }, "This is the feedback given in this browser.", button),
    );
  }
  const showOlder = () => {
    keepingFocus(() => more.remove());
    return showMore(`?after=${data.at(-1).id}`, deleted);
  };
  const more = el("button", { class: "outline", onclick: showOlder }, "Older");
  const empty = !query && !data.length && el("p", { class: "quiet" }, "Nothing has been rated yet.");
  const views = data.map((/** @type {Entry} */ entry) => entryView(entry, deleted));
  byId("feedback").append(...views, has_more ? more : empty || "");
}

/** @param {Record<string, number>} counts */
function showCounts(counts) {
  /** @param {string[]} count */
  const tile = ([name, label]) =>
    el("div", { class: `quiet ${name}` }, el("strong", {}, counts[name].toLocaleString()), label);
  byId("counts").replaceChildren(...Object.entries(COUNTS).map(tile));
}

/**
 * @param {Entry} entry
 * @param {(entry: Entry) => void} deleted
 */
function entryView(entry, deleted) {
  const { id, created, model, messages, answer, rating, correction, rejected, rejected_model, tie } = entry;
  /** @type {(label: string, text: Child | Child[]) => HTMLElement[]} */
  const line = (label, text) => [el("dt", { class: "quiet" }, label), el("dd", { class: "plain" }, text)];
  /** @param {Message} message */
  const words = (message) => [
    message.content,
    ...(message.tool_calls ?? []).map((call) => JSON.stringify(call.function)),
  ];
  /** @type {(label: string, tone?: string) => HTMLElement} */
  const badge = (label, tone = "") => el("span", { class: `badge ${tone}` }, label);
  const remove = async () => {
    if (!confirm("Delete this feedback for good?")) return;
    await deleteEntry(id);
    deleted(entry);
    keepingFocus(() => view.remove());
    showCounts((await call("GET", "feedback?limit=1")).counts);
  };
  const models = rejected_model && rejected_model !== model ? `${model} against ${rejected_model}` : model;
  const heading = [
    rating && badge(COUNTS[rating], rating),
    correction && badge("Correction"),
    rejected && badge(tie ? "Tie" : "Comparison"),
    el("span", { class: "quiet" }, `${models} · ${new Date(1000 * created).toLocaleString()}`),
    iconButton("bin", "Delete feedback", remove),
  ];
  const lines = [
    ...messages.map((message) => line(message.role[0].toUpperCase() + message.role.slice(1), words(message))),
    answer && line(rejected && !tie ? "Chosen" : "Answer", words(answer)),
    rejected && line(tie ? "Tied with" : "Rejected", words(rejected)),
    correction && line("Correction", correction),
  ];
  const view = el("article", { class: "entry" }, el("div", { class: "row" }, heading), el("dl", {}, lines.flat()));
  return view;
}
