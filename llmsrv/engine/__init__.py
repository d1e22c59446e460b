"""From requests to tokens: one thread schedules, steps the backend, samples and detokenizes."""
