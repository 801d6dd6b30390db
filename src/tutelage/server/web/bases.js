// The models that a job can start from, each with the server's estimate of its time and memory.

import { call } from "./api.js";
import { byId, el, messageOf } from "./dom.js";
import { duration, gigabytes } from "./format.js";

/**
 * Estimates one model at a time, so that the measurements do not slow each other. Until the person chooses, the first
 * model that can train is checked.
 * @param {object} job The body that would start the job, but for its model.
 * @param {string | undefined} chosen
 * @param {(model: string) => void} choose
 * @param {AbortSignal} signal
 */
export async function drawBases(job, chosen, choose, signal) {
  /** @type {{data: {id: string}[]}} */
  const { data } = await call("GET", "fine_tuning/models");
  if (signal.aborted) return;
  const cards = data.map(({ id }) => {
    const attributes = { type: "radio", name: "base", value: id, checked: id === chosen, onchange: () => choose(id) };
    const [radio, estimate] = [el("input", attributes), el("span", { class: "quiet" }, "Estimating…")];
    return { id, radio, estimate, card: el("label", { class: "card" }, radio, el("span", {}, id, estimate)) };
  });
  byId("bases").replaceChildren(...cards.map(({ card }) => card));
  for (const { id, radio, estimate } of cards) {
    if (signal.aborted) return;
    try {
      const found = await call("POST", "fine_tuning/estimate", { ...job, model: id });
      const size = new Intl.NumberFormat("en", { notation: "compact" }).format(found.parameters);
      const memory = `${gigabytes(found.memory_bytes)} of ${gigabytes(found.memory_limit_bytes)} GB of memory`;
      estimate.textContent = `${size} weights · ${duration(found.seconds)} · ${memory}`;
      radio.checked ||= !chosenBase();
    } catch (error) {
      estimate.textContent = messageOf(error);
      Object.assign(radio, { checked: false, disabled: true });
    }
  }
}

export const chosenBase = () => byId("bases").querySelector(":checked")?.getAttribute("value");
