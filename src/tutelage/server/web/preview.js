// How the server read a file: its columns, each with a meaning that can be corrected, and the rows that result.

import { el, table } from "./dom.js";
import { count } from "./format.js";

/**
 * @typedef {object} Preview
 * @property {string[]} sheets
 * @property {{name: string, part: string | null, cells: string[]}[]} columns
 * @property {number} rows
 * @property {string | null} task
 * @property {{role: string, content: string}[][]} examples
 * @property {string[]} notes
 * @property {number} unusable_rows
 * @property {string[]} unusable The first of them, each with its place and reason.
 * @property {string | null} problem
 */

/** @typedef {[column: string, part: string][]} Parts What each column is, in the terms of `--columns`. */

/** @type {Record<string, string>} */
const PARTS = {
  "": "Not used",
  prompt: "Question",
  response: "Answer",
  record: "Field of a JSON answer",
  system: "Instructions",
  reasoning: "Reasoning",
  messages: "Whole conversation",
  text: "Plain text",
};

/** @type {Record<string, string>} */
const ROLES = { user: "Question", assistant: "Answer", system: "Instructions", tool: "Tool", text: "Text" };

/**
 * The value of `--columns`, or nothing if these parts do not make a whole row.
 * @param {Parts} parts
 */
export function columnsOption(parts) {
  const groups = Map.groupBy(parts, ([, part]) => part);
  groups.delete("");
  const answered = groups.has("prompt") && groups.has("response") !== groups.has("record");
  if (!(answered || groups.has("messages") || groups.has("text"))) return;
  return [...groups].map(([part, columns]) => `${part}=${columns.map(([name]) => name).join("+")}`).join(",");
}

/**
 * @param {Preview} preview
 * @param {{sheet?: string, parts?: Parts}} chosen
 * @param {(choice: {sheet?: string, parts?: Parts}) => unknown} choose
 */
export function columnsView({ sheets, columns }, chosen, choose) {
  /** @type {Parts} */
  const parts = chosen.parts ?? columns.map(({ name, part }) => [name, part ?? ""]);
  const partOf = new Map(parts);
  const heading = columns.map(({ name }) => {
    const part = partOf.get(name) ?? "";
    const options = Object.entries({ ...PARTS, [part]: PARTS[part] ?? part });
    return select(name, options, part, (value) => choose({ parts: [...partOf.set(name, value)] }));
  });
  const body = (columns[0]?.cells ?? []).map((_, row) =>
    columns.map(({ name, cells }) => el("div", { class: partOf.get(name) ? "cell" : "cell quiet" }, cells[row])),
  );
  const titles = [["", "Find the one with data"], ...sheets.map((title) => [title, title])];
  const chooseSheet = (/** @type {string} */ sheet) => choose({ sheet: sheet || undefined, parts: undefined });
  return [
    sheets.length > 1 && select("Sheet", titles, chosen.sheet ?? "", chooseSheet),
    columns.length > 0 && table("The file's first rows", [heading, ...body]),
  ].filter((view) => view !== false);
}

/** @type {(label: string, options: string[][], chosen: string, choose: (value: string) => unknown) => HTMLElement} */
function select(label, options, chosen, choose) {
  const items = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  /** @type {HTMLSelectElement} */
  const control = el("select", { "aria-label": label, onchange: () => choose(control.value) }, items);
  return el("label", {}, label, control);
}

/**
 * @param {Preview} preview
 * @param {Parts | undefined} parts Those that the person chose, if they chose any.
 */
export function rowsView(preview, parts) {
  const { columns, sheets, problem, rows, task, examples, notes, unusable, unusable_rows } = preview;
  // The reader's own messages for these two cases tell which flag to pass.
  if (parts ? !columnsOption(parts) : problem && columns.length > 1 && !columns.some(({ part }) => part)) {
    return [el("p", { class: "failure" }, "Choose above which column holds the question, and which the answer.")];
  }
  if (problem) {
    const said = sheets.length > 1 ? problem.replace("with --sheet", "above") : problem;
    return [el("p", { class: "failure plain" }, said)];
  }
  /** @type {(summary: string, lines: string[], open: boolean) => HTMLElement} */
  const folded = (summary, lines, open) =>
    el("details", { class: "quiet", open }, el("summary", {}, summary), ...lines.map((line) => el("p", {}, line)));
  return [
    el("p", {}, el("strong", {}, `${count(rows, "row")} can be used.`), ` The task: ${task}. The first row reads:`),
    sampleView(examples[0].map(({ role, content }) => [ROLES[role] ?? role, content])),
    unusable_rows > 0 && folded(`${count(unusable_rows, "row")} will be left out`, unusable, unusable_rows <= 3),
    folded("More about the file", notes, false),
  ].filter((view) => view !== false);
}

/** @param {string[][]} texts Each with its name. */
export function sampleView(texts) {
  const items = texts.flatMap(([name, text]) => [
    el("dt", { class: "quiet" }, name),
    el("dd", { class: "plain" }, text),
  ]);
  return el("div", { class: "sample" }, el("dl", {}, items));
}
