// One job, from the queue to its model. All of it is read from the server, so a reload loses nothing.

import { ApiError, call } from "./api.js";
import { curveView } from "./curve.js";
import { byId, el, keepingFocus, messageOf } from "./dom.js";
import { duration } from "./format.js";
import { deleteUnusedFile, eventsSince, isUnfinished, STATUSES } from "./jobs.js";
import { resultView } from "./result.js";

/** @import { Job, JobEvent, Step } from "./jobs.js" */

/**
 * @typedef {object} Page
 * @property {() => unknown} back Shows the form.
 * @property {(model: string) => void} compare Opens a chat with a job's model and the one that it started from.
 * @property {() => Promise<void>} modelsChanged
 */

const POLL_MILLISECONDS = 1000;

let following = new AbortController();

export const leaveJob = () => following.abort();

/**
 * Shows a job until it ends or the person leaves. If the server is away, as during a restart, it keeps asking.
 * @param {string} id
 * @param {Page} page
 */
export async function followJob(id, page) {
  following = new AbortController();
  const { signal } = following;
  const view = new JobView(id, page);
  while (!signal.aborted) {
    try {
      if (!(await view.update())) return;
    } catch (error) {
      view.failure.textContent = messageOf(error);
      if (error instanceof ApiError && error.status < 500) return;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

class JobView {
  /** @type {JobEvent[]} */
  events = [];
  heading = el("h2", { role: "status" });
  origin = el("p", { class: "quiet" });
  failure = el("p", { class: "failure plain", role: "alert" });
  progress = el("div");
  result = el("div");
  buttons = el("div", { class: "row spaced" });
  log = el("pre");

  /**
   * @param {string} id
   * @param {Page} page
   */
  constructor(id, page) {
    this.id = id;
    this.page = page;
    const log = el("details", { class: "quiet" }, el("summary", {}, "Log"), this.log);
    byId("job").replaceChildren(this.heading, this.origin, this.failure, this.result, this.progress, this.buttons, log);
  }

  /** Whether the job may still change. */
  async update() {
    /** @type {Job} */
    const job = await call("GET", `fine_tuning/jobs/${this.id}`);
    this.events = this.events.concat(await eventsSince(this.id, this.events.at(-1)?.id ?? ""));
    if (job.fine_tuned_model) {
      this.result.replaceChildren(await resultView(job, job.fine_tuned_model, this.page));
      await this.page.modelsChanged();
    }
    const steps = this.events.filter(({ type }) => type === "metrics").map(({ data }) => data);
    this.origin.textContent = `From ${job.model}${job.metadata.filename ? ` and ${job.metadata.filename}` : ""}`;
    this.failure.textContent = job.error?.message ?? "";
    this.progress.replaceChildren(el("div", {}, progressViews(job, steps), steps.length > 0 && curveView(steps)));
    this.log.textContent = this.events.flatMap(({ data, message }) => (data.line ? message : [])).join("\n");
    const heading = job.fine_tuned_model ?? STATUSES[job.status];
    if (this.heading.textContent !== heading) {
      this.heading.textContent = heading;
      keepingFocus(() => this.buttons.replaceChildren(...this.buttonsFor(job)));
    }
    return isUnfinished(job);
  }

  /** @param {Job} job */
  buttonsFor(job) {
    const stop = () => confirm("Stop for good? No model is kept.") && call("POST", `fine_tuning/jobs/${job.id}/cancel`);
    const remove = async () => {
      if (!confirm("Delete this job and its model for good?")) return;
      await call("DELETE", `fine_tuning/jobs/${job.id}`);
      if (job.metadata.filename) await deleteUnusedFile(job.training_file);
      await this.page.modelsChanged();
      return this.page.back();
    };
    if (isUnfinished(job)) return [el("button", { class: "outline", onclick: stop }, "Stop training")];
    return [
      el("button", { class: "outline", onclick: this.page.back }, "Train another"),
      el("button", { onclick: remove }, "Delete"),
    ];
  }
}

/** @type {(job: Job, steps: Step[]) => HTMLElement[]} */
function progressViews(job, steps) {
  if (!isUnfinished(job)) return [];
  const [first, last] = [steps[0], steps.at(-1)];
  const bar = el("progress", { "aria-label": "Progress" });
  let said = job.status === "queued" ? "Jobs run one at a time." : "Getting ready. A new model is downloaded first.";
  if (last && last.step === last.total_steps) said = "Testing the model on rows that it has not seen.";
  else if (last) {
    const pace = (last.seconds - first.seconds) / (last.step - first.step); // the first step also compiles kernels
    const left = pace > 0 ? `, with ${duration(pace * (last.total_steps - last.step))} left` : "";
    said = `Step ${last.step} of ${last.total_steps}${left}.`;
    bar.value = last.step / last.total_steps;
  }
  return [el("p", {}, said), bar, el("p", { class: "quiet" }, "You can close this page. The server goes on.")];
}
