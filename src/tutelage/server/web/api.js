// The server's API, which is the same one that any other program calls.

import { byId } from "./dom.js";

/** @import { Turn } from "./history.js" */

export const keyDialog = /** @type {HTMLDialogElement} */ (byId("key-dialog"));

class ApiError extends Error {
  status = 0;
}

/**
 * Asks for a key, which the tab then sends with each request. False if none was given.
 * @param {string} label
 */
export async function askForKey(label) {
  byId("key-label").textContent = label;
  if (!keyDialog.open) keyDialog.showModal();
  await new Promise((resolve) => keyDialog.addEventListener("close", resolve, { once: true }));
  if (keyDialog.returnValue) sessionStorage.setItem("tutelage-key", keyDialog.returnValue);
  return Boolean(keyDialog.returnValue);
}

/** The secret by which the server knows this browser's feedback. `randomUUID` would need HTTPS. */
function feedbackToken() {
  const token = localStorage.getItem("tutelage-token") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  localStorage.setItem("tutelage-token", token);
  return token;
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
async function request(method, path, body, signal) {
  const key = sessionStorage.getItem("tutelage-key");
  const headers = new Headers({ "Content-Type": "application/json" });
  if (key) headers.set("Authorization", `Bearer ${key}`);
  if (path.startsWith("feedback")) headers.set("X-Feedback-Token", feedbackToken());
  const response = await fetch(`v1/${path}`, { method, headers, signal, body: JSON.stringify(body) }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached. Is `tutelage serve` still running?");
  });
  if (response.status === 401 && (await askForKey("This server needs its API key"))) {
    return request(method, path, body, signal);
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw Object.assign(new ApiError(refusal?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export const call = async (method, path, body) => (await request(method, path, body)).json();

export async function modelNames() {
  /** @type {{data: {id: string}[]}} */
  const { data } = await call("GET", "models");
  return data.map((model) => model.id);
}

/** @param {number} entry */
export const deleteEntry = (entry) =>
  call("DELETE", `feedback/${entry}`).catch((error) => {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
  });

/**
 * Fills `answer` as the model writes it. One that is stopped early keeps the finish reason "length".
 * @param {Turn} answer
 * @param {object} body
 * @param {AbortSignal} signal
 * @param {() => void} changed
 */
export async function streamAnswer(answer, body, signal, changed) {
  try {
    const response = await request("POST", "chat/completions", { ...body, stream: true }, signal);
    if (!response.body) throw new Error("The server sent no answer.");
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const events = (rest + part.value).split("\n\n");
      rest = events.pop() ?? "";
      for (const event of events.filter((text) => text.startsWith("data: {"))) {
        const { id, model, choices, error } = JSON.parse(event.slice("data: ".length));
        if (error) throw new Error(error.message);
        const { delta, finish_reason } = choices[0];
        Object.assign(answer, { id, model, content: answer.content + (delta.content ?? "") });
        if (delta.reasoning_content)
          answer.reasoning_content = (answer.reasoning_content ?? "") + delta.reasoning_content;
        answer.finish_reason = finish_reason ?? answer.finish_reason;
      }
      changed();
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}
