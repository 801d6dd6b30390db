// A job's model: its verdict, and trying, promoting and downloading it.

import { ApiError, call, request } from "./api.js";
import { el, icon } from "./dom.js";
import { evidenceViews, outcomeView } from "./verdict.js";

/** @typedef {{promoted: "latest" | "earlier" | null, replaces: string | null}} Promotion */

const NO_VERDICT = "There is no verdict, as happens with too few rows to hold any out. The log has the cause.";

/**
 * @param {import("./jobs.js").Job} job
 * @param {string} model
 * @param {import("./job.js").Page} page
 */
export async function resultView(job, model, page) {
  const path = `fine_tuning/jobs/${job.id}`;
  /** @type {import("./verdict.js").Verdict | undefined} */
  const verdict = await call("GET", `${path}/verdict`).catch((error) => {
    if (!(error instanceof ApiError && error.code === "no_verdict")) throw error;
  });
  /** @type {Promotion} */
  let promotion = await call("GET", `${path}/promotion`);
  const status = el("p", { class: "quiet", role: "status" });
  let busy = false;

  const draw = () => {
    promote.textContent = promotion.promoted ? "Undo promotion" : "Promote";
    promote.hidden = promotion.promoted === "earlier";
    status.textContent = describe(promotion);
  };
  /** @type {(meanwhile: string, action: () => Promise<void>) => () => Promise<void>} */
  const oneAtATime = (meanwhile, action) => async () => {
    if (busy) return;
    [busy, status.textContent] = [true, meanwhile];
    await action().finally(() => {
      busy = false;
      draw();
    });
  };
  const onPromote = oneAtATime("Loading the model…", async () => {
    const inDoubt = !promotion.promoted && verdict?.outcome !== "better";
    if (inDoubt && !confirm("This model was not shown to be better. Promote it anyway?")) return;
    promotion = await call(promotion.promoted ? "DELETE" : "POST", `${path}/promotion`);
    await page.modelsChanged();
  });
  const onDownload = oneAtATime("Fetching the model…", () => save(`${path}/model.zip`));
  const promote = el("button", { class: "outline", onclick: onPromote });
  const buttons = [
    el("button", { class: "primary", onclick: () => page.compare(model) }, "Chat with before and after"),
    promote,
    el("button", { class: "outline", onclick: onDownload }, icon("download"), "Download"),
  ];
  draw();
  const outcome = verdict ? outcomeView(verdict) : el("p", { class: "outcome" }, NO_VERDICT);
  return el("div", {}, outcome, el("div", { class: "row spaced" }, buttons), status, verdict && evidenceViews(verdict));
}

/** @param {Promotion} promotion */
function describe({ promoted, replaces }) {
  if (promoted === "latest") return "It is promoted: this server's chat and apps get this model, also after a restart.";
  if (promoted) return "It was promoted, and another model has been since.";
  return replaces
    ? `Promoting puts it in the place of ${replaces}, for this server's chat and apps. That can be undone.`
    : "Promoting makes it the model that this server's chat and apps get. That can be undone.";
}

/**
 * A plain link could not send the key.
 * @param {string} path
 */
async function save(path) {
  const response = await request("GET", path);
  const name = response.headers.get("content-disposition")?.split('"')[1] ?? "";
  const href = URL.createObjectURL(await response.blob());
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // the browser has opened it by then
}
