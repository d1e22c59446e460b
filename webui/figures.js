// Formats numbers for people to read.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const whole = (number) => WHOLE.format(number);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = (number) => (number >= 100 ? whole(number) : number.toFixed(1));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const duration = (seconds) => (seconds < 1 ? `${whole(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`);

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${bytes} B`;
}
