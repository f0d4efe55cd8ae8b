// Numbers as words.

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const grouped = new Intl.NumberFormat("en");

export const whole = (n) => (n < 1000 ? `${n}` : grouped.format(n));
export const compact = (n) => (n === null ? "–" : short.format(n));
export const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
export const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
export const duration = (s) => (s < 120 ? `${Math.round(s)} s` : `${Math.round(s / 60)} min`);
export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
