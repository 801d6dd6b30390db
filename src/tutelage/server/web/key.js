// The server's key: asking for it, and keeping it for as long as the tab is open.

import { byId, field, isComposing, messageOf } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ (byId("key-dialog"));

/** @type {Promise<boolean> | undefined} Requests that are refused together share one question. */
let asking;

export const storedKey = () => sessionStorage.getItem("tutelage-key") ?? "";

/**
 * A header holds bytes, one to a character, and no control characters. The server compares the key's UTF-8.
 * @param {string} key
 */
export const bearer = (key) =>
  `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.replace(/\p{Cc}/gu, "")))}`;

/**
 * Asks until the server accepts a key, and only then stores it. False if the person gave up.
 * @param {string} label
 * @param {(key: string) => Promise<boolean>} accepts
 * @returns {Promise<boolean>}
 */
export function askForKey(label, accepts) {
  asking ??= ask(label, accepts).finally(() => (asking = undefined));
  return asking;
}

/** @type {typeof askForKey} */
async function ask(label, accepts) {
  const [input, verdict] = [field("key"), byId("key-verdict")];
  const submit = async () => {
    const key = input.value.trim();
    verdict.textContent = "";
    try {
      if (!(await accepts(key))) throw new Error("That key is wrong.");
      sessionStorage.setItem("tutelage-key", key);
      dialog.close("accepted");
    } catch (error) {
      verdict.textContent = messageOf(error);
      input.focus();
      input.select();
    }
  };
  byId("key-label").textContent = label;
  byId("use-key").onclick = submit;
  byId("cancel-key").onclick = () => dialog.close();
  input.onkeydown = (event) => (event.key === "Enter" && !isComposing(event) ? void submit() : undefined);
  verdict.textContent = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  input.value = "";
  return Boolean(dialog.returnValue);
}
