// The server's API, which is the same one that any other program calls.

import { askForKey, bearer, storedKey } from "./key.js";

/** @import { Turn } from "./turns.js" */

export class ApiError extends Error {
  status = 0;
  code = "";
}

/** The secret by which the server knows this browser's feedback. `randomUUID` would need HTTPS. */
function feedbackToken() {
  const token = localStorage.getItem("tutelage-token") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  localStorage.setItem("tutelage-token", token);
  return token;
}

/**
 * @param {string} key
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
function send(key, method, path, body, signal) {
  const isForm = body instanceof FormData;
  const headers = new Headers(isForm ? {} : { "Content-Type": "application/json" });
  if (key) headers.set("Authorization", bearer(key));
  if (path.startsWith("feedback")) headers.set("X-Feedback-Token", feedbackToken());
  return fetch(`v1/${path}`, { method, headers, signal, body: isForm ? body : JSON.stringify(body) }).catch(
    unreachable,
  );
}

/** @returns {never} */
function unreachable() {
  throw new Error("The server cannot be reached. Is `tutelage serve` still running?");
}

const askForApiKey = () =>
  askForKey("This server needs its API key", async (key) => (await send(key, "GET", "models")).ok);

export const askForAdminKey = (label = "Everyone's feedback needs the admin key") =>
  askForKey(label, async (key) => {
    const response = await send(key, "GET", "feedback?limit=1");
    return response.ok && (await response.json()).scope === "all";
  });

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function request(method, path, body, signal) {
  const key = storedKey();
  const response = await send(key, method, path, body, signal);
  if (response.ok) return response;
  if (response.status === 401 && (key !== storedKey() || (await askForApiKey()))) {
    return request(method, path, body, signal);
  }
  const { status } = response;
  const refusal = (await response.json().catch(() => null))?.error;
  if (refusal?.code === "admin_key_required" && /^(files|fine_tuning)/.test(path)) {
    if (key !== storedKey() || (await askForAdminKey("Training needs the admin key"))) {
      return request(method, path, body, signal);
    }
  }
  throw Object.assign(new ApiError(refusal?.message ?? `HTTP ${status}`), { status, code: refusal?.code });
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export const call = async (method, path, body) => (await request(method, path, body)).json();

/**
 * @typedef {object} Models
 * @property {string[]} names The first answers a request that names none.
 * @property {string[]} served Those that the server was started with, or that were promoted.
 * @property {string | null} compare The model of `--compare`.
 */

/** @returns {Promise<Models>} */
export async function listModels() {
  const { data, served, compare } = await call("GET", "models");
  return { names: data.map((/** @type {{id: string}} */ model) => model.id), served, compare };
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
  const response = await request("POST", "chat/completions", { ...body, stream: true }, signal);
  if (!response.body) throw new Error("The server sent no answer.");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(unreachable);
  let rest = "";
  for (let part = await read(); !part.done; part = await read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop() ?? "";
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const { id, model, choices, error } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      const { delta, finish_reason } = choices[0];
      Object.assign(answer, { id, model, content: answer.content + (delta.content ?? "") });
      if (delta.reasoning_content)
        answer.reasoning_content = (answer.reasoning_content ?? "") + delta.reasoning_content;
      if (delta.sources) answer.sources = delta.sources;
      answer.finish_reason = finish_reason ?? answer.finish_reason;
    }
    changed();
  }
}
