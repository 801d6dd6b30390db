// The server's fine-tuning jobs, and the files that they read.

import { call } from "./api.js";

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {"queued" | "running" | "succeeded" | "failed" | "cancelled"} status
 * @property {number} created_at
 * @property {string} model The one that it starts from.
 * @property {string | null} fine_tuned_model
 * @property {string} training_file
 * @property {{message: string} | null} error
 * @property {{filename?: string}} metadata The page notes the file's name there.
 */

/**
 * @typedef {object} Step
 * @property {number} step
 * @property {number} total_steps
 * @property {number} seconds Since training began.
 * @property {number | null} train_loss
 * @property {number | null} [valid_loss]
 */

/** @typedef {{id: string, type: "metrics" | "message", message: string, data: Step & {line?: number}}} JobEvent */

export const STATUSES = {
  queued: "Waiting",
  running: "Training",
  succeeded: "Done",
  failed: "Failed",
  cancelled: "Stopped",
};

/** @param {Job} job */
export const isUnfinished = ({ status }) => status === "queued" || status === "running";

/** @returns {Promise<Job[]>} Newest first. */
export const listJobs = async () => (await call("GET", "fine_tuning/jobs?limit=10000")).data;

/**
 * The events after the one with this id, oldest first. The server lists them from the newest back.
 * @param {string} job
 * @param {string} known Empty for all.
 */
export async function eventsSince(job, known) {
  /** @type {JobEvent[]} */
  const found = [];
  for (let more = true; more; ) {
    const query = `limit=${known ? 100 : 10000}&after=${found.at(-1)?.id ?? ""}`;
    const page = await call("GET", `fine_tuning/jobs/${job}/events?${query}`);
    found.push(...page.data.filter((/** @type {JobEvent} */ event) => event.id > known));
    more = page.has_more && page.last_id > known;
  }
  return found.reverse();
}

/**
 * Takes an upload off the server, unless a job has it.
 * @param {string} file
 */
export async function deleteUnusedFile(file) {
  if ((await listJobs()).some((job) => job.training_file === file)) return;
  await call("DELETE", `files/${file}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
}
