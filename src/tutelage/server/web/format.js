// Numbers as people say them.

/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/**
 * No more exact than an estimate can be.
 * @param {number} seconds
 */
export function duration(seconds) {
  if (seconds < 60) return "under a minute";
  const [amount, unit] = seconds < 5400 ? [seconds / 60, "minute"] : [seconds / 3600, "hour"];
  return `about ${count(amount < 15 ? Math.round(amount) : 5 * Math.round(amount / 5), unit)}`;
}

/** @param {number} bytes */
export const gigabytes = (bytes) => (bytes / 1e9).toFixed(1);
