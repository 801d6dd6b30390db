// Stored feedback, newest first: everyone's, or only this browser's if the server wants its admin key for more.

import { askForKey, call, deleteEntry } from "./api.js";
import { byId, el, iconButton } from "./dom.js";

/** @import { Child } from "./dom.js" */
/** @import { Message } from "./history.js" */

/**
 * @typedef {object} Entry
 * @property {number} id
 * @property {number} created
 * @property {string} model
 * @property {Message[]} messages
 * @property {Message | null} answer
 * @property {Message | null} rejected
 * @property {"up" | "down" | null} rating
 * @property {string | null} correction
 */

const COUNTS = { up: "Good", down: "Bad", corrections: "Corrections", comparisons: "Comparisons" };

export async function showFeedback() {
  byId("feedback").replaceChildren(el("div", { id: "counts", class: "counts" }));
  await showMore("");
}

/** @param {string} query */
async function showMore(query) {
  const { data, has_more, counts, scope } = await call("GET", `feedback${query}`);
  showCounts(counts);
  if (!query && scope === "own") {
    const unlock = async () => (await askForKey("Everyone's feedback needs the admin key")) && showFeedback();
    const button = el("button", { class: "outline", onclick: unlock }, "Show everyone's");
    byId("feedback").append(
      el("p", { class: "row spaced quiet" }, "This is the feedback given in this browser.", button),
    );
  }
  const showOlder = () => {
    more.remove();
    return showMore(`?after=${data.at(-1).id}`);
  };
  const more = el("button", { class: "outline", onclick: showOlder }, "Older");
  const empty = !query && !data.length && el("p", { class: "quiet" }, "Nothing has been rated yet.");
  byId("feedback").append(...data.map(entryView), has_more ? more : empty || "");
}

/** @param {Record<string, number>} counts */
function showCounts(counts) {
  /** @param {string[]} count */
  const tile = ([name, label]) =>
    el("div", { class: `quiet ${name}` }, el("strong", {}, counts[name].toLocaleString()), label);
  byId("counts").replaceChildren(...Object.entries(COUNTS).map(tile));
}

/** @param {Entry} entry */
function entryView({ id, created, model, messages, answer, rating, correction, rejected }) {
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
    view.remove();
    showCounts((await call("GET", "feedback?limit=1")).counts);
  };
  const heading = [
    rating && badge(COUNTS[rating], rating),
    correction && badge("Correction"),
    rejected && badge("Comparison"),
    el("span", { class: "quiet" }, `${model} · ${new Date(1000 * created).toLocaleString()}`),
    iconButton("bin", "Delete feedback", remove),
  ];
  const lines = [
    ...messages.map((message) => line(message.role[0].toUpperCase() + message.role.slice(1), words(message))),
    answer && line(rejected ? "Chosen" : "Answer", words(answer)),
    rejected && line("Rejected", words(rejected)),
    correction && line("Correction", correction),
  ];
  const view = el("article", { class: "entry" }, el("div", { class: "row" }, heading), el("dl", {}, lines.flat()));
  return view;
}
