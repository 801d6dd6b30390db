// The form that leads from a file to a job, under the list of earlier jobs.

import { ApiError, call } from "./api.js";
import { chosenBase, drawBases } from "./bases.js";
import { byId, el, field, keepingFocus, messageOf, notify, reporting } from "./dom.js";
import { deleteUnusedFile, listJobs, STATUSES } from "./jobs.js";
import { columnsOption, columnsView, rowsView } from "./preview.js";

/**
 * What has been entered so far. The tab keeps it, so it outlasts a reload.
 * @typedef {object} Draft
 * @property {number} version
 * @property {{id: string, filename: string}} [file]
 * @property {string} [sheet]
 * @property {import("./preview.js").Parts} [parts] Without them, the server finds the columns by their names.
 * @property {string} [model]
 * @property {string} [suffix]
 * @property {string} [decline]
 */

const DRAFT = "tutelage-training";
const VERSION = 1;

/** @type {Draft} */
let draft = JSON.parse(sessionStorage.getItem(DRAFT) ?? "null") ?? { version: VERSION };
let reading = new AbortController(); // aborted when a newer choice makes the answers on their way useless
/** @type {(id: string) => unknown} */
let openJob;

/** @param {Partial<Draft>} fields */
function change(fields) {
  draft = { ...draft, ...fields };
  sessionStorage.setItem(DRAFT, JSON.stringify(draft));
}

/** The part of a request that says what to train on. */
function dataRequest() {
  const options = { sheet: draft.sheet, columns: draft.parts && columnsOption(draft.parts) };
  return { training_file: draft.file?.id, options };
}

/** @param {typeof openJob} open */
export async function showTraining(open) {
  openJob = open;
  byId("training-failure").replaceChildren();
  for (const name of /** @type {const} */ (["suffix", "decline"])) field(name).value = draft[name] ?? "";
  drawFileName();
  try {
    drawJobs(await listJobs());
    await readFile();
  } catch (error) {
    const again = el("button", { class: "outline", onclick: () => showTraining(open) }, "Try again");
    byId("training-failure").replaceChildren(el("p", { class: "failure", role: "alert" }, messageOf(error)), again);
  }
}

/** @param {import("./jobs.js").Job[]} jobs */
function drawJobs(jobs) {
  const cards = jobs.map(({ id, status, created_at, model, fine_tuned_model, metadata }) => {
    const date = new Date(1000 * created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const details = el("span", { class: "quiet" }, [metadata.filename, date].filter(Boolean).join(" · "));
    const tone = status === "succeeded" ? "up" : status === "failed" ? "down" : "";
    const badge = el("span", { class: `badge ${tone}` }, STATUSES[status]);
    const name = el("span", {}, fine_tuned_model ?? model, details);
    return el("button", { class: "card", onclick: () => openJob(id) }, name, badge);
  });
  const [newest, older] = [cards.slice(0, 3), cards.slice(3)];
  const folded = older.length > 0 && el("details", {}, el("summary", { class: "quiet" }, "Older ones"), older);
  byId("jobs").replaceChildren(el("div", {}, jobs.length > 0 && el("h2", {}, "Your models"), newest, folded));
}

function drawFileName() {
  byId("file-name").textContent = draft.file?.filename ?? "Drop a spreadsheet here";
}

/** @param {File | undefined} file */
export async function dropFile(file) {
  if (!file) return;
  const [form, earlier] = [new FormData(), draft.file];
  form.set("purpose", "fine-tune");
  form.set("file", file);
  byId("file-name").textContent = `Sending ${file.name}…`;
  try {
    const { id, filename } = await call("POST", "files", form);
    change({ file: { id, filename }, sheet: undefined, parts: undefined });
  } finally {
    drawFileName();
  }
  if (earlier) await deleteUnusedFile(earlier.id);
  await readFile();
}

/** Shows how the file reads with the present choices, and then what training on it would take. */
async function readFile() {
  reading.abort();
  reading = new AbortController();
  const { signal } = reading;
  byId("starting").hidden = true;
  byId("reading").hidden = !draft.file;
  if (!draft.file) return;
  /** @type {import("./preview.js").Preview | undefined} */
  const preview = await call("POST", "fine_tuning/preview", dataRequest()).catch((error) => {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
  });
  if (signal.aborted) return;
  if (!preview) {
    change({ file: undefined }); // it has been deleted
    drawFileName();
    return readFile();
  }
  const columns = columnsView(preview, draft, (choice) => {
    change(choice);
    return readFile();
  });
  keepingFocus(() => byId("columns").replaceChildren(...columns));
  byId("rows").replaceChildren(...rowsView(preview, draft.parts));
  if (preview.problem || (draft.parts && !columnsOption(draft.parts))) return;
  byId("bases").replaceChildren();
  byId("starting").hidden = false;
  await drawBases(dataRequest(), draft.model, (model) => change({ model }), signal);
}

async function start() {
  const [model, { training_file, options }] = [chosenBase(), dataRequest()];
  if (!model) return notify("Choose a model to start from.", 4);
  const job = await call("POST", "fine_tuning/jobs", {
    model,
    training_file,
    options: { ...options, decline: draft.decline?.trim() || undefined },
    suffix: draft.suffix?.replace(/^-+|-+$/g, ""),
    metadata: { filename: draft.file?.filename.slice(0, 200) },
  });
  reading.abort();
  return openJob(job.id);
}

byId("choose-file").onclick = () => byId("file").click();
byId("file").onchange = reporting(() => {
  const file = field("file").files?.[0];
  field("file").value = ""; // so that the same file can be chosen again, after it was edited
  return dropFile(file);
});
byId("suffix").oninput = () => {
  const suffix = field("suffix").value.replace(/[^\w.-]/g, "-"); // all that a model's name may hold
  if (suffix !== field("suffix").value) field("suffix").value = suffix;
  change({ suffix });
};
byId("decline").oninput = () => change({ decline: field("decline").value });
byId("start").onclick = reporting(start);
