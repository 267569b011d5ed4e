// The engine's recent activity, summed over its models.

export const WINDOW_SECONDS = 120;
export const GAP_SECONDS = 10; // samples further apart than this say nothing of the time between them
const STEP_SECONDS = 0.5; // a rate over less time is noise

export class History {
  /** Oldest first. `written`, `fresh` and `cached` are tokens a second, and null after a gap. */
  samples = [];
  #models = {};

  add({ models }, time) {
    const elapsed = time - (this.samples.at(-1)?.time ?? -Infinity);
    if (elapsed < STEP_SECONDS) return;
    const sum = (value) => Object.entries(models).reduce((total, [name, own]) => total + value(own, name), 0);
    // A model may be new, and a reset puts its counters back to zero.
    const growth = (count) =>
      sum((own, name) => Math.max(0, count(own) - count(this.#models[name] ?? own)) || 0);
    const rate = (count) => (elapsed > GAP_SECONDS ? null : growth(count) / elapsed);
    const sample = {
      time,
      written: rate((own) => own.generated_tokens),
      fresh: rate((own) => own.prompt_tokens - own.cached_tokens),
      cached: rate((own) => own.cached_tokens),
      running: sum((own) => own.running),
      waiting: sum((own) => own.waiting),
      kv: sum((own) => own.kv_bytes),
      cache: sum((own) => own.prefix_cache_bytes),
    };
    this.samples = [...this.samples.filter((old) => time - old.time <= WINDOW_SECONDS), sample];
    this.#models = models;
  }
}
