// The passages of the server's documents that an answer rests on. Each unfolds to show its text.

import { el } from "./dom.js";

/**
 * @typedef {object} Source
 * @property {string} document
 * @property {string} heading
 * @property {number | null} page
 * @property {string} text
 */

/** @param {Source[]} sources */
export function sourceViews(sources) {
  return sources.map(({ document, page, heading, text }) => {
    const name = [document, page && `page ${page}`, heading].filter(Boolean).join(", ");
    const label = el("summary", { class: "quiet" }, `Source: ${name}`);
    return el("details", { class: "source" }, label, el("div", { class: "plain quiet" }, text));
  });
}
